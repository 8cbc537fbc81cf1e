"""Whether a model has been trained on the tasks that it is evaluated on."""

import json
from collections.abc import Set
from pathlib import Path

from trl_agents._utils.hashing import task_key
from trl_agents._utils.texts import task_name
from trl_agents.evaluation.tasks import Tasks
from trl_agents.policy.settings import find_agent_file
from trl_agents.storage.format import ROLLOUT_FOLDER
from trl_agents.storage.sources import read_parquet


def count_trained_on(trained_tasks: Set[str], folder: Path | None, tasks: Tasks) -> int | None:
    """Count the tasks that the model or its predecessors trained on or imitated. Return None if that is unknown."""
    if trained_tasks:
        return sum(task_key(task) in trained_tasks for task in tasks)
    return _count_in_rollouts(folder, tasks) if folder else None


def _count_in_rollouts(model: Path, tasks: Tasks) -> int | None:
    """Count the tasks in the run's stored rollouts, since version 0.1.0 saved no task list with a model."""
    run = model.parent if model.name.startswith("checkpoint-") else model
    files = sorted((run / ROLLOUT_FOLDER).glob("rollout-*.parquet"))
    if not files:
        return None
    keys = set()
    names = set()
    for file in files[: find_agent_file(model).get("rollouts")]:
        for row in read_parquet(file, ["step", "task_id", "task_row"]).to_pylist():
            if row.get("task_row"):
                keys.add(task_key(json.loads(row["task_row"])))
            elif row["step"] == 0 and not row["task_id"].isdigit():
                # Some 0.1.0 rollouts have only the id. A numeric id is ambiguous, since each split may count from 0.
                names.add(row["task_id"])
    if not keys and not (names and any("task_id" in task for task in tasks)):
        return None
    return sum(task_key(task) in keys or task_name(task.get("task_id")) in names for task in tasks)

"""What an evaluation records of itself, and the check that a folder holds no other."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from trl_agents._utils.files import write_json
from trl_agents._utils.hashing import checksum, row_checksum
from trl_agents._utils.references import name_of
from trl_agents._utils.version import __version__
from trl_agents.envs.mix import Mix, Source
from trl_agents.envs.suite import suite_attribute
from trl_agents.evaluation.code_versions import code_version
from trl_agents.evaluation.results import FORMAT_VERSION, SETUP_FILE, Evaluation, episode_files
from trl_agents.evaluation.tasks import Tasks
from trl_agents.policy.settings import find_agent_file
from trl_agents.storage.format import ROLLOUT_FOLDER
from trl_agents.storage.sources import read_parquet

_PACKAGES = ("torch", "transformers", "peft", "trl", "datasets", "minigrid", "alfworld", "textworld", "gymnasium")


def describe_setup(facts: Mapping[str, Any], source: Source, tasks: Tasks, code: Sequence[object]) -> dict[str, Any]:
    packages = {"trl-agents": __version__}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    setup = {
        "format_version": FORMAT_VERSION,
        **facts,
        "environment": _describe(source),
        "code": code_version([*code, *(source.factories.values() if isinstance(source, Mix) else [source])]),
        "data": _data_version(source, tasks),
        "tasks": len(tasks),
        "tasks_checksum": checksum(map(row_checksum, tasks)),
        "tasks_trained_on": _trained_on(Path(facts["policy"]), tasks) if "weights" in facts else None,
        "packages": packages,
    }
    # As it will be when it is read back.
    return json.loads(json.dumps(setup, default=str))


def begin(folder: Path, setup: Mapping[str, Any]) -> Evaluation:
    """Start an evaluation in the folder, or take up the same one where it stopped."""
    if not (folder / SETUP_FILE).exists() and any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder} is not empty, and holds no evaluation. Choose another `output_dir`.")
    if not episode_files(folder):
        write_json(folder / SETUP_FILE, setup)
    found = Evaluation.load(folder)
    ignored = {"tasks_trained_on", "trained_in"}
    if "weights" in setup and "weights" in found.setup:
        # A model is known by its weights, wherever it lies.
        ignored.add("policy")
    if not found.missing:
        ignored.add("packages")
    for name in setup:
        if name not in ignored and found.setup.get(name) != setup[name]:
            raise FileExistsError(
                f"{folder} holds another evaluation: its `{name}` is {found.setup.get(name)!r}, and this one's is "
                f"{setup[name]!r}. Choose another `output_dir`, or delete that one."
            )
    return found


def _describe(source: Source) -> str:
    if isinstance(source, Mix):
        return ", ".join(f"{name}: {_describe(factory)}" for name, factory in source.factories.items())
    if hasattr(source, "func"):
        options = [f"{name}={value!r}" for name, value in getattr(source, "keywords", {}).items()]
        return f"{name_of(source.func)}({', '.join(option for option in options if ' at 0x' not in option)})"
    # The default `repr` holds an address, which changes from run to run.
    return name_of(source) if hasattr(source, "__name__") or " at 0x" in repr(source) else repr(source)


def _data_version(source: Source, tasks: Tasks) -> Any:
    if isinstance(source, Mix):
        routed = list(map(source.route, tasks))
        return {
            name: _data_version(factory, [task for wanted, task in routed if wanted is factory])
            for name, factory in source.factories.items()
        }
    method = suite_attribute(source, "data_version")
    return method(tasks) if method else None


def _trained_on(model: Path, tasks: Tasks) -> int | None:
    """How many of the tasks are in the rollouts that lie with the model. None if that cannot be told."""
    run = model.parent if model.name.startswith("checkpoint-") else model
    files = sorted((run / ROLLOUT_FOLDER).glob("rollout-*.parquet"))
    if not files:
        return None
    files = files[: find_agent_file(model).get("rollouts")]
    if not all("task_id" in task for task in tasks):
        return _count_by_content(files, tasks)
    seen = {task_id for file in files for task_id in read_parquet(file, ["task_id"])["task_id"].unique().to_pylist()}
    return sum(str(task["task_id"]) in seen for task in tasks)


def _count_by_content(files: Sequence[Path], tasks: Tasks) -> int | None:
    """The first release did not store a task's row."""
    tables = [read_parquet(file, ["task_row"]) for file in files]
    rows = {row for table in tables for column in table.columns for row in column.drop_null().to_pylist()}
    seen = {row_checksum(json.loads(row)) for row in rows}
    return sum(row_checksum(task) in seen for task in tasks) if seen else None

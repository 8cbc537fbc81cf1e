"""Validates the datasets of tasks that a trainer is given."""

import json
from collections.abc import Iterator, Mapping, Set
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from trl_agents._utils.hashing import checksum, row_checksum, task_key
from trl_agents._utils.notices import Notices
from trl_agents.envs.mix import ROUTING_COLUMN, Functions, Mix, Source
from trl_agents.envs.suite import Suite
from trl_agents.trainers.agent_config import AgentConfig

# This does not depend on the run's length, so that a resumed run can be made longer.
_SEEDED_TASKS = 100_000


def training_tasks(given: Any, source: Source, args: AgentConfig) -> Any:
    """Return `train_dataset`, or as much of a stream as the run can use. If it is None, return default tasks."""
    if given is None and isinstance(source, Suite):
        return source.tasks("train")
    if given is None and isinstance(source, Functions):
        raise ValueError("`train_dataset` is required, unless an `environment_factory` makes up its own tasks.")
    if given is None and isinstance(source, Mix):
        raise ValueError(f"A dict of factories requires a `train_dataset` with an `{ROUTING_COLUMN}` column.")
    if not (given is None or isinstance(given, IterableDataset)):
        return given
    if args.max_steps < 0 and args.max_rollouts is None:
        lack = "There is no `train_dataset`" if given is None else "`train_dataset` is a stream"
        raise ValueError(f"{lack}, so epochs cannot say how long the run is. Set `max_steps` or `max_rollouts`.")
    if given is None:
        return Dataset.from_dict({"seed": range(_SEEDED_TASKS)})
    # A rollout has at least one step.
    rollouts = args.max_rollouts or args.max_steps
    return Dataset.from_list(list(given.take(rollouts * args.value_of("tasks_per_rollout"))))


def evaluation_tasks(given: Any) -> Any:
    """Return `eval_dataset`, with any stream read to its end."""
    if isinstance(given, Mapping) and any(isinstance(part, IterableDataset) for part in given.values()):
        return {name: evaluation_tasks(part) for name, part in given.items()}
    return Dataset.from_list(list(given)) if isinstance(given, IterableDataset) else given


def check_tasks(name: str, tasks: Dataset | None, source: Source) -> None:
    if not isinstance(tasks, Dataset):
        raise TypeError(
            f'`{name}` is {tasks!r:.60}. Pass a `datasets.Dataset` with one row for each task, such as `suite.tasks("'
            'train")` or `Dataset.from_list(rows)`.'
        )
    if not len(tasks):
        raise ValueError(f"`{name}` has no tasks.")
    if isinstance(source, Functions) and "prompt" not in tasks.column_names:
        raise ValueError(
            f"Without an environment, `{name}` needs a `prompt` column. Its columns are: "
            f"{', '.join(tasks.column_names)}."
        )
    if isinstance(source, Mix):
        for kind in tasks.unique(ROUTING_COLUMN) if ROUTING_COLUMN in tasks.column_names else [None]:
            source.route({ROUTING_COLUMN: kind})


class HeldOutCheck:
    """Checks a set of evaluation tasks, and warns once if some of them are trained on.

    Args:
        learnt_elsewhere: The `task_key` of the tasks of demonstrations, and of those that earlier runs trained on.
    """

    def __init__(self, train_dataset: Dataset, learnt_elsewhere: Set[str], source: Source, notices: Notices) -> None:
        self._train = train_dataset
        self._learnt_elsewhere = learnt_elsewhere
        self._source = source
        self._notices = notices
        self._checked: list[tuple[Dataset, bool]] = []

    def __call__(self, tasks: Dataset) -> bool:
        """Return whether the tasks are held out."""
        check_tasks("eval_dataset", tasks, self._source)
        for checked, is_held_out in self._checked:
            if tasks is checked:
                return is_held_out
        counts = {"are in `train_dataset` too": count_shared(self._train, tasks)}
        if self._learnt_elsewhere:
            learnt = sum(task_key(task) in self._learnt_elsewhere for task in tasks)
            counts["are in the demonstrations or in an earlier run of this model"] = learnt
        for where, count in counts.items():
            if count:
                self._notices.give(f"{count} of {len(tasks)} evaluation tasks {where}, so they are not held out.")
        self._checked.append((tasks, not any(counts.values())))
        return not any(counts.values())


def evaluation_sets(own: Any, asked: Any, prefix: str) -> Iterator[tuple[str, Dataset, str]]:
    """Yield each set of tasks to evaluate, with the prefix of its metrics and its name in progress.jsonl.

    Args:
        own: The trainer's `eval_dataset`.
        asked: Tasks, a dict of sets of them, the name of one of `own`, or None for `own`.
    """
    if isinstance(asked, str):
        yield prefix, own[asked], f"{prefix}_{asked}"
        return
    tasks = own if asked is None else asked
    sets = {prefix: tasks}
    if isinstance(tasks, Mapping):
        sets = {f"{prefix}_{name}": part for name, part in tasks.items()}
    for name, part in sets.items():
        # Metrics on other tasks must not join the learning curve of the trainer's own `eval_dataset`.
        is_other = tasks is not own and isinstance(part, Dataset)
        progress_name = f"{name} on {len(part)} tasks ({tasks_checksum(part)})" if is_other else name
        yield name, part, progress_name


def count_shared(train: Dataset, held_out: Dataset) -> int:
    """Count the rows of `held_out` that are also in `train`. `task_id` is not enough: each split may count from 0."""
    train_columns = set(train.column_names) - {"split"}
    held_out_columns = set(held_out.column_names) - {"split"}
    names = sorted(train_columns & held_out_columns)
    if not names or ("task_id" not in names and train_columns != held_out_columns):
        return 0
    wanted = held_out.with_format("arrow", names)[:]
    found: set[str] = set()
    for batch in train.with_format("arrow", names).iter(100_000):
        if "task_id" in names:
            # There can be millions of rows, too many to look at each in Python.
            ids = batch["task_id"].cast(pa.string())
            wanted_ids = wanted["task_id"].cast(pa.string())
            batch = batch.filter(pc.is_in(ids, value_set=wanted_ids))
        found.update(map(row_checksum, batch.to_pylist()))
    return sum(row_checksum(row) in found for row in wanted.to_pylist())


def describe_tasks(tasks: Dataset) -> str:
    """Return the number of tasks and a checksum of a few of them, as text."""
    rows = sorted({place * (len(tasks) - 1) // 7 for place in range(8)})
    return f"{len(tasks)} tasks ({checksum(map(row_checksum, tasks.with_format('arrow')[rows].to_pylist()))})"


def tasks_checksum(tasks: Dataset) -> str:
    """Return a checksum of every value in `tasks`, in order."""
    batches = tasks.with_format("arrow", sorted(tasks.column_names)).iter(100_000)
    return checksum(json.dumps(column.to_pylist(), default=str) for batch in batches for column in batch.columns)

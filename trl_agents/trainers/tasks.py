"""Checks of the Datasets of tasks that a trainer is given."""

import json

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from trl_agents._utils.hashing import checksum, row_checksum
from trl_agents._utils.notices import Notices
from trl_agents.envs.mix import ROUTING_COLUMN, Mix, Source


def check_tasks(name: str, tasks: Dataset | None, source: Source) -> None:
    if not isinstance(tasks, Dataset):
        raise TypeError(
            f'`{name}` is {tasks!r:.60}. Pass a `datasets.Dataset` with one row for each task, such as `suite.tasks("'
            'train")` or `Dataset.from_list(rows)`.'
        )
    if not len(tasks):
        raise ValueError(f"`{name}` has no tasks.")
    if isinstance(source, Mix):
        for kind in tasks.unique(ROUTING_COLUMN) if ROUTING_COLUMN in tasks.column_names else [None]:
            source.route({ROUTING_COLUMN: kind})


class HeldOutCheck:
    """Checks a set of evaluation tasks, and warns once if some of them are trained on."""

    def __init__(self, train_dataset: Dataset, source: Source, notices: Notices) -> None:
        self._train, self._source, self._notices, self._seen = train_dataset, source, notices, list[Dataset]()

    def __call__(self, tasks: Dataset) -> None:
        check_tasks("eval_dataset", tasks, self._source)
        if not any(tasks is seen for seen in self._seen):
            self._seen.append(tasks)
            if shared := count_shared(self._train, tasks):
                self._notices.give(
                    f"{shared} of {len(tasks)} evaluation tasks are in `train_dataset` too, so they are not held out."
                )


def count_shared(train: Dataset, held_out: Dataset) -> int:
    """How many rows of `held_out` are in `train` too. A `task_id` alone says little: each split may count from 0."""
    ours, theirs = (set(tasks.column_names) - {"split"} for tasks in (train, held_out))
    names = sorted(ours & theirs)
    if not names or ("task_id" not in names and ours != theirs):
        return 0
    wanted, found = held_out.with_format("arrow", names)[:], set[str]()
    for batch in train.with_format("arrow", names).iter(100_000):
        if "task_id" in names:
            # There can be millions of rows, too many to look at each in Python.
            ids = (table["task_id"].cast(pa.string()) for table in (batch, wanted))
            batch = batch.filter(pc.is_in(*ids))
        found.update(map(row_checksum, batch.to_pylist()))
    return sum(row_checksum(row) in found for row in wanted.to_pylist())


def describe_tasks(tasks: Dataset) -> str:
    """Their number, and a checksum of a few."""
    rows = sorted({place * (len(tasks) - 1) // 7 for place in range(8)})
    return f"{len(tasks)} tasks ({checksum(map(row_checksum, tasks.with_format('arrow')[rows].to_pylist()))})"


def tasks_checksum(tasks: Dataset) -> str:
    """Of every value, in order."""
    batches = tasks.with_format("arrow", sorted(tasks.column_names)).iter(100_000)
    return checksum(json.dumps(column.to_pylist(), default=str) for batch in batches for column in batch.columns)

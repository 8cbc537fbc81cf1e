"""Selects, validates and names the tasks of an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from trl_agents._utils.checks import check_count
from trl_agents._utils.hashing import row_checksum
from trl_agents._utils.texts import task_name

Tasks = Sequence[Mapping[str, Any]]
Rows = TypeVar("Rows")


def take_tasks(tasks: Rows, eval_tasks: int | None) -> Rows:
    """Return the first `eval_tasks` of `tasks`, a Dataset or a list, or all of them for None.

    Tasks with a `task_type` are instead sampled evenly across the split, in proportion to each type's share.
    """
    if eval_tasks is None:
        return tasks
    check_count("eval_tasks", eval_tasks)
    rows: Any = tasks
    count = min(eval_tasks, len(rows))
    places = list(range(count))
    # Such a split may be sorted by type, or go through the types in turn.
    if count and "task_type" in rows[0]:
        by_type = defaultdict(list)
        for place, row in enumerate(rows):
            by_type[str(row.get("task_type"))].append(place)
        order = [place for some in by_type.values() for place in some]
        places = sorted(order[place * len(order) // count] for place in places)
    taken: Any = rows.select(places) if hasattr(rows, "select") else [rows[place] for place in places]
    return taken


def check_rows(tasks: Tasks) -> None:
    if not tasks:
        raise ValueError("`tasks` is empty.")
    if not all(isinstance(task, Mapping) for task in tasks):
        raise TypeError('`tasks` must be a Dataset or a list of dicts, such as `suite.tasks("test")`.')


def name_tasks(tasks: Tasks) -> list[str]:
    """Return each task's `task_id`, or else a hash of its content, so that comparisons pair only equal tasks."""
    check_rows(tasks)
    names = [row_checksum(task) if task.get("task_id") is None else task_name(task["task_id"]) for task in tasks]
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        task = tasks[names.index(name)]
        raise ValueError(
            f"`tasks` has {task.get('task_id', task)!r:.80} {count} times, which would give it more weight. Use more "
            "`seeds`, or give each row a `task_id` of its own."
        )
    return names

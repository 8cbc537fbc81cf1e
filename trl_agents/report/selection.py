"""Which groups of a long run go on the page."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pds

from trl_agents._utils.rounding import are_equal

_OF_EPISODES = ("rollout", "task_id", "success", "score", "reward_known")


@dataclass(frozen=True)
class GroupSummary:
    group: int | str
    rollout: int | None
    task_id: str | None
    episodes: int
    rewards_differ: bool
    successes: int | None
    steps: int


def summarise_episodes(steps: pds.Dataset) -> list[dict[str, Any]]:
    """One row for each episode, in the log's order. No long text is read."""
    names = [name for name in _OF_EPISODES if name in steps.schema.names and steps.schema.field(name).type != "null"]
    table = steps.to_table(["group", "episode", "reward", *names])
    table = table.append_column("row", pa.array(np.arange(len(table))))
    aggregates = [("row", "min"), ("reward", "sum"), ("reward", "count"), *((name, "max") for name in names)]
    episodes = table.group_by(["group", "episode"], use_threads=False).aggregate(aggregates).sort_by("row_min")
    renamed = {"reward_sum": "reward", "reward_count": "steps", **{f"{name}_max": name for name in names}}
    rows = episodes.rename_columns(renamed).to_pylist()
    return [row | {"reward": None} if row.get("reward_known") is False else row for row in rows]


def summarise_groups(episodes: Sequence[Mapping[str, Any]]) -> list[GroupSummary]:
    by_group = defaultdict(list)
    for episode in episodes:
        by_group[episode["group"]].append(episode)
    return [
        GroupSummary(
            group=group,
            rollout=some[0].get("rollout"),
            task_id=some[0].get("task_id"),
            episodes=len(some),
            rewards_differ=not are_equal([one["reward"] for one in some if one["reward"] is not None]),
            successes=None if any(one.get("success") is None for one in some) else sum(one["success"] for one in some),
            steps=sum(one["steps"] for one in some),
        )
        for group, some in by_group.items()
    ]


def wanted(
    summaries: Sequence[GroupSummary], rollouts: Collection[int] | None, groups: Collection[int | str] | None
) -> list[GroupSummary]:
    if absent := set(rollouts or ()) - {one.rollout for one in summaries}:
        numbers = [one.rollout for one in summaries if one.rollout is not None]
        there = f"They run from {min(numbers)} to {max(numbers)}" if numbers else "No row has a `rollout`"
        raise ValueError(f"There is no rollout {min(absent)}. {there}.")
    summaries = [one for one in summaries if not rollouts or one.rollout in rollouts]
    names = set(map(str, groups or ()))
    if unknown := names - {name for one in summaries for name in (str(one.group), one.task_id)}:
        raise ValueError(f"There is no group or task {min(unknown)!r}. The first group is {summaries[0].group!r}.")
    return [one for one in summaries if not names or names & {str(one.group), one.task_id}]


def by_priority(summaries: Sequence[GroupSummary]) -> Iterator[GroupSummary]:
    """In an order of which any beginning covers the run evenly.

    Within a rollout, groups whose rewards differ come first, since credit has nothing to say of the others.
    """
    by_rollout = defaultdict(list)
    for summary in sorted(_by_halving(summaries), key=lambda one: not one.rewards_differ):
        by_rollout[summary.rollout or 0].append(summary)
    for turn in zip_longest(*(by_rollout[number] for number in _by_halving(sorted(by_rollout)))):
        yield from filter(None, turn)


def _by_halving(items: Sequence[Any]) -> list[Any]:
    """The last, the first, and then the others by ever finer halving."""
    last = len(items) - 1
    order = sorted(range(len(items)), key=lambda place: (place != last, place != 0, -(place & -place), place))
    return [items[place] for place in order]

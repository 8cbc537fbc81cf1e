"""Which groups of a long run go on the page."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pyarrow.dataset as pds

_OF_EPISODES = ("rollout", "task_id", "success", "score")


@dataclass(frozen=True)
class GroupSummary:
    group: int | str
    rollout: int | None
    task_id: str | None
    rewards: tuple[float, ...]
    successes: int | None
    steps: int


def summarise_episodes(steps: pds.Dataset) -> list[dict[str, Any]]:
    """One row for each episode. No long text is read."""
    names = [name for name in _OF_EPISODES if name in steps.schema.names and steps.schema.field(name).type != "null"]
    table = steps.to_table(["group", "episode", "reward", *names])
    aggregates = [("reward", "sum"), ("reward", "count"), *((name, "max") for name in names)]
    episodes = table.group_by(["group", "episode"], use_threads=False).aggregate(aggregates)
    renamed = {"reward_sum": "reward", "reward_count": "steps", **{f"{name}_max": name for name in names}}
    return episodes.rename_columns(renamed).to_pylist()


def summarise_groups(episodes: Sequence[Mapping[str, Any]]) -> list[GroupSummary]:
    by_group = defaultdict(list)
    for episode in episodes:
        by_group[episode["group"]].append(episode)
    return [
        GroupSummary(
            group,
            some[0].get("rollout"),
            some[0].get("task_id"),
            tuple(one["reward"] for one in some),
            None if some[0].get("success") is None else sum(bool(one["success"]) for one in some),
            sum(one["steps"] for one in some),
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
    for summary in sorted(summaries, key=lambda one: len(set(one.rewards)) == 1):
        by_rollout[summary.rollout or 0].append(summary)
    queues = [by_rollout[number] for number in sorted(by_rollout)]
    last = len(queues) - 1
    # The last, the first, and then the others by ever finer halving.
    order = sorted(range(len(queues)), key=lambda place: (place != last, place != 0, -(place & -place), place))
    for turn in zip_longest(*(queues[place] for place in order)):
        yield from filter(None, turn)

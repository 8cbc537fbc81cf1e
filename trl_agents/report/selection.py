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

_EPISODE_COLUMNS = ("rollout", "task_id", "success", "score", "reward_known")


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
    """Return one row for each episode, in the log's order, without reading the large text columns."""
    present = [column.name for column in steps.schema if column.type != "null"]
    names = [name for name in _EPISODE_COLUMNS if name in present]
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
    summaries = []
    for group, members in by_group.items():
        known_rewards = [episode["reward"] for episode in members if episode["reward"] is not None]
        successes = [episode.get("success") for episode in members]
        summary = GroupSummary(
            group=group,
            rollout=members[0].get("rollout"),
            task_id=members[0].get("task_id"),
            episodes=len(members),
            rewards_differ=not are_equal(known_rewards),
            successes=None if None in successes else successes.count(True),
            steps=sum(episode["steps"] for episode in members),
        )
        summaries.append(summary)
    return summaries


def requested_groups(
    summaries: Sequence[GroupSummary], rollouts: Collection[int] | None, groups: Collection[int | str] | None
) -> list[GroupSummary]:
    """Return the groups that `view`'s `rollouts` and `groups` ask for. A name or number that is absent is an error."""
    absent = set(rollouts or ()) - {summary.rollout for summary in summaries}
    if absent:
        numbers = [summary.rollout for summary in summaries if summary.rollout is not None]
        available = f"They run from {min(numbers)} to {max(numbers)}" if numbers else "No row has a `rollout`"
        raise ValueError(f"There is no rollout {min(absent)}. {available}.")
    summaries = [summary for summary in summaries if not rollouts or summary.rollout in rollouts]
    names = {str(name) for name in groups or ()}
    unknown = names - {name for summary in summaries for name in (str(summary.group), summary.task_id)}
    if unknown:
        raise ValueError(f"There is no group or task {min(unknown)!r}. The first group is {summaries[0].group!r}.")
    return [summary for summary in summaries if not names or names & {str(summary.group), summary.task_id}]


def by_priority(summaries: Sequence[GroupSummary]) -> Iterator[GroupSummary]:
    """Yield all groups whose rewards differ, and then the others, which have little credit to show."""
    yield from _spread_over_run([summary for summary in summaries if summary.rewards_differ])
    yield from _spread_over_run([summary for summary in summaries if not summary.rewards_differ])


def _spread_over_run(summaries: Sequence[GroupSummary]) -> Iterator[GroupSummary]:
    """Take one group from each rollout in turn, so that any prefix of the order covers the run evenly."""
    by_rollout = defaultdict(list)
    for summary in _bisection_order(summaries):
        by_rollout[summary.rollout or 0].append(summary)
    queues = [by_rollout[number] for number in _bisection_order(sorted(by_rollout))]
    for turn in zip_longest(*queues):
        yield from filter(None, turn)


def _bisection_order(items: Sequence[Any]) -> list[Any]:
    """The last item, the first, and then the others on an ever finer grid."""

    def rank(index: int) -> tuple[bool, bool, int]:
        # The largest power of two that divides the index.
        grid_spacing = index & -index
        return index != len(items) - 1, index != 0, -grid_spacing

    return [items[index] for index in sorted(range(len(items)), key=rank)]

"""Credit for many groups: from episodes for the trainer, from rows for everyone else."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from trl_agents.credit.methods import METHODS, CreditSettings
from trl_agents.credit.shadow import Floats
from trl_agents.episodes import Episode
from trl_agents.storage.rows import Row, Rows, episodes_from_rows
from trl_agents.storage.tables import listed_rows, table_of


@dataclass(frozen=True)
class CreditTable:
    """The four credit columns, with one entry for each step of the episodes, and counts summed over the groups."""

    columns: dict[str, Floats]
    counts: dict[str, int]


def credit_episodes(episodes: Sequence[Episode], settings: CreditSettings) -> CreditTable:
    """Give credit group by group. The result keeps the order of `episodes`."""
    groups: dict[int | str, list[Episode]] = defaultdict(list)
    positions: dict[int | str, list[int]] = defaultdict(list)
    total = 0
    for episode in episodes:
        groups[episode.group].append(episode)
        positions[episode.group] += range(total, total + len(episode.steps))
        total += len(episode.steps)

    columns = {name: np.zeros(total) for name in ("value", "step_advantage", "episode_advantage")}
    counts: Counter[str] = Counter()
    for group, members in groups.items():
        credit = METHODS[settings.method](members, settings)
        for name, column in columns.items():
            column[positions[group]] = getattr(credit, name)
        counts.update(credit.counts)

    malformed = np.array([not step.decision.well_formed for episode in episodes for step in episode.steps])
    columns["advantage"] = (
        columns["episode_advantage"]
        + settings.step_advantage_weight * columns["step_advantage"]
        - settings.format_penalty * malformed
    )
    return CreditTable(columns, dict(counts))


def assign_credit(
    rollouts: Dataset | Iterable[Row],
    method: str = "shadow",
    gamma: float = 0.95,
    gae_lambda: float = 0.5,
    dca_weight: float = 6,
    separate_states: bool = True,
    scale_rewards: str = "none",
    step_advantage_weight: float = 1.0,
    format_penalty: float = 0.1,
) -> Dataset:
    """Compute `value`, `step_advantage`, `episode_advantage` and `advantage` for logged episodes.

    The defaults are those of `ShadowConfig`, so the same settings reproduce a trainer's figures.

    Args:
        rollouts: A Dataset or a list of rows in the rollout format, one row for each step, in any order.
        method: "shadow", "gigpo", "grpo" or "rloo".
        gamma: The discount.
        gae_lambda: Lambda of Eq. 4. 1 turns GAE off.
        dca_weight: K, the extra weight of states with the same history. 0 turns DCA off.
        separate_states: Keep look-alike states apart when they behave differently (DIS).
        scale_rewards: "group" divides the episode term, and GiGPO's step term, by its standard deviation.
        step_advantage_weight: The weight of the step term in `advantage`.
        format_penalty: Taken off the `advantage` of rows whose `well_formed` is false.

    Returns:
        The same rows in the same order, with the four columns added or replaced.
    """
    scale_rewards = {True: "group", False: "none"}[scale_rewards] if isinstance(scale_rewards, bool) else scale_rewards
    settings = CreditSettings(
        method, gamma, gae_lambda, dca_weight, separate_states, scale_rewards, step_advantage_weight, format_penalty
    )
    rows = listed_rows(rollouts)
    episodes, order = episodes_from_rows(Rows(rows))
    columns = credit_episodes(episodes, settings).columns

    dataset = rollouts if isinstance(rollouts, Dataset) else Dataset(table_of(rows))
    dataset = dataset.remove_columns([name for name in columns if name in dataset.column_names])
    step_of_row = np.argsort(order)
    for name, column in columns.items():
        dataset = dataset.add_column(name, column[step_of_row])
    return dataset

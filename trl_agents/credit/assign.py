"""Credit assignment over many groups, from episodes (in the trainer) or from logged rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from trl_agents.credit.chains import has_branches, split_into_chains
from trl_agents.credit.lookup import (
    SHADOW_PLUS,
    TERMS,
    call_method,
    find_method,
    label_of,
    make_settings,
    settings_over,
)
from trl_agents.credit.noise import Noise
from trl_agents.credit.protocol import Credit, CreditMethod, CreditSettings
from trl_agents.credit.shadow import Floats
from trl_agents.credit.value_fit import ValueFit
from trl_agents.episodes import Episode
from trl_agents.storage.format import CREDIT_COLUMNS
from trl_agents.storage.rows import Row, Rows, episodes_from_rows
from trl_agents.storage.tables import listed_rows, rows_by, table_of


@dataclass(frozen=True)
class CreditTable:
    """The four credit columns, with one entry for each step of the episodes, and counts summed over the groups."""

    columns: dict[str, Floats]
    counts: dict[str, float]


def credit_episodes(episodes: Sequence[Episode], settings: CreditSettings, fit: ValueFit | None = None) -> CreditTable:
    """Compute credit for each group. The result keeps the order of `episodes`.

    An episode without a known reward is not passed to the method, and gets only the format penalty. Observation noise
    is learnt from all the groups together.

    Args:
        fit: For `shadow_plus`, the value fit of the earlier rollouts. It is updated with these episodes.
    """
    if settings.state_matching == "learned":
        episodes = Noise(episodes).keyed(episodes)
    groups: dict[int | str, list[Episode]] = defaultdict(list)
    positions: dict[int | str, list[int]] = defaultdict(list)
    total = 0
    for episode in episodes:
        if episode.reward_known:
            groups[episode.group].append(episode.with_imputed_reward())
            positions[episode.group] += range(total, total + len(episode.steps))
        total += len(episode.steps)

    fitted = np.zeros(total)
    if settings.method == SHADOW_PLUS and groups:
        known = [episode for members in groups.values() for episode in members]
        fitted[np.concatenate(list(positions.values()))] = (fit or ValueFit()).update(known, settings.gamma)

    columns = {name: np.zeros(total) for name in TERMS}
    counts: Counter[str] = Counter()
    for group, members in groups.items():
        credit = credit_group(members, settings, fitted[positions[group]])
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


def credit_group(episodes: Sequence[Episode], settings: CreditSettings, fitted: Floats) -> Credit:
    """Return a group's credit. Where an agent's calls branch, states are compared along each chain of calls."""
    credit = call_method(episodes, settings, fitted)
    if not any(map(has_branches, episodes)):
        return credit
    chains, places = split_into_chains(episodes)
    along = call_method(chains, settings, fitted[places])
    order = np.argsort(places)
    # The episode term comes from whole episodes, so an episode with many chains has no extra weight in the baseline.
    return Credit(
        value=np.take(along.value, order),
        step_advantage=np.take(along.step_advantage, order),
        episode_advantage=credit.episode_advantage,
        counts=along.counts,
    )


def settings_to_recompute(stored: Mapping[str, Any], given: Mapping[str, Any]) -> CreditSettings:
    """Return `settings_over(stored, given)`, or raise if options that were withheld from the file are not given."""
    if given.get("method") and label_of(find_method(given["method"])) == label_of(stored.get("method", "")):
        missing = sorted(stored.get("withheld_options", {}).keys() - given.keys())
        if missing:
            raise ValueError(
                f"The stored credit was computed with the options {', '.join(missing)}. Only options that are numbers "
                "are saved, since others may be secret. Give those again."
            )
    return settings_over(stored, given)


def episodes_for(settings: CreditSettings, rows: Rows) -> tuple[list[Episode], list[int]]:
    """Convert rows to episodes. For methods that read only transitions, other columns are not parsed or validated."""
    return episodes_from_rows(rows, whole=settings.method not in ("shadow", "gigpo", "grpo", "rloo"))


def assign_credit(
    rollouts: Dataset | Iterable[Row],
    method: str | CreditMethod = "shadow",
    gamma: float | None = None,
    gae_lambda: float = 0.5,
    dca_weight: float = 6,
    separate_states: bool = True,
    scale_rewards: str | None = None,
    step_advantage_weight: float | None = None,
    format_penalty: float = 0.1,
    state_matching: str = "exact",
    **options: Any,
) -> Dataset:
    """Compute `value`, `step_advantage`, `episode_advantage` and `advantage` for logged episodes.

    The defaults are those of `ShadowConfig` for the method, so the same settings reproduce a trainer's figures.

    Args:
        rollouts: A Dataset or a list of rows in the rollout format, one row for each step, in any order.
        method: "shadow", "shadow_plus", "gigpo", "grpo", "rloo", "hgpo", "graphgpo", "crbc", a function or
            "module:function". "shadow_plus" carries its fit from each `rollout` to the next, in the order of the rows.
        gamma: The discount. By default 0.95, or 0.98 for CRBC.
        gae_lambda: Lambda of generalised advantage estimation. 1 turns that off.
        dca_weight: K in the paper, the extra weight of states reached by the same history. 0 turns it off.
        separate_states: Keep look-alike states apart when they behave differently.
        scale_rewards: "group" divides the episode term, and some methods' step term, by its standard deviation. By
            default "none", or "group" for HGPO and GraphGPO.
        step_advantage_weight: The weight of the step term in `advantage`. By default 1, or 5 for CRBC.
        format_penalty: Subtracted from the `advantage` of rows whose `well_formed` is false.
        state_matching: "exact" compares observations as they are. "learned" first finds their noise, such as
            clocks and ids, from the episodes of each `rollout`, or of the whole log if it has no such column.
        options: The method's own settings.

    Returns:
        The same rows in the same order, with the four columns added or replaced.
    """
    settings = make_settings(
        method,
        gamma=gamma,
        gae_lambda=gae_lambda,
        dca_weight=dca_weight,
        separate_states=separate_states,
        scale_rewards=scale_rewards,
        step_advantage_weight=step_advantage_weight,
        format_penalty=format_penalty,
        state_matching=state_matching,
        options=options,
    )
    return with_credit(rollouts, settings)


def with_credit(rollouts: Dataset | Iterable[Row], settings: CreditSettings) -> Dataset:
    rows = rollouts if isinstance(rollouts, Dataset) else listed_rows(rollouts)
    columns = {name: np.zeros(len(rows)) for name in CREDIT_COLUMNS}
    # Noise and the value fit are learnt from whole rollouts. Otherwise only one group at a time is held in memory.
    fit = ValueFit() if settings.method == SHADOW_PLUS else None
    needs_rollouts = settings.state_matching == "learned" or fit is not None
    for numbers, some in rows_by(rows, "rollout" if needs_rollouts else "group"):
        episodes, order = episodes_for(settings, some)
        for name, column in credit_episodes(episodes, settings, fit).columns.items():
            columns[name][np.array(numbers)[order]] = column

    dataset = rows if isinstance(rows, Dataset) else Dataset(table_of(rows))
    dataset = dataset.remove_columns([name for name in columns if name in dataset.column_names])
    for name, column in columns.items():
        dataset = dataset.add_column(name, column)
    return dataset

"""One group of episodes, as the page's script reads it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np

from trl_agents.credit.assign import credit_episodes
from trl_agents.credit.histories import build_trie, states_of
from trl_agents.credit.lookup import METHODS, label_of, settings_over
from trl_agents.credit.methods import compared_states, discounted_returns
from trl_agents.credit.noise import Noise
from trl_agents.credit.protocol import CreditSettings
from trl_agents.credit.shadow import times_m
from trl_agents.episodes import Episode, comparable
from trl_agents.storage.format import CREDIT_COLUMNS
from trl_agents.storage.rows import Row, Rows, episodes_from_rows

LONGEST_TEXT = 20_000
_PUBLISHED_SCALING = {"grpo": "group", "crbc": "group"}
PROBABILITIES = ("action_probs", "feedback_probs", "target")


class _Texts:
    """Most of a group's text repeats, so each piece is stored once, and known by its number."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def __call__(self, text: object) -> int | None:
        return None if text is None else self._number(_shortened(str(text)))

    def listed(self, texts: Sequence[str]) -> int:
        return self._number(tuple(map(self, texts)))

    def lines(self, text: str | None) -> int | None:
        return self.listed(_shortened(text).split("\n")) if text else None

    def table(self) -> list[Any]:
        return list(self._numbers)

    def _number(self, entry: Hashable) -> int:
        return self._numbers.setdefault(entry, len(self._numbers))


@dataclass(frozen=True)
class Method:
    """A method on the page. Without `settings` it is not computed, and the stored credit stands for it."""

    name: str
    settings: CreditSettings | None
    has_a_twin: bool = False

    @property
    def label(self) -> str:
        return label_of(self.name) + " (stored)" * self.has_a_twin


def methods_to_show(settings: CreditSettings, stored: str | None) -> list[Method]:
    """The method of the settings with those, the other built-in ones as published, and any other that is stored."""
    methods = {
        name: settings_over(settings.to_dict(), {"method": name, "scale_rewards": _PUBLISHED_SCALING.get(name)})
        for name in METHODS
    }
    methods[settings.method] = settings
    shown = list(starmap(Method, methods.items()))
    if stored and stored not in methods:
        shown.append(Method(stored, None, label_of(stored) in map(label_of, methods)))
    return shown


def group_data(rows: Sequence[Row], methods: Sequence[Method], main: Method, noise: Noise) -> dict[str, Any]:
    """`main` is the method that the stored advantages are checked against, and `noise` that of the group's rollout."""
    places = [f"A row of group {rows[0]['group']!r}"] * len(rows)
    episodes, order = episodes_from_rows(Rows(rows, places), whole=True)
    episodes = noise.keyed(episodes)
    rows, texts, shadow = [rows[number] for number in order], _Texts(), methods[0].settings
    assert shadow is not None
    trained_on = all(isinstance(row.get("advantage"), float) for row in rows)
    stored = {name: np.array([_number(row.get(name)) for row in rows]) for name in CREDIT_COLUMNS}
    # The episodes have their keys already.
    exact = [one.settings and replace(one.settings, state_matching="exact") for one in methods]
    credit = [credit_episodes(episodes, settings).columns if settings else stored for settings in exact]
    figures = np.array([[columns[name] for name in CREDIT_COLUMNS] for columns in credit]).transpose(2, 0, 1)
    steps = [
        place | _step_texts(row, texts) | sums | {"credit": _rounded(figure)}
        for row, place, sums, figure in zip(rows, _places(episodes), _sums(episodes, shadow), figures, strict=True)
    ]
    described, start = [], 0
    for episode in episodes:
        end = start + len(episode.steps)
        last = rows[end - 1]
        outcome = {name: last.get(name) for name in ("success", "score", "ending", "terminated")}
        outcome["reward"] = _rounded(episode.total_reward) if episode.reward_known else None
        outcome["end"] = texts(last.get("next_observation"))
        if episode.imputed_reward:
            outcome["imputed"] = episode.imputed_reward
        described.append({"name": str(episode.index), **outcome, "steps": steps[start:end]})
        start = end

    agrees = np.allclose(stored["advantage"], credit[methods.index(main)]["advantage"], atol=1e-6)
    goal = texts(rows[0].get("goal"))
    return {"goal": goal, "episodes": described, "texts": texts.table(), "storedDiffers": trained_on and not agrees}


def _sums(episodes: Sequence[Episode], shadow: CreditSettings) -> list[dict[str, Any]]:
    """Each step's return, and sums over the states that it is averaged with, which give SHADOW's credit for any K.

    The steps of an episode without a known reward have none.
    """
    scored = comparable(episodes)
    sums = []
    if scored:
        returns = discounted_returns(scored, shadow.gamma)
        trie, separated = compared_states(scored, shadow)
        pools = np.stack([times_m(trie, separated, 0, one) for one in (returns, np.ones_like(returns))], axis=1)
        sums = [{"ret": _rounded(ret), "pool": _rounded(pool)} for ret, pool in zip(returns, pools, strict=True)]
    remaining = iter(sums)
    return [next(remaining) if episode.reward_known else {} for episode in episodes for _ in episode.steps]


def _places(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    """For each step, the ids from which the script works out the weights, and the reason for a separation.

    `node` is its history, `seen` its observation and `look` that with its actions. `next` is the look that it led to,
    "end" if it terminated, and None if that was not logged.
    """
    nodes = iter(build_trie(episodes).step_nodes.tolist())
    seen: dict[str, int] = {}
    looks: dict[Hashable, int] = {}
    places = []
    for episode in episodes:
        states = states_of(episode)
        ids = [looks.setdefault((key, frozenset(actions)), len(looks)) for key, actions in states]
        for step, (key, _), look, after in zip(episode.steps, states, ids, ids[1:], strict=False):
            unknown = step is episode.steps[-1] and not step.next_known
            following = "end" if step.terminated else None if unknown else after
            places.append(
                {"node": next(nodes), "seen": seen.setdefault(key, len(seen)), "look": look, "next": following}
            )
    return places


def _step_texts(row: Row, texts: _Texts) -> dict[str, Any]:
    entries = {
        "observation": texts(row["observation"] or ""),
        "actions": texts.listed(row["actions"] or ()),
        "action": texts(row["action"] or ""),
        "reward": row["reward"],
        "ownReward": row.get("environment_reward"),
        "malformed": row.get("well_formed") is False or None,
        "prompt": texts.lines(row.get("prompt")),
        **{name: texts(row.get(name) or None) for name in ("completion", "feedback", "expert_action", "reflection")},
        **{name: _rounded(row[name]) for name in PROBABILITIES if row.get(name)},
    }
    return {name: value for name, value in entries.items() if value is not None}


def _number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and np.isfinite(value) else 0.0


def _shortened(text: str) -> str:
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2 - 50
    return f"{text[:half]} [{len(text) - 2 * half:,} characters are left out of this page] {text[-half:]}"


def _rounded(values: Any) -> Any:
    return (np.round(values, 6) + 0.0).tolist()

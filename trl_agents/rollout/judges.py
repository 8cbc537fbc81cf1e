"""Rewards for finished episodes, from functions as TRL's `reward_funcs`."""

import asyncio
import inspect
import logging
import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from trl_agents._utils.checks import check_range
from trl_agents._utils.references import name_of, unwrapped
from trl_agents.envs.adapters.awaiting import Awaiter
from trl_agents.envs.runner import Fault
from trl_agents.episodes import Episode
from trl_agents.rollout.drops import Dropped, log_drop
from trl_agents.rollout.loop import Played

logger = logging.getLogger(__name__)

RewardFunc = Callable[..., Any]
Verdict = float | Fault | None
# Seconds to wait before each further call of a function that has worked before, and now fails on every episode.
_PAUSES = (2, 10, 30, 60)


@dataclass(frozen=True)
class Judges:
    """Each function is called once on all the episodes. If it raises, it is tried on each alone."""

    functions: Sequence[RewardFunc]
    names: Sequence[str]
    weights: Sequence[float]
    success_reward: float | None
    # One loop for the whole run, since an asynchronous client is bound to the first that uses it.
    wait_for: Awaiter = field(default_factory=Awaiter)
    _have_worked: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, reward_funcs: Any, weights: Sequence[float] | None, success_reward: float | None) -> Self | None:
        """Check the arguments of these names. Return None if there are no functions."""
        functions = (
            list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs] * bool(reward_funcs)
        )
        if wrong := [one for one in functions if not callable(one) or hasattr(one, "forward")]:
            raise TypeError(f"`reward_funcs` has {wrong[0]!r:.60}. Pass functions of the episodes, and no models.")
        if weights is not None and len(weights) != len(functions):
            raise ValueError(f"There are {len(weights)} `reward_weights` for {len(functions)} `reward_funcs`.")
        if success_reward is not None and not functions:
            raise ValueError("`success_reward` is set, but there are no `reward_funcs`. An adapter has its own.")
        for name, value in [
            *(("reward_weights", one) for one in weights or ()),
            ("success_reward", success_reward or 0),
        ]:
            check_range(name, value, low=-math.inf)
        plain = [name_of(unwrapped(function)) for function in functions]
        names = [name if plain.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(plain)]
        return cls(functions, names, weights or [1.0] * len(names), success_reward) if functions else None

    def __call__(self, episodes: Sequence[Episode]) -> Played:
        """Return the episodes with their rewards added, without those on which a function failed."""
        played = Played([], [])
        if not episodes:
            return played
        first = _answers([(function, episodes) for function in self.functions], self.wait_for)
        columns = [self._column(episodes, *own) for own in zip(self.functions, self.names, first, strict=True)]
        for episode, *verdicts in zip(episodes, *columns, strict=True):
            given: dict[str, Any] = dict(zip(self.names, verdicts, strict=True))
            if name := next((name for name, verdict in given.items() if isinstance(verdict, Fault)), None):
                where = episode.task_id, int(episode.group), int(episode.index), len(episode.steps)
                log_drop(drop := Dropped(*where, given[name], f"the reward function {name}"), played.dropped)
                played.dropped.append(drop)
            else:
                played.episodes.append(self._rewarded(episode, given))
        return played

    def _column(self, episodes: Sequence[Episode], function: RewardFunc, name: str, answer: Any) -> list[Verdict]:
        def failed() -> bool:
            return all(isinstance(verdict, Fault) for verdict in verdicts)

        verdicts = _verdicts(name, answer, len(episodes))
        if isinstance(answer, Fault) and len(episodes) > 1:
            alone = _answers([(function, [episode]) for episode in episodes], self.wait_for)
            verdicts = [verdict for one in alone for verdict in _verdicts(name, one, 1)]
        for pause in _PAUSES if isinstance(answer, Fault) and name in self._have_worked else ():
            if failed():
                logger.warning(f"The reward function {name} failed on every episode. It is tried again in {pause} s.")
                time.sleep(pause)
                verdicts = _verdicts(name, _answers([(function, episodes)], self.wait_for)[0], len(episodes))
        if not failed():
            self._have_worked.add(name)
        return verdicts

    def _rewarded(self, episode: Episode, given: Mapping[str, float | None]) -> Episode:
        *earlier, last = episode.steps
        total = sum(weight * (reward or 0.0) for weight, reward in zip(self.weights, given.values(), strict=True))
        last = replace(last, reward=last.reward + total, environment_reward=last.reward)
        episode = replace(episode, steps=(*earlier, last), rewards=given)
        if self.success_reward is None:
            return episode
        won = episode.total_reward >= self.success_reward
        return replace(
            episode, success=won, ending=("success" if won else "failure") if last.terminated else episode.ending
        )


def _answers(calls: Sequence[tuple[RewardFunc, Sequence[Episode]]], wait_for: Awaiter) -> list[Any]:
    """Plain functions are called on this thread, which may own their connections. The others are awaited together."""

    def call(function: RewardFunc, episodes: Sequence[Episode]) -> Any:
        try:
            return function(list(episodes), **_columns(function, episodes))
        except Exception as error:
            return _fault(error)

    async def settled(answer: Any) -> Any:
        try:
            return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            return _fault(error)

    async def together(answers: Sequence[Any]) -> list[Any]:
        return await asyncio.gather(*map(settled, answers))

    return wait_for(together([call(*pair) for pair in calls]))


def _columns(function: RewardFunc, episodes: Sequence[Episode]) -> dict[str, list[Any]]:
    """The tasks' columns that the function takes."""
    first, *others = inspect.signature(function).parameters.values()
    takes_all, named = any(one.kind is one.VAR_KEYWORD for one in others), {one.name for one in others}
    names = dict.fromkeys(name for episode in episodes for name in episode.task if name != first.name)
    return {name: [one.task.get(name) for one in episodes] for name in names if takes_all or name in named}


def _verdicts(name: str, answer: Any, count: int) -> list[Verdict]:
    """As in TRL, NaN is None. A wrong kind of answer is a mistake in the program, and stops the run."""
    if isinstance(answer, Fault):
        return [answer] * count
    try:
        values = [math.nan if value is None else float(value) for value in answer]
    except (TypeError, ValueError):
        values = []
    if len(values) != count:
        raise ValueError(
            f"The reward function {name} returned {answer!r:.80}. Return a list with a number or None for each of "
            f"the {count} episodes."
        )
    return [None if math.isnan(one) else Fault(f"returned {one}") if math.isinf(one) else one for one in values]


def _fault(error: Exception) -> Fault:
    return Fault(f"raised {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

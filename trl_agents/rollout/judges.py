"""Rewards for finished episodes, from functions as TRL's `reward_funcs`."""

import asyncio
import inspect
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

from trl_agents._utils.checks import check_range
from trl_agents._utils.references import name_of, unwrapped
from trl_agents._utils.rounding import reaches
from trl_agents.envs.adapters.awaiting import Awaiter
from trl_agents.envs.mix import environment_of
from trl_agents.envs.runner import Fault, fault_of
from trl_agents.envs.slow_calls import WatchedCall
from trl_agents.episodes import Episode
from trl_agents.rollout.drops import Dropped, log_drop
from trl_agents.rollout.loop import Played

logger = logging.getLogger(__name__)

RewardFunc = Callable[..., Any]
Verdict = float | Fault | None
# Seconds to wait before each further call of a function that has worked before, and now fails on every episode.
_PAUSES = (2, 10, 30, 60)
# A judge may run the model's code, which may call `exit()`.
_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class Judges:
    """Each function is called once on all the episodes. If it raises, it is tried on each alone."""

    functions: Sequence[RewardFunc]
    names: Sequence[str]
    weights: Sequence[float]
    success_reward: float | None
    _have_worked: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, reward_funcs: Any, weights: Sequence[float] | None, success_reward: float | None) -> Self | None:
        """Check the arguments of these names. Return None if there is neither a function nor a threshold."""
        if isinstance(reward_funcs, list | tuple):
            functions = list(reward_funcs)
        else:
            functions = [] if reward_funcs is None else [reward_funcs]
        for function in functions:
            if not callable(function) or hasattr(function, "forward"):
                raise TypeError(
                    f"`reward_funcs` has a {type(function).__name__}. Pass functions of the episodes, and no models."
                )
        weights = [1.0] * len(functions) if weights is None else list(weights)
        if len(weights) != len(functions):
            raise ValueError(f"There are {len(weights)} `reward_weights` for {len(functions)} `reward_funcs`.")
        for weight in weights:
            check_range("reward_weights", weight, low=-math.inf)
        if success_reward is not None:
            check_range("success_reward", success_reward, low=-math.inf)
        elif not functions:
            return None
        plain = [name_of(unwrapped(function)) for function in functions]
        names = [name if plain.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(plain)]
        return cls(functions, names, weights, success_reward)

    def __call__(self, episodes: Sequence[Episode]) -> Played:
        """Return the episodes with their rewards added, without those on which a function failed."""
        if not (episodes and self.functions):
            return Played(list(episodes), [])
        answers = _answers([(function, episodes) for function in self.functions])
        columns = {
            name: self._column(episodes, function, name, answer)
            for function, name, answer in zip(self.functions, self.names, answers, strict=True)
        }
        played = Played([], [])
        for place, episode in enumerate(episodes):
            given: dict[str, Any] = {name: column[place] for name, column in columns.items()}
            failed = [name for name, verdict in given.items() if isinstance(verdict, Fault)]
            if not failed:
                played.episodes.append(self._rewarded(episode, given))
                continue
            drop = Dropped(
                task_id=episode.task_id,
                group=int(episode.group),
                index=int(episode.index),
                steps=len(episode.steps),
                fault=given[failed[0]],
                culprit=f"the reward function {failed[0]}",
            )
            log_drop(drop, played.dropped)
            played.dropped.append(drop)
        return played

    def conclude(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Given the judged episodes of all ranks, decide what a None stands for, and which episodes succeeded.

        An episode that no function scored has no known reward. The exception is a task to which no function applies,
        in an environment that pays rewards of its own: its episodes can be compared by those. An evaluation
        decides that again, on all of its parts together.
        """
        paying = {environment_of(one.task) for one in episodes if any(step.own_reward for step in one.steps)}
        group_means = self._group_means(episodes)
        concluded = []
        for episode in episodes:
            means = group_means[episode.group]
            skipped = [name for name in self.names if episode.rewards[name] is None]
            if skipped and len(skipped) == len(self.names):
                episode = replace(episode, reward_known=not means and environment_of(episode.task) in paying)
            else:
                episode = replace(episode, imputed_reward=math.fsum(means.get(name, 0.0) for name in skipped))
            concluded.append(self._with_success(episode))
        return concluded

    def _group_means(self, episodes: Sequence[Episode]) -> dict[int | str, dict[str, float]]:
        """For each group, the weighted mean of each function that scored any of its episodes."""
        scores: dict[int | str, dict[str, list[float]]] = {one.group: defaultdict(list) for one in episodes}
        for episode in episodes:
            for name, weight in zip(self.names, self.weights, strict=True):
                score = episode.rewards[name]
                if score is not None:
                    scores[episode.group][name].append(weight * score)
        return {group: {name: fmean(some) for name, some in by_name.items()} for group, by_name in scores.items()}

    def _with_success(self, episode: Episode) -> Episode:
        """An episode that nothing measured is not solved, since leaving it out would raise the success rate."""
        if self.success_reward is None:
            return episode
        is_scored = not self.names or any(score is not None for score in episode.rewards.values())
        is_measured = is_scored or any(step.own_reward for step in episode.steps)
        return episode.with_success(is_measured and reaches(episode.total_reward, self.success_reward))

    def _column(self, episodes: Sequence[Episode], function: RewardFunc, name: str, answer: Any) -> list[Verdict]:
        def failed() -> bool:
            return all(isinstance(verdict, Fault) for verdict in verdicts)

        verdicts = _verdicts(name, answer, len(episodes))
        if isinstance(answer, Fault) and len(episodes) > 1:
            alone = _answers([(function, [episode]) for episode in episodes])
            verdicts = [verdict for one in alone for verdict in _verdicts(name, one, 1)]
        for pause in _PAUSES if isinstance(answer, Fault) and name in self._have_worked else ():
            if failed():
                logger.warning(f"The reward function {name} failed on every episode. It is tried again in {pause} s.")
                time.sleep(pause)
                verdicts = _verdicts(name, _answers([(function, episodes)])[0], len(episodes))
        if not failed():
            self._have_worked.add(name)
        return verdicts

    def _rewarded(self, episode: Episode, given: Mapping[str, float | None]) -> Episode:
        total = sum(weight * (reward or 0.0) for weight, reward in zip(self.weights, given.values(), strict=True))
        last = episode.steps[-1]
        last = replace(last, reward=last.reward + total, environment_reward=last.reward)
        return replace(episode, steps=(*episode.steps[:-1], last), rewards=given)


def _answers(calls: Sequence[tuple[RewardFunc, Sequence[Episode]]]) -> list[Any]:
    """Plain functions are called on this thread, which may own their connections. The others are awaited together."""

    def call(function: RewardFunc, episodes: Sequence[Episode]) -> Any:
        try:
            with _watched(function):
                answer = function(list(episodes), **_columns(function, episodes))
                # A generator does its work, and may fail, only when it is read.
                return list(answer) if isinstance(answer, Iterator) else answer
        except _FAILURES as error:
            return fault_of(error)

    async def settled(function: RewardFunc, answer: Any) -> Any:
        try:
            with _watched(function):
                return await answer if inspect.isawaitable(answer) else answer
        except _FAILURES as error:
            return fault_of(error)

    async def together(answers: Sequence[tuple[RewardFunc, Any]]) -> list[Any]:
        return await asyncio.gather(*(settled(function, answer) for function, answer in answers))

    wait_for = Awaiter()
    return wait_for(together([(function, call(function, episodes)) for function, episodes in calls]))


@contextmanager
def _watched(function: RewardFunc) -> Iterator[None]:
    """A function that hangs is named in a warning."""
    call = WatchedCall(f"the reward function `{name_of(unwrapped(function))}`")
    call.begin()
    try:
        yield
    finally:
        call.end()


def _columns(function: RewardFunc, episodes: Sequence[Episode]) -> dict[str, list[Any]]:
    """The tasks' columns that the function takes."""
    first, *others = inspect.signature(function).parameters.values()
    takes_all = any(one.kind is one.VAR_KEYWORD for one in others)
    named = {one.name for one in others}
    names = dict.fromkeys(name for episode in episodes for name in episode.task if name != first.name)
    return {name: [one.task.get(name) for one in episodes] for name in names if takes_all or name in named}


def _verdicts(name: str, answer: Any, count: int) -> list[Verdict]:
    """As in TRL, NaN is None. A wrong kind of answer is a mistake in the program, and stops the run."""
    if isinstance(answer, Fault):
        return [answer] * count
    values = _numbers(answer)
    if values is None or len(values) != count:
        raise ValueError(
            f"The reward function {name} returned the {type(answer).__name__} {answer!r:.80}. Return a list with a "
            f"number or None for each of the {count} episodes, in their order."
        )
    return [None if math.isnan(one) else Fault(f"returned {one}") if math.isinf(one) else one for one in values]


def _numbers(answer: Any) -> list[float] | None:
    """None unless it is numbers in an order. Iterating would give a dict's keys, or the digits of a string."""
    is_table = hasattr(answer, "columns")
    if is_table or isinstance(answer, Mapping | Set | str | bytes | bytearray) or not isinstance(answer, Iterable):
        return None
    try:
        values = list(answer)
        if any(isinstance(value, str | bytes) for value in values):
            return None
        return [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError, RuntimeError):
        return None

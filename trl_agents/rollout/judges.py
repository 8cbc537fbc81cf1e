"""Scores finished episodes with reward functions, as TRL's `reward_funcs` do. A "judge" is one such function."""

import asyncio
import inspect
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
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
from trl_agents.rollout.reward_arguments import Judged, MissingArgument, Parameters, RewardLog

logger = logging.getLogger(__name__)

# A function, or a reward model: the model itself, or its name or path.
RewardFunc = Callable[..., Any] | str | Path
Verdict = float | Fault | None
# The backoff in seconds before each retry of a function that has worked before but fails on every episode.
_PAUSES = (2, 10, 30, 60)
# A judge may run the model's code, which may call `exit()`.
_FAILURES = (Exception, SystemExit)


def state_without_a_trainer(steps: int = 1) -> Any:
    """Return the `trainer_state` of a run that has finished after `steps` steps."""
    from transformers import TrainerState

    return TrainerState(global_step=steps, max_steps=steps, epoch=1.0, num_train_epochs=1)


@dataclass(frozen=True)
class Judges:
    """A run's reward functions, with their weights and the success threshold.

    Each function is called once on all episodes. If it raises, it is retried on each episode to isolate the failures.

    Attributes:
        trainer_state: Returns the `trainer_state` argument for the functions.
        log: What the functions have passed to `log_metric` and `log_extra`.
    """

    functions: Sequence[Callable[..., Any]]
    names: Sequence[str]
    weights: Sequence[float]
    success_reward: float | None
    trainer_state: Callable[[], Any] = state_without_a_trainer
    log: RewardLog = field(default_factory=RewardLog)
    _have_worked: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, reward_funcs: Any, weights: Sequence[float] | None, success_reward: float | None) -> Self | None:
        """Validate the arguments and build the judges. Return None if there is neither a function nor a threshold."""
        functions = reward_functions(reward_funcs)
        weights = [1.0] * len(functions) if weights is None else list(weights)
        if len(weights) != len(functions):
            raise ValueError(f"There are {len(weights)} `reward_weights` for {len(functions)} `reward_funcs`.")
        for weight in weights:
            check_range("reward_weights", weight, low=-math.inf)
        if success_reward is not None:
            check_range("success_reward", success_reward, low=-math.inf)
        elif not functions:
            return None
        return cls(functions, reward_names(functions), weights, success_reward)

    @cached_property
    def _parameters(self) -> dict[str, Parameters]:
        return {name: Parameters(one, name) for name, one in zip(self.names, self.functions, strict=True)}

    def check_columns(self, columns: Collection[str]) -> None:
        """Raise if a function needs an argument that tasks with these columns cannot supply."""
        for parameters in self._parameters.values():
            parameters.check(columns)

    def reading_environments(self, columns: Collection[str]) -> list[str]:
        """Return the names of the functions that take `environments`."""
        return [name for name, parameters in self._parameters.items() if parameters.takes("environments", columns)]

    def score(self, episodes: Sequence[Episode], names: Sequence[str], environments: Sequence[Any] | None) -> Played:
        """Return the episodes with the named functions' scores in `rewards`. Drop those on which a function failed."""
        if not (episodes and names):
            return Played(list(episodes), [])
        judged = Judged(episodes, environments, self.trainer_state, self.log)
        self.check_columns(judged.columns)
        answers = _answers([(name, self._parameters[name].bound(judged)) for name in names])
        columns = {name: self._column(judged, name, answer) for name, answer in zip(names, answers, strict=True)}
        played = Played([], [])
        for place, episode in enumerate(episodes):
            given: dict[str, Any] = {name: column[place] for name, column in columns.items()}
            failed = [name for name, verdict in given.items() if isinstance(verdict, Fault)]
            if not failed:
                played.episodes.append(replace(episode, rewards={**episode.rewards, **given}))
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
        """Given the scored episodes of all ranks, add up their rewards, and decide which of them succeeded.

        An episode that no function scored has an unknown reward. The exception is a task to which no function applies,
        in an environment with its own rewards, since its episodes can be compared by those. An evaluation repeats this
        decision over all of its batches.
        """
        episodes = [self._rewarded(episode) if self.functions else episode for episode in episodes]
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
        """Return, for each group, the weighted mean of each function that scored any of its episodes."""
        scores: dict[int | str, dict[str, list[float]]] = {one.group: defaultdict(list) for one in episodes}
        for episode in episodes:
            for name, weight in zip(self.names, self.weights, strict=True):
                score = episode.rewards[name]
                if score is not None:
                    scores[episode.group][name].append(weight * score)
        return {group: {name: fmean(some) for name, some in by_name.items()} for group, by_name in scores.items()}

    def _with_success(self, episode: Episode) -> Episode:
        """Set success by the threshold.

        An unmeasured episode fails, since omitting it would raise the success rate.
        """
        if self.success_reward is None:
            return episode
        is_scored = not self.names or any(score is not None for score in episode.rewards.values())
        is_measured = is_scored or any(step.own_reward for step in episode.steps)
        return episode.with_success(is_measured and reaches(episode.total_reward, self.success_reward))

    def _column(self, judged: Judged, name: str, answer: Any) -> list[Verdict]:
        """Return one function's verdict on each episode, isolating failures and retrying with backoff."""
        episodes = judged.episodes
        parameters = self._parameters[name]

        def failed() -> bool:
            return all(isinstance(verdict, Fault) for verdict in verdicts)

        verdicts = _verdicts(name, answer, len(episodes))
        if isinstance(answer, Fault) and len(episodes) > 1:
            verdicts = self._isolate_failures(judged, name)
        pauses = _PAUSES if isinstance(answer, Fault) and name in self._have_worked else ()
        for pause in pauses:
            if failed():
                logger.warning(f"The reward function {name} failed on every episode. It is tried again in {pause} s.")
                time.sleep(pause)
                verdicts = _verdicts(name, _answers([(name, parameters.bound(judged))])[0], len(episodes))
        if not failed():
            self._have_worked.add(name)
        return verdicts

    def _isolate_failures(self, judged: Judged, name: str) -> list[Verdict]:
        """Find the episodes on which the function fails, and score the others together, since it may compare them."""
        parameters = self._parameters[name]
        alone = _answers([(name, parameters.bound(judged.only([place]))) for place in range(len(judged.episodes))])
        verdicts = [verdict for one in alone for verdict in _verdicts(name, one, 1)]
        sound = [place for place, answer in enumerate(alone) if not isinstance(answer, Fault)]
        if len(sound) < 2:
            return verdicts
        (together,) = _answers([(name, parameters.bound(judged.only(sound)))])
        if isinstance(together, Fault):
            logger.warning(
                f"The reward function {name} fails on several episodes at once, so each was scored alone. If it "
                "compares them, these rewards are wrong."
            )
            return verdicts
        for place, verdict in zip(sound, _verdicts(name, together, len(sound)), strict=True):
            verdicts[place] = verdict
        return verdicts

    def _rewarded(self, episode: Episode) -> Episode:
        given = {name: episode.rewards[name] for name in self.names}
        total = sum(weight * (reward or 0.0) for weight, reward in zip(self.weights, given.values(), strict=True))
        last = episode.steps[-1]
        last = replace(last, reward=last.reward + total, environment_reward=last.reward)
        return replace(episode, steps=(*episode.steps[:-1], last), rewards=given)


def reward_functions(
    reward_funcs: Any,
    tokenizers: Any = None,
    loading_options: Mapping[str, Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> list[Callable[..., Any]]:
    """Check `reward_funcs` and its `reward_processing_classes`, and load the reward models among them."""
    listed = _as_list(reward_funcs)
    tokenizers = [None] * len(listed) if tokenizers is None else _as_list(tokenizers)
    if len(tokenizers) != len(listed):
        raise ValueError(
            f"There are {len(tokenizers)} `reward_processing_classes` for {len(listed)} `reward_funcs`. The numbers "
            "must match: pass None for a function."
        )
    functions: list[Callable[..., Any]] = []
    for one, tokenizer in zip(listed, tokenizers, strict=True):
        if _is_reward_model(one):
            from trl_agents.rollout.reward_models import RewardModel

            functions.append(RewardModel(one, tokenizer, loading_options or {}, template_options or {}))
        elif callable(one) and not hasattr(type(one), "forward"):
            functions.append(one)
        else:
            raise TypeError(f"`reward_funcs` has a {type(one).__name__}. Pass functions, or transformers' models.")
    return functions


def in_trls_style(reward_funcs: Any, columns: Collection[str]) -> bool:
    """Return whether any of `reward_funcs` is a reward model, or takes `GRPOTrainer`'s arguments and not episodes."""
    return any(
        _is_reward_model(one) or (callable(one) and Parameters(one, "").in_trls_style(columns))
        for one in _as_list(reward_funcs)
    )


def _is_reward_model(reward_func: Any) -> bool:
    return isinstance(reward_func, str | Path) or hasattr(reward_func, "can_generate")


def reward_names(functions: Sequence[Callable[..., Any]]) -> list[str]:
    plain = [name_of(unwrapped(function)) for function in functions]
    return [name if plain.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(plain)]


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _answers(calls: Sequence[tuple[str, Callable[[], Any]]]) -> list[Any]:
    """Make the calls, and return each one's result or `Fault`.

    Sync functions run on this thread, to which their connections may be bound. Async ones are awaited concurrently.
    """

    def begin(name: str, call: Callable[[], Any]) -> Any:
        try:
            with _watched(name):
                answer = call()
                # A generator does its work, and may fail, only when it is read.
                return list(answer) if isinstance(answer, Iterator) else answer
        except _FAILURES as error:
            return _fault(error)

    async def settled(name: str, answer: Any) -> Any:
        try:
            with _watched(name):
                return await answer if inspect.isawaitable(answer) else answer
        except _FAILURES as error:
            return _fault(error)

    async def together(answers: Sequence[tuple[str, Any]]) -> list[Any]:
        return await asyncio.gather(*(settled(name, answer) for name, answer in answers))

    wait_for = Awaiter()
    return wait_for(together([(name, begin(name, call)) for name, call in calls]))


def _fault(error: BaseException) -> Fault:
    """Convert an error to a `Fault`. A missing argument is a bug, so it is raised and stops the run."""
    if isinstance(error, MissingArgument):
        raise error
    return fault_of(error)


@contextmanager
def _watched(name: str) -> Iterator[None]:
    """Warn with the function's name if the call hangs."""
    call = WatchedCall(f"the reward function `{name}`")
    call.begin()
    try:
        yield
    finally:
        call.end()


def _verdicts(name: str, answer: Any, count: int) -> list[Verdict]:
    """Convert a function's result to verdicts. As in TRL, NaN is None. A malformed result raises and stops the run."""
    if isinstance(answer, Fault):
        return [answer] * count
    values = _numbers(answer)
    if values is None or len(values) != count:
        raise ValueError(
            f"The reward function {name} returned the {type(answer).__name__} {answer!r:.80}. Return a list with a "
            f"number or None for each of the {count} episodes, in their order."
        )
    return [_verdict(value) for value in values]


def _verdict(value: float) -> Verdict:
    if math.isnan(value):
        return None
    return Fault(f"returned {value}") if math.isinf(value) else value


def _numbers(answer: Any) -> list[float] | None:
    """Return the result as floats, or None unless it is a sequence of numbers. Dicts and strings are rejected."""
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

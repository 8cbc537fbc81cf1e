"""Builds a reward function's arguments from the names of its parameters."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from statistics import fmean
from typing import Any

from trl_agents._utils.ranks import gather
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import Episode, TokenIds, plain_ids
from trl_agents.policy.conversation import prompt_and_completion

# The keywords that `GRPOTrainer` passes, beside the dataset's columns.
TRL_NAMES = ("prompts", "completions", "completion_ids", "environments", "trainer_state", "log_metric", "log_extra")
_SUPPLIED = ("episodes", *TRL_NAMES)
# The inputs that a function can score. If it names one, a first parameter of another name is not the episodes.
_SUBJECTS = ("episodes", "prompts", "completions", "completion_ids", "environments")


class MissingArgument(ContractError):
    """A reward function asks for something that this run cannot give it."""


@dataclass
class RewardLog:
    """What reward functions have logged on this rank.

    Attributes:
        metrics: The values given to `log_metric`, by name.
        extras: The columns given to `log_extra`, by the episode's group and index.
    """

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[tuple[Any, Any], dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))

    def log_metric(self, name: str, value: float) -> None:
        self.metrics[name].append(float(value))

    def take_metrics(self) -> dict[str, float]:
        """Return each metric's mean over all ranks, and clear the metrics. All ranks must call this together."""
        values: dict[str, list[float]] = defaultdict(list)
        for metrics in gather(dict(self.metrics)):
            for name, some in metrics.items():
                values[name] += some
        self.metrics.clear()
        return {name: fmean(some) for name, some in values.items()}

    def take_extras(self, episodes: Sequence[Episode]) -> dict[str, list[Any]]:
        """Return these episodes' extra columns from all ranks, and clear them. All ranks must call this together."""
        rows: dict[tuple[Any, Any], dict[str, Any]] = defaultdict(dict)
        for extras in gather(dict(self.extras)):
            for key, row in extras.items():
                rows[key] |= row
        self.extras.clear()
        names = dict.fromkeys(name for row in rows.values() for name in row)
        return {name: [rows[one.group, one.index].get(name) for one in episodes] for name in names}

    def log_extra(self, episodes: Sequence[Episode], column: str, values: Sequence[Any]) -> None:
        for episode, value in zip(episodes, values, strict=True):
            self.extras[episode.group, episode.index][column] = value


@dataclass(frozen=True)
class Judged:
    """The episodes of one call, and what else a reward function may ask for.

    Attributes:
        environments: The instance that played each episode, or None if that is in another process.
    """

    episodes: Sequence[Episode]
    environments: Sequence[Any] | None
    trainer_state: Callable[[], Any]
    log: RewardLog

    def only(self, places: Sequence[int]) -> "Judged":
        environments = None if self.environments is None else [self.environments[place] for place in places]
        return Judged([self.episodes[place] for place in places], environments, self.trainer_state, self.log)

    @property
    def columns(self) -> list[str]:
        return columns_of(episode.task for episode in self.episodes)

    def column(self, name: str) -> list[Any]:
        return [episode.task.get(name) for episode in self.episodes]

    def value_of(self, name: str) -> Any:
        """Return the argument "episodes" or one of `TRL_NAMES`.

        Each function gets a new value, which it may mutate.
        """
        match name:
            case "prompts":
                return [_in_trls_form(episode)[0] for episode in self.episodes]
            case "completions":
                return [_in_trls_form(episode)[1] for episode in self.episodes]
            case "completion_ids":
                decisions = [step.decision for episode in self.episodes for step in episode.steps]
                if any(decision.completion and not decision.response for decision in decisions):
                    return _Unavailable("`completion_ids`, which no endpoint gives. Evaluate a local model.")
                return [_completion_ids(episode) for episode in self.episodes]
            case "environments":
                if self.environments is None:
                    return _Unavailable("`environments`, which are in worker processes. Set `environment_workers=0`.")
                return list(self.environments)
            case "trainer_state":
                return self.trainer_state()
            case "log_metric":
                return self.log.log_metric
            case "log_extra":
                return partial(self.log.log_extra, self.episodes)
        return list(self.episodes)


class Parameters:
    """The parameters of a reward function.

    A TRL-style function is called with keywords only, and gets all of them in its `**kwargs`. Otherwise the first
    parameter gets the episodes, and `**kwargs` gets only the tasks' columns. That is the case if the first parameter
    is `episodes`, or has a custom name while no other parameter is in `_SUBJECTS`.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        self._signature = inspect.signature(function)
        parameters = list(self._signature.parameters.values())
        self._takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._named = [one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self._positional_only = [one.name for one in parameters if one.kind is one.POSITIONAL_ONLY]
        self._first = None
        if parameters and parameters[0].kind < inspect.Parameter.VAR_POSITIONAL:
            self._first = parameters[0].name
        elif parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL and not self._takes_all:
            self._first = "episodes"

    def in_trls_style(self, columns: Collection[str]) -> bool:
        if self._first == "episodes":
            return False
        is_column = self._takes_all and self._first in columns
        return self._first is None or self._first in TRL_NAMES or is_column or self._names_its_subject(columns)

    def _names_its_subject(self, columns: Collection[str]) -> bool:
        return any(name in _SUBJECTS and name not in columns for name in self._named)

    def takes(self, name: str, columns: Collection[str]) -> bool:
        """Return whether the function is passed the argument `name`, which is not a task column."""
        return name in self._named or (self._takes_all and self.in_trls_style(columns))

    def check(self, columns: Collection[str]) -> None:
        """Raise unless the function can be called for tasks with these columns."""
        first = None if self.in_trls_style(columns) else self._first
        # Reject a near miss even if it is a column: a dataset's `completion` is the reference and would always win.
        meant = get_close_matches(self._first or "", TRL_NAMES, n=1, cutoff=0.9)
        if meant and self._first not in TRL_NAMES and not self._names_its_subject(columns):
            raise MissingArgument(
                f"The first parameter of the reward function {self._name} is `{self._first}`. Name it `{meant[0]}`, "
                "or `episodes`. Either gets a list, with an entry for each episode."
            )
        for name in self._named:
            parameter = self._signature.parameters[name]
            if parameter.default is parameter.empty and name not in (first, *_SUPPLIED, *columns):
                raise MissingArgument(
                    f"The reward function {self._name} needs `{name}`, which is no column of the tasks "
                    f"({', '.join(columns) or 'they have none'}) and none of {', '.join(_SUPPLIED)}."
                )

    def bound(self, judged: Judged) -> Callable[[], Any]:
        """Return the function bound to its arguments for these episodes."""
        columns = judged.columns
        supplied = {name: judged.value_of(name) for name in _SUPPLIED if self.takes(name, columns)}
        of_tasks = {name: judged.column(name) for name in columns if self._takes_all or name in self._named}
        keywords = supplied | of_tasks
        if not self.in_trls_style(columns):
            keywords.pop(str(self._first), None)
            return partial(self._function, list(judged.episodes), **keywords)
        keywords |= {name: value for name, value in supplied.items() if name in TRL_NAMES}
        positional = [keywords.pop(name) for name in self._positional_only]
        return partial(self._function, *positional, **keywords)


class _Unavailable:
    """Stands in for a list that cannot be supplied. It raises only when read, since `**kwargs` may never use it."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def _refuse(self, *_: Any) -> Any:
        raise MissingArgument(f"A reward function reads {self._problem}")

    __iter__ = __len__ = __getitem__ = _refuse


def columns_of(tasks: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for task in tasks for name in task))


def _in_trls_form(episode: Episode) -> tuple[Any, Any]:
    """Return the prompt and completion as message lists, or as texts for a standard-format prompt without tools."""
    prompt, completion = prompt_and_completion(episode)
    text = episode.task.get("prompt")
    if isinstance(text, str) and not episode.tools and episode.final_answer is not None and len(episode.steps) == 1:
        return text, episode.steps[0].decision.completion
    return prompt, completion


def _completion_ids(episode: Episode) -> list[int]:
    """Return the ids of the replies and the results between them, as in TRL.

    Where the next prompt does not extend the previous one, only the reply is included.
    """
    responses = [step.decision.response for step in episode.steps if step.decision.response]
    next_prompts: list[TokenIds] = [response.query.prompt for response in responses[1:]]
    ids: list[int] = []
    for response, following in zip(responses, [*next_prompts, ()], strict=False):
        prompt = response.query.prompt
        goes_on = len(following) > len(prompt) and following[: len(prompt)] == prompt
        ids += plain_ids(following[len(prompt) :]) if goes_on else response.query.replies[response.chosen]
    return ids

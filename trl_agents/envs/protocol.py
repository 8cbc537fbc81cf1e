"""What the trainers ask of an environment."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from trl_agents.episodes import TimeStep

# What the built-in suites pay for a solved task, as in the SHADOW paper's runs.
SUCCESS_REWARD = 10.0
# Beside the state, what must agree for two time steps to be the same.
OUTCOME_FIELDS = ("reward", "terminated", "truncated", "success", "goal")


class Environment(Protocol):
    """Two methods, on text. An instance is reset many times; a `close()` method, if there is one, is called last."""

    def reset(self, *args: Any, **task: Any) -> TimeStep:
        """Start an episode. The keywords are the columns of one row of the task dataset."""

    def step(self, action: str) -> TimeStep:
        """Take an action, which need not be admissible when the model writes its own."""


# It may also return what an adapter takes. Two attributes are optional: `with_expert()`, and `slow` to ask for
# workers.
EnvironmentFactory = Callable[[], Any]


class ContractError(ValueError):
    """An environment or its factory is written in a way that cannot work."""


def with_expert(factory: Any) -> Any:
    """The factory whose environments set `privileged` and `expert_action`, if this one offers such a variant."""
    method = getattr(factory, "with_expert", None)
    # On a class, it would be a method of the environments, not of their factory.
    return method() if callable(method) and not isinstance(factory, type) else factory


def state_of(time_step: TimeStep) -> tuple[str, frozenset[str]]:
    """What credit tells states apart by."""
    return time_step.observation if time_step.state_key is None else time_step.state_key, frozenset(time_step.actions)


def same_state(a: TimeStep, b: TimeStep) -> bool:
    return state_of(a) == state_of(b) and all(getattr(a, name) == getattr(b, name) for name in OUTCOME_FIELDS)


def checked(result: object, source: str) -> TimeStep:
    """Check what an environment returned before it can spoil a rollout, and give its fields plain types."""
    if not isinstance(result, TimeStep):
        # A tool class may well have a tool called `step`, and then looks like one of ours.
        other_way = ", or wrap a TRL tool class in `ToolAdapter`" if isinstance(result, str | None) else ""
        raise ContractError(f"{source} returned a {type(result).__name__}. Return a `trl_agents.TimeStep`{other_way}.")
    listed = isinstance(result.actions, Iterable) and not isinstance(result.actions, str)
    actions = list(result.actions) if listed else []
    requirements = {
        "observation": (isinstance(result.observation, str), "a string"),
        "goal": (isinstance(result.goal, str), "a string"),
        "rules": (isinstance(result.rules, str), "a string"),
        "state_key": (isinstance(result.state_key, str | None), "a string or None"),
        "privileged": (isinstance(result.privileged, str | None), "a string or None"),
        "expert_action": (isinstance(result.expert_action, str | None), "a string or None"),
        "actions": (listed and all(isinstance(a, str) and a for a in actions), "a list of non-empty strings"),
        "reward": (_is_finite(result.reward), "a finite number"),
        "score": (result.score is None or _is_finite(result.score), "a finite number or None"),
    }
    for name, (met, requirement) in requirements.items():
        if not met:
            raise ContractError(
                f"{source} returned the {name} {getattr(result, name)!r:.80}. It must be {requirement}."
            )
    # A set's order differs from process to process, and a repeat would count twice in "choose".
    ordered = sorted(actions) if isinstance(result.actions, set | frozenset) else actions
    texts = ("observation", "goal", "rules", "state_key", "privileged", "expert_action")
    flags = ("terminated", "truncated", "success", "free_form")
    # `str.__str__` gives the text of a subclass, such as an enum's member, which might not survive the trip from a
    # worker.
    fields: dict[str, Any] = {name: str.__str__(text) for name in texts if (text := getattr(result, name)) is not None}
    fields |= {name: bool(getattr(result, name)) for name in flags}
    score = None if result.score is None else float(result.score)
    return TimeStep(
        actions=tuple(dict.fromkeys(map(str.__str__, ordered))), reward=float(result.reward), score=score, **fields
    )


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except TypeError:
        return False

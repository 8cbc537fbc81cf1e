"""The environment protocol, and the validation of what environments return."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

from trl_agents._utils.images import images_in, read_images, task_images, with_images
from trl_agents._utils.messages import copied
from trl_agents._utils.texts import MOST_ACTIONS, MOST_CHARACTERS, storable
from trl_agents.envs.tool_schemas import schema_of
from trl_agents.episodes import Images, Messages, TimeStep, with_marks
from trl_agents.storage.chats.messages import place_images, read_messages

# What the built-in suites pay for a solved task, as in the SHADOW paper's runs.
SUCCESS_REWARD = 10.0
# The fields that must match, besides the state, for two time steps to be the same.
OUTCOME_FIELDS = ("reward", "terminated", "truncated", "success", "goal")
_TEXTS = ("observation", "goal", "rules")
_OPTIONAL_TEXTS = ("state_key", "privileged", "expert_action")
_FLAGS = ("terminated", "truncated", "success", "free_form")


class Environment(Protocol):
    """An environment needs `reset` and `step`. An instance is reset many times, and any `close()` is called last."""

    def reset(self, *args: Any, **task: Any) -> TimeStep:
        """Start an episode. The keywords are the columns of one row of the task dataset."""

    def step(self, action: str) -> TimeStep:
        """Take an action, which need not be admissible when the model writes its own."""


# A factory may also return anything that an adapter accepts, and may have any attribute of a `Suite`.
EnvironmentFactory = Callable[[], Any]


class ContractError(ValueError):
    """An environment or its factory is written in a way that cannot work."""


def state_of(time_step: TimeStep) -> tuple[str, frozenset[str]]:
    """Return the key by which credit assignment compares states."""
    seen = with_marks(time_step.observation, time_step.images)
    key = seen if time_step.state_key is None else time_step.state_key
    return key, frozenset(time_step.actions)


def same_state(a: TimeStep, b: TimeStep) -> bool:
    """Return whether two time steps have the same state and outcome. An unset `success` counts as False."""
    a = replace(a, success=bool(a.success))
    b = replace(b, success=bool(b.success))
    return state_of(a) == state_of(b) and all(getattr(a, name) == getattr(b, name) for name in OUTCOME_FIELDS)


def checked(result: object, source: str) -> TimeStep:
    """Validate what an environment returned, and convert its fields to plain types."""
    if not isinstance(result, TimeStep):
        # A tool class may well have a tool called `step`, and then looks like one of ours.
        other_way = ", or wrap a TRL tool class in `ToolAdapter`" if isinstance(result, str | None) else ""
        other_way = ", or wrap it in `GymnasiumAdapter`" if isinstance(result, tuple) else other_way
        raise ContractError(f"{source} returned a {type(result).__name__}. Return a `trl_agents.TimeStep`{other_way}.")
    if _is_plain(result):
        return result if type(result.actions) is tuple else replace(result, actions=tuple(result.actions))
    listed = isinstance(result.actions, Iterable) and not isinstance(result.actions, str)
    actions = list(islice(result.actions, MOST_ACTIONS + 1)) if listed else []
    texts = {name: getattr(result, name) for name in (*_TEXTS, *_OPTIONAL_TEXTS)}
    _check_sizes(texts, actions, source)
    requirements = {
        **{name: (isinstance(texts[name], str), "a string") for name in _TEXTS},
        **{name: (isinstance(texts[name], str | None), "a string or None") for name in _OPTIONAL_TEXTS},
        # An action cannot be sanitised like other text, since it goes back to the environment.
        "actions": (
            listed and all(isinstance(a, str) and a and storable(a) == str.__str__(a) for a in actions),
            "a list of non-empty strings of valid Unicode",
        ),
        **{name: (_is_flag(getattr(result, name)), "True or False") for name in _FLAGS},
        "reward": (_is_finite(result.reward), "a finite number"),
        "score": (result.score is None or _is_finite(result.score), "a finite number or None"),
    }
    for name, (met, requirement) in requirements.items():
        if not met:
            raise ContractError(
                f"{source} returned the {name} {reprlib.repr(getattr(result, name))}. It must be {requirement}."
            )
    # A set's order differs from process to process, and a repeat would count twice in "choose".
    ordered = sorted(actions) if isinstance(result.actions, set | frozenset) else actions
    fields: dict[str, Any] = {name: storable(text) for name, text in texts.items() if text is not None}
    fields |= {name: bool(getattr(result, name)) for name in _FLAGS} | {"state_key": fields.get("state_key") or None}
    if result.success is None:
        fields["success"] = None
    if result.messages:
        fields["messages"] = _checked_messages(result.messages, source)
    if result.tools is not None:
        try:
            fields["tools"] = tuple(map(schema_of, result.tools))
        except (TypeError, ValueError) as error:
            raise ContractError(f"{source} returned `tools` that cannot be used: {error}") from None
    score = None if result.score is None else float(result.score)
    step = TimeStep(
        actions=tuple(dict.fromkeys(map(str.__str__, ordered))), reward=float(result.reward), score=score, **fields
    )
    return _attach_images(
        step, _checked_images(result, "images", source), _checked_images(result, "goal_images", source)
    )


def with_task_images(first: TimeStep, task: Mapping[str, Any], source: str) -> TimeStep:
    """Add the task's `image` or `images` column to the goal, unless `reset` has given images itself."""
    if first.images or first.goal_images:
        return first
    try:
        return _attach_images(first, (), task_images(task))
    except ValueError as error:
        raise ContractError(f"{source} has images that cannot be used, in {error}") from None


def _checked_images(step: TimeStep, name: str, source: str) -> Images:
    images = getattr(step, name)
    try:
        return () if images is None else read_images(images)
    except ValueError as error:
        raise ContractError(f"{source} returned `{name}` that cannot be used: {error}") from None


def _attach_images(step: TimeStep, images: Images, goal_images: Images) -> TimeStep:
    """Attach images to a time step. Its `messages` get them too, since they replace the observation and goal."""
    in_messages = images_in(step.messages)
    if not (images or goal_images or in_messages):
        return step
    messages: list[Any] = list(step.messages)
    if messages:
        messages = read_messages(place_images(messages, tuple(one for one in goal_images if one not in in_messages)))
        unplaced = [image for image in images if image not in in_messages]
        if unplaced and messages[-1]["role"] not in ("user", "tool"):
            messages.append({"role": "user", "content": ""})
        last = {**messages[-1], "content": with_marks(messages[-1]["content"], unplaced)}
        messages[-1] = with_images(last, unplaced)
    return replace(
        step,
        goal=with_marks(step.goal, goal_images),
        messages=tuple(messages),
        images=(*images, *(image for image in in_messages if image not in (*images, *goal_images))),
        goal_images=goal_images,
    )


def _is_plain(step: TimeStep) -> bool:
    """Return whether the time step is valid as it is. Most are, and this check is several times cheaper."""
    if type(step) is not TimeStep or type(step.actions) not in (tuple, list) or len(step.actions) > MOST_ACTIONS:
        return False
    optional = [text for text in (step.state_key, step.privileged, step.expert_action) if text is not None]
    texts = [step.observation, step.goal, step.rules, *optional, *step.actions]
    flags = [step.terminated, step.truncated, step.free_form, False if step.success is None else step.success]
    numbers = [step.reward, 0.0 if step.score is None else step.score]
    if set(map(type, texts)) != {str} or set(map(type, flags)) != {bool} or set(map(type, numbers)) != {float}:
        return False
    return (
        step.tools is None
        and step.messages == ()
        and all(type(images) is tuple and not images for images in (step.images, step.goal_images))
        and step.state_key != ""
        and all(map(math.isfinite, numbers))
        and len(set(filter(None, step.actions))) == len(step.actions)
        and sum(map(len, texts)) <= MOST_CHARACTERS
        and all(map(str.isascii, texts))
    )


def _checked_messages(messages: object, source: str) -> Messages:
    try:
        # A copy, since the environment may go on changing its own list.
        read = tuple(copied(read_messages(messages)))
    except ValueError as error:
        raise ContractError(f"{source} returned `messages` that cannot be used: {error}") from None
    _check_sizes({"messages": max((message["content"] for message in read), key=len, default="")}, (), source)
    return read


def _check_sizes(texts: Mapping[str, object], actions: Sequence[object], source: str) -> None:
    if len(actions) > MOST_ACTIONS:
        raise ContractError(
            f"{source} returned more than {MOST_ACTIONS:,} actions, which is the limit. List the likely ones, and set "
            "`free_form` to take the others too."
        )
    sizes = {name: len(text) for name, text in texts.items() if isinstance(text, str)}
    sizes["actions"] = sum(len(action) for action in actions if isinstance(action, str))
    for name, size in sizes.items():
        if size > MOST_CHARACTERS:
            raise ContractError(
                f"{source} returned {size:,} characters as `{name}`, and the limit is {MOST_CHARACTERS:,}. Cut it "
                "down to what the agent needs."
            )


def _is_flag(value: Any) -> bool:
    """Return whether a value is safe to pass to `bool`, which would take "False", 0.5, -1 and NaN as true."""
    if isinstance(value, str | bytes):
        return not value
    try:
        return not hasattr(value, "__float__") or bool(value == 0 or value >= 1)
    except (TypeError, ValueError, RuntimeError):
        return False


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, OverflowError):
        return False

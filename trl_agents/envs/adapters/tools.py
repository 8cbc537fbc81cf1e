"""Tools as TRL takes them: a class whose public methods are tools, or a list of functions."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from trl_agents._utils.images import is_image, read_image, refuse_unread_images, task_images, with_images
from trl_agents._utils.references import name_of, unwrapped
from trl_agents._utils.texts import MOST_CHARACTERS, without_middle
from trl_agents._utils.tool_calls import NO_CALL_YET, TOOLS_IN_WORDS, ToolCall, answer_in, join_results, read_calls
from trl_agents.envs.adapters.calls import AsyncAdapter, Caller, Work, method_name
from trl_agents.envs.adapters.common import success_at_reset, success_of
from trl_agents.envs.adapters.tool_calls import every_call, shown_signature
from trl_agents.envs.error_texts import without_credentials
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.tool_schemas import typed_arguments
from trl_agents.episodes import EncodedImage, TimeStep
from trl_agents.storage.chats.messages import image_of_block, place_images

logger = logging.getLogger(__name__)

_FINISH = "finish"
_IMAGE_TYPES = ("image", "image_url")
_BLOCK_TYPES = ("text", *_IMAGE_TYPES, "audio", "video")


class ToolAdapter(AsyncAdapter):
    """Plays a TRL tool class, or plain functions. An action is one or more calls, such as `add(amount=2)`.

    As in TRL, the task is the row's `prompt` and what `reset` returns. What a tool returns or raises is the next
    observation. The episode ends on a final answer, on `finish()` or on a true `done` attribute, and the reward is
    asked for then, once. Whatever gives the reward also gets the `final_answer` if it has a parameter of that name.
    Any of these functions may be async. A result may be an image, or a list of images or of content blocks.

    In "choose", only tools whose arguments are all `bool` or `Literal` are listed. A class with a tool named `step`
    must be wrapped by hand, unless that tool is annotated `-> str`. An argument that is annotated as a pydantic model,
    a dataclass or an enum arrives as that type.

    Args:
        tools: An instance of the class, or a list of functions.
        functions: Further tools, beside the methods of a class.
        reward: A function from the instance to its reward. The default is its `get_reward()`, or else its `reward`
            attribute. With a list of functions, it gets an object whose `task` is the row, and there is no default.
        success_reward: The minimum reward that counts as a success. Without it, success is unknown.
        close_is_a_tool: Offer a method `close()` to the model. Otherwise it is called last, to free the instance.

    Attributes:
        needs_reward: Whether to raise for a class without a reward. It is False if there are `reward_funcs`.
        pays_attribute: Whether a `reward` attribute counts as the reward. It is False with TRL-style `reward_funcs`.
    """

    def __init__(
        self,
        tools: Any,
        *,
        functions: Sequence[Callable] = (),
        reward: Callable[..., float] | None = None,
        success_reward: float | None = None,
        close_is_a_tool: bool = False,
    ) -> None:
        self._reward = reward
        self._success_reward = success_reward
        self.needs_reward = True
        self.pays_attribute = True
        if isinstance(tools, list | tuple):
            self.tools: Any = _Stateless()
            self._methods = _by_name(tools)
        else:
            self.tools = tools
            self._methods = _methods_of(tools)
        if not callable(getattr(self.tools, "reset", None)):
            raise ContractError(f"{type(tools).__name__} has no `reset` method, which a tool class needs.")
        frees = "close" in self._methods and not (close_is_a_tool or isinstance(tools, list | tuple))
        self._free = self._methods.pop("close") if frees and not _needs_arguments(self._methods["close"]) else None
        self._answer: str | None = None
        self._describe_tools()
        self.add_functions(functions)

    def add_functions(self, functions: Sequence[Callable]) -> None:
        """Add functions as tools. As in TRL, they are listed before the methods."""
        added = _by_name(functions)
        taken = added.keys() & self._methods.keys()
        if taken:
            raise ContractError(f"Both a function and a method are named {min(taken)}. Rename one of them.")
        if added:
            self._methods = added | self._methods
            self._describe_tools()

    def _describe_tools(self) -> None:
        calls = {name: every_call(name, method) for name, method in self._methods.items()}
        listed = [call for some in calls.values() for call in some or ()]
        self._blank = TimeStep(
            "",
            (*listed, f"{_FINISH}()"),
            free_form=None in calls.values() or not calls,
            success=success_at_reset(self._success_reward),
        )
        lines = [
            f"{name}{shown_signature(method)}: {inspect.getdoc(unwrapped(method)) or ''}".rstrip(": ")
            for name, method in self._methods.items()
        ]
        if _FINISH not in self._methods:
            lines.append(f"{_FINISH}(): End the episode.")
        self._rules = "\n".join([TOOLS_IN_WORDS, *lines])

    def reset_work(self, call: Caller, /, **task: Any) -> Work[TimeStep]:
        self._answer = None
        first = yield from call(method_name(self.tools, "reset"), self.tools.reset, **task)
        if isinstance(first, TimeStep):
            raise ContractError(f"{type(self.tools).__name__} returns a TimeStep from `reset`, but lacks `step`.")
        prompt = task.get("prompt") or []
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self._images: list[EncodedImage] = []
        try:
            images = task_images(task)
            if not images:
                # A column that `reset` names is the tool class's to show.
                refuse_unread_images(task, used_columns=inspect.signature(self.tools.reset).parameters)
            messages = place_images(messages, images)
        except ValueError as error:
            raise ContractError(f"A task's images cannot be used: {error}") from None
        messages = [{**message, "content": self._text(message.get("content") or "")} for message in messages]
        system = [message["content"] for message in messages if message["role"] == "system"]
        goal = "\n".join(message["content"] for message in messages if message["role"] != "system")
        # As in TRL, what `reset` returns is part of the task, and so stays in view.
        added = "" if first is None else self._text(first)
        goal += added
        if added and messages and messages[-1]["role"] == "user":
            messages[-1]["content"] += added
        elif added or all(message["role"] == "system" for message in messages):
            messages.append({"role": "user", "content": added})
        if isinstance(self.tools, _Stateless) and not goal:
            raise ContractError(f"With no environment, a task needs a `prompt`. Its columns are: {', '.join(task)}.")
        if isinstance(self.tools, _Stateless) and not self._images:
            _warn_of_unshown(tuple(name for name, value in task.items() if is_image(value)))
        rules = "\n".join([*system, self._rules])
        tools = list(self._methods.values())
        start = replace(self._blank, observation=NO_CALL_YET, goal=goal, rules=rules, tools=tools)
        messages = [with_images(message, self._images) for message in messages]
        return replace(start, messages=messages, goal_images=tuple(self._images))

    def step_work(self, call: Caller, action: str) -> Work[TimeStep]:
        self._answer = answer_in(action)
        self._finished = False
        self._images = []
        results = ["Finished."]
        if self._answer is None:
            results = yield from self._use_tools(call, action)
        after = replace(self._blank, observation=join_results(results), images=tuple(self._images))
        if not self._is_over():
            return after
        settled = yield from self.settle(call, after)
        return replace(settled, terminated=True)

    def settle(self, call: Caller, last: TimeStep) -> Work[TimeStep]:
        """Add the episode's reward to its last step. As in TRL, a truncated episode is rewarded too."""
        if self._reward:
            reward = yield from self._ask(call, "the adapter's `reward`", self._reward, self.tools)
        elif hasattr(self.tools, "get_reward"):
            reward = yield from self._ask(call, method_name(self.tools, "get_reward"), self.tools.get_reward)
        elif hasattr(self.tools, "reward") and self.pays_attribute:
            reward = self.tools.reward
        elif not self.needs_reward:
            reward = 0.0
        else:
            raise ContractError(
                f"{type(self.tools).__name__} has no `step`, so it is taken for a TRL tool class, but it has no "
                "reward. Give it `get_reward()`, pass `reward_funcs`, or use `ToolAdapter(instance, reward=...)`."
            )
        return replace(last, reward=reward, success=success_of({}, True, reward or 0.0, self._success_reward))

    def close_work(self, call: Caller) -> Work[None]:
        if self._free:
            yield from call(method_name(self.tools, "close"), self._free)

    def _use_tools(self, call: Caller, action: str) -> Work[list[str]]:
        """Run the action's tool calls in order, since each may depend on the previous one, and return the results."""
        try:
            written = read_calls(action)
        except ValueError as error:
            return [f"Error: {error}"]
        results = []
        for one in written:
            result = yield from self._use_tool(call, one)
            # In the JSON list of several results, one character can become six.
            room = MOST_CHARACTERS // (2 if len(written) == 1 else 8 * len(written))
            results.append(without_middle(result, room))
        return results

    def _use_tool(self, call: Caller, written: ToolCall) -> Work[str]:
        if self._is_over():
            return "Error: the episode was over before this call."
        name = written.name
        if name not in self._methods:
            self._finished = name == _FINISH
            return "Finished." if self._finished else f"Error: there is no tool {name}."
        try:
            arguments = typed_arguments(self._methods[name], written.arguments)
            result = yield from call(f"the tool `{name}`", self._methods[name], *written.positional, **arguments)
        except Exception as error:  # TRL's tools tell the model of its mistakes by raising.
            return without_credentials(f"Error: {str(error) or type(error).__name__}")
        self._finished = name == _FINISH
        return self._text(result)

    def _text(self, content: Any) -> str:
        """Convert a tool result or a message's content to text. Each image becomes a mark and joins `_images`."""
        parts = content if isinstance(content, list | tuple) else [content]
        has_images = any(map(is_image, parts)) and all(is_image(part) or isinstance(part, str) for part in parts)
        are_blocks = isinstance(content, list) and parts and all(map(_is_block, parts))
        if not (has_images or are_blocks):
            return str(content)
        try:
            return "".join(map(self._part_text, parts))
        except ValueError as error:
            raise ContractError(f"A task or a tool gave an image that cannot be used: {error}") from None

    def _part_text(self, part: Any) -> str:
        if is_image(part) or (_is_block(part) and part["type"] in _IMAGE_TYPES):
            self._images.append(read_image(part) if is_image(part) else image_of_block(part))
            return self._images[-1].mark
        if isinstance(part, str):
            return part
        if part["type"] == "text":
            return part.get("text") or ""
        return f"[{part['type']}]"

    def _is_over(self) -> bool:
        return self._answer is not None or self._finished or getattr(self.tools, "done", False) is True

    def _ask(self, call: Caller, name: str, reward: Callable, *args: Any) -> Work[Any]:
        if "final_answer" in inspect.signature(reward).parameters:
            return call(name, reward, *args, final_answer=self._answer)
        return call(name, reward, *args)


class _Stateless:
    """Stands in for a tool class where there are only functions."""

    reward = 0.0

    def reset(self, **task: Any) -> Any:
        self.task = task


@cache
def _warn_of_unshown(columns: tuple[str, ...]) -> None:
    if columns:
        logger.warning(f"The model is not shown the pictures in `{columns[0]}`. To show them, rename it to `image`.")


def _by_name(functions: Any) -> dict[str, Callable]:
    wrong = [one for one in functions if not callable(one)]
    if wrong:
        raise TypeError(f"The tools include a {type(wrong[0]).__name__}. Pass functions.")
    names = [name_of(unwrapped(function)) for function in functions]
    unfit = [name for name, count in Counter(names).items() if count > 1 or not name.isidentifier()]
    if unfit:
        raise ValueError(f"A tool is named {unfit[0]}. Each needs a name of its own, by which the model calls it.")
    return dict(zip(names, functions, strict=True))


def _methods_of(tools: Any) -> dict[str, Callable]:
    """Return the tool methods by name. The class is inspected, since an instance would evaluate its properties."""
    names = [name for name, _ in inspect.getmembers(type(tools), inspect.isfunction) if not name.startswith("_")]
    return {name: getattr(tools, name) for name in names if name not in ("reset", "get_reward")}


def _needs_arguments(method: Callable) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    return False


def _is_block(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _BLOCK_TYPES

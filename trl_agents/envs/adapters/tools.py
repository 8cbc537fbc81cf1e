"""Classes written for TRL's `environment_factory`, whose public methods are tools."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trl_agents.envs.adapters.awaiting import Awaiter
from trl_agents.envs.adapters.common import is_success
from trl_agents.envs.adapters.tool_calls import every_call, parse_call
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import TimeStep

_FINISH = "finish"


class ToolAdapter:
    """Plays a TRL tool class. An action is one call, such as `add(amount=2)`, and `finish()` ends the episode.

    As in TRL, the task is the row's `prompt` and what `reset` returns. What a tool returns or raises is the next
    observation, and the reward is asked for once, at the end.
    A true `done` attribute ends the episode too.

    Args:
        tools: An instance of the class.
        reward: From the instance to its reward. By default its `get_reward()`, or else its `reward` attribute.
        success_reward: The least reward that counts as a success. By default, any above 0.
    """

    def __init__(
        self, tools: Any, *, reward: Callable[[Any], float] | None = None, success_reward: float | None = None
    ) -> None:
        self.tools = tools
        self._reward, self._success_reward = reward, success_reward
        # Listed on the class, since listing an instance would evaluate its properties.
        names = [name for name, _ in inspect.getmembers(type(tools), inspect.isfunction) if not name.startswith("_")]
        self._methods = {name: getattr(tools, name) for name in names if name not in ("reset", "get_reward")}
        if not self._methods:
            raise ContractError(f"{type(tools).__name__} has neither a `step` method nor public methods as tools.")

        calls = {name: every_call(name, method) for name, method in self._methods.items()}
        listed = [call for some in calls.values() for call in some or ()]
        self._blank = TimeStep("", (*listed, f"{_FINISH}()"), free_form=None in calls.values())
        lines = [
            f"{n}{inspect.signature(m)}: {inspect.getdoc(m) or ''}".rstrip(": ") for n, m in self._methods.items()
        ]
        if _FINISH not in self._methods:
            lines.append(f"{_FINISH}(): End the episode.")
        self._rules = "\n".join(["An action is one call to one of these tools, with literal arguments.", *lines])
        self._wait_for = Awaiter()

    def reset(self, **task: Any) -> TimeStep:
        first = self._wait_for(self.tools.reset(**task))
        if isinstance(first, TimeStep):
            raise ContractError(f"{type(self.tools).__name__} returns a TimeStep from `reset`, but lacks `step`.")
        prompt = task.get("prompt") or []
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = [_text(message["content"]) for message in messages if message["role"] == "system"]
        goal = "\n".join(_text(message["content"]) for message in messages if message["role"] != "system")
        # As in TRL, what `reset` returns is part of the task, and so stays in view.
        goal, observation = goal + ("" if first is None else _text(first)), "No tool has been called yet."
        return replace(self._blank, observation=observation, goal=goal, rules="\n".join([*system, self._rules]))

    def step(self, action: str) -> TimeStep:
        name = None
        try:
            name, args, kwargs = parse_call(action)
            if name in self._methods:
                observation = _text(self._wait_for(self._methods[name](*args, **kwargs)))
            else:
                observation = "Finished." if name == _FINISH else f"Error: there is no tool {name}."
        except Exception as error:  # TRL's tools tell the model of its mistakes by raising.
            name, observation = None, f"Error: {error}"
        after = replace(self._blank, observation=observation)
        finished = name == _FINISH or getattr(self.tools, "done", False) is True
        return replace(self.settle(after), terminated=True) if finished else after

    def settle(self, last: TimeStep) -> TimeStep:
        """Add the episode's reward to its last step. TRL also pays an episode that was cut off."""
        if self._reward:
            reward = self._reward(self.tools)
        elif hasattr(self.tools, "get_reward"):
            reward = self._wait_for(self.tools.get_reward())
        elif hasattr(self.tools, "reward"):
            reward = self.tools.reward
        else:
            raise ContractError(
                f"{type(self.tools).__name__} has no `step`, so it is taken for a TRL tool class, but it has no "
                "reward. Give it `get_reward()`, or wrap it in `ToolAdapter(instance, reward=...)`."
            )
        return replace(last, reward=reward, success=is_success({}, True, reward or 0.0, self._success_reward))

    def close(self) -> None:
        self._wait_for.close()


def _text(content: Any) -> str:
    """TRL also takes a list of content blocks. Their text is kept."""
    if isinstance(content, list) and content and all(isinstance(part, Mapping) and "type" in part for part in content):
        return "".join(part.get("text") or "" for part in content)
    return str(content)

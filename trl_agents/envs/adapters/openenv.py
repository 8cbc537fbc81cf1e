"""OpenEnv environments, in this process or behind a client."""

import asyncio
import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_agents.envs.adapters.calls import AsyncAdapter, Caller, Work, method_name
from trl_agents.envs.adapters.common import (
    ACTION_KEYS,
    SUCCESS_KEYS,
    first_of,
    success_at_reset,
    success_of,
    task_seed,
)
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import TimeStep

_NOT_SHOWN = {"done", "reward", "metadata", "goal", *ACTION_KEYS, *SUCCESS_KEYS}


class OpenEnvAdapter(AsyncAdapter):
    """Plays an OpenEnv `Environment`, or a client of a server. A task's columns go to its `reset`, with a seed.

    Args:
        env: The environment or the client.
        to_action: Converts the agent's text to an action, or to a dict of its fields. It is not needed if the action
            class has one required field.
        describe: Converts a dict of the observation's fields to text. By default the fields are listed.
        actions: The actions to show if the observation lists none in a field such as `legal_actions`.
        goal: The default goal, for tasks without one in a `goal` column or in the observation.
        rules: Standing instructions for every prompt.
        success_reward: The minimum final reward that counts as a success. Without it or a `success`, `is_success` or
            `won` in the observation, success is unknown.
    """

    def __init__(
        self,
        env: Any,
        *,
        to_action: Callable[[str], Any] | None = None,
        describe: Callable[[dict[str, Any]], str] | None = None,
        actions: Sequence[str] = (),
        goal: str = "",
        rules: str = "",
        success_reward: float | None = None,
    ) -> None:
        self._action_class = _action_class(getattr(env, "async_client", env))
        self._to_action = to_action or _into_single_field(env, self._action_class)
        self.env = env
        self._describe = describe or _list_fields
        self._actions = tuple(actions)
        self._goal = goal
        self._rules = rules
        self._success_reward = success_reward

    def reset_work(self, call: Caller, /, **task: Any) -> Work[TimeStep]:
        options = {**task, "seed": task_seed(task)}
        parameters = inspect.signature(_method(self.env, "reset")).parameters
        # OpenEnv's server leaves out what `reset` does not take. The same environment should work without one.
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        result = yield from self._ask(call, "reset", **options)
        fields = self._look(result)
        goal = task.get("goal") or fields.get("goal") or self._goal
        return replace(self._state, goal=goal, rules=self._rules, success=success_at_reset(self._success_reward))

    def step_work(self, call: Caller, action: str) -> Work[TimeStep]:
        try:
            move = self._to_action(action)
            if self._action_class and isinstance(move, Mapping):
                move = self._action_class(**move)
        except ValueError:  # Such as pydantic's, for a word where the action is a number.
            return self._state
        result = yield from self._ask(call, "step", move)
        fields = self._look(result)
        reward = float(result.reward or 0.0)
        success = success_of((fields.get("metadata") or {}) | fields, result.done, reward, self._success_reward)
        return replace(self._state, reward=reward, terminated=result.done, success=success)

    def close_work(self, call: Caller) -> Work[None]:
        yield from self._ask(call, "close")

    def _ask(self, call: Caller, name: str, /, *args: Any, **kwargs: Any) -> Work[Any]:
        from openenv.core.env_client import EnvClient
        from openenv.core.sync_client import SyncEnvClient

        label = method_name(self.env, name)
        request = functools.partial(_method(self.env, name), *args, **kwargs)
        if isinstance(self.env, EnvClient):
            return call(label, _on_the_loop, request)
        if isinstance(self.env, SyncEnvClient):
            # It only waits for a loop of its own, which any thread can do.
            return call(label, asyncio.to_thread, request)
        return call(label, request)

    def _look(self, result: Any) -> dict[str, Any]:
        from openenv.core.client_types import StepResult

        observation = result.observation if isinstance(result, StepResult) else result
        fields = dict(observation) if isinstance(observation, Mapping) else observation.model_dump()
        listed = first_of(fields, ACTION_KEYS)
        actions = self._actions if listed is None else tuple(map(str, listed))
        self._state = TimeStep(self._describe(fields), actions)
        return fields


async def _on_the_loop(request: Callable[[], Any]) -> Any:
    """Make a client's request on the event loop, since a client is async only when called from a running loop."""
    result = request()
    return await result if inspect.isawaitable(result) else result


def _list_fields(fields: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in fields.items() if name not in _NOT_SHOWN and value is not None}
    return "\n".join(str(value) if len(shown) == 1 else f"{name}: {value}" for name, value in shown.items())


def _method(env: Any, name: str) -> Any:
    """Return the named method. As OpenEnv's server does, prefer its `_async` variant if that is overridden."""
    from openenv.core.env_server.interfaces import Environment

    variant = f"{name}_async"
    has_variant = isinstance(env, Environment) and hasattr(Environment, variant)
    overridden = has_variant and getattr(type(env), variant) is not getattr(Environment, variant)
    return getattr(env, variant if overridden else name)


def _action_class(env: Any) -> Any:
    """Return the action class from the generic base (`Environment[MyAction, ...]`) or `step`'s hints, or None."""
    from openenv.core.env_server.types import Action

    hints = [hint for base in getattr(type(env), "__orig_bases__", ()) for hint in typing.get_args(base)]
    with contextlib.suppress(NameError):
        hints += typing.get_type_hints(_method(env, "step")).values()
    return next((hint for hint in hints if isinstance(hint, type) and issubclass(hint, Action)), None)


def _into_single_field(env: Any, action_class: Any) -> Callable[[str], Any]:
    own = {name: field for name, field in getattr(action_class, "model_fields", {}).items() if name != "metadata"}
    names = [name for name, field in own.items() if field.is_required()] or list(own)
    if len(names) == 1:
        return lambda text: {names[0]: text}
    raise ContractError(
        f"{type(env).__name__} names no action class with one required field, so text cannot be made into its "
        "actions. Wrap it, as in `OpenEnvAdapter(env, to_action=lambda text: MyAction(message=text))`."
    )

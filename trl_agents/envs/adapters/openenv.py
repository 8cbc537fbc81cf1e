"""OpenEnv environments, in this process or behind a client."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_agents.envs.adapters.common import ACTION_KEYS, SUCCESS_KEYS, first_of, is_success, task_seed
from trl_agents.envs.protocol import ContractError
from trl_agents.episodes import TimeStep

_NOT_SHOWN = {"done", "reward", "metadata", "goal", *ACTION_KEYS, *SUCCESS_KEYS}


class OpenEnvAdapter:
    """Plays an OpenEnv `Environment`, or a client of a server. A task's columns go to its `reset`, with a seed.

    Args:
        to_action: From the agent's text to an action. Not needed if the action class has one required field.
        describe: From the observation's fields, as a dict, to text. By default the fields are listed.
        actions: The list to show where the observation has none, such as `legal_actions`.
        goal: For tasks that have none in a `goal` column or in the observation.
        rules: Standing instructions for every prompt.
        success_reward: The least last reward that counts as a success.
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
        from openenv.core.env_client import EnvClient

        self._to_action = to_action or _single_field_action(getattr(env, "async_client", env))
        # A bare client turns asynchronous where an event loop is running, as one is in a notebook.
        self.env = env.sync() if isinstance(env, EnvClient) else env
        self._describe = describe or _list_fields
        self._actions, self._goal, self._rules, self._success_reward = tuple(actions), goal, rules, success_reward

    def reset(self, **task: Any) -> TimeStep:
        options = {**task, "seed": task_seed(task)}
        parameters = inspect.signature(self.env.reset).parameters
        # OpenEnv's server leaves out what `reset` does not take. The same environment should work without one.
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        fields = self._look(self.env.reset(**options))
        return replace(self._state, goal=task.get("goal") or fields.get("goal") or self._goal, rules=self._rules)

    def step(self, action: str) -> TimeStep:
        try:
            move = self._to_action(action)
        except ValueError:  # Such as pydantic's, for a word where the action is a number.
            return self._state
        result = self.env.step(move)
        fields, reward = self._look(result), float(result.reward or 0.0)
        success = is_success((fields.get("metadata") or {}) | fields, result.done, reward, self._success_reward)
        return replace(self._state, reward=reward, terminated=result.done, success=success)

    def close(self) -> None:
        self.env.close()

    def _look(self, result: Any) -> dict[str, Any]:
        from openenv.core.client_types import StepResult

        observation = result.observation if isinstance(result, StepResult) else result
        fields = dict(observation) if isinstance(observation, Mapping) else observation.model_dump()
        listed = first_of(fields, ACTION_KEYS)
        actions = self._actions if listed is None else tuple(map(str, listed))
        self._state = TimeStep(self._describe(fields), actions)
        return fields


def _list_fields(fields: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in fields.items() if name not in _NOT_SHOWN and value is not None}
    return "\n".join(str(value) if len(shown) == 1 else f"{name}: {value}" for name, value in shown.items())


def _single_field_action(env: Any) -> Callable[[str], Any]:
    """Find the action class in the generic base, as in `Environment[MyAction, ...]`, or on `step`."""
    from openenv.core.env_server.types import Action

    bases = getattr(type(env), "__orig_bases__", ())
    hints = [hint for base in bases for hint in typing.get_args(base)]
    hints += [parameter.annotation for parameter in inspect.signature(env.step).parameters.values()]
    action: Any = next((hint for hint in hints if isinstance(hint, type) and issubclass(hint, Action)), Action)
    required = [name for name, field in action.model_fields.items() if field.is_required()]
    if len(required) == 1:
        return lambda text: action(**{required[0]: text})
    raise ContractError(
        f"{type(env).__name__} names no action class with one required field, so text cannot be made into its "
        'actions. Wrap it, as in `OpenEnvAdapter(env, to_action=lambda text: {"message": text})`.'
    )

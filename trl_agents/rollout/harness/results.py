"""Calls an agent's function, and interprets what it returns."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from trl_agents._utils.texts import storable
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.runner import Fault, fault_of

_CONNECTION = ("base_url", "api_key")
_RESULT_KEYS = ("reward", "success", "score", "answer")
# With these, the OpenAI Agents SDK, LangChain, LangGraph and pydantic-ai give up on a model that misbehaves.
_MODEL_ERRORS = {
    *("MaxTurnsExceeded", "ModelBehaviorError", "GraphRecursionError", "OutputParserException"),
    *("StructuredOutputError", "UnexpectedModelBehavior", "UsageLimitExceeded"),
    *("OutputGuardrailTripwireTriggered", "ToolInputGuardrailTripwireTriggered"),
}


@dataclass(frozen=True)
class AgentResult:
    """How an agent's run ended.

    Attributes:
        answer: The agent's final answer, for `reward_funcs`.
        fault: Set if the agent crashed or hung.
        blames_the_model: The framework raised because of the model's replies, so the episode can be trained on.
        mistake: An error message if the agent returned an invalid value, which stops training.
        last_line: A command's last line of output, which `read_last_line` has yet to parse.
    """

    reward: float | None = None
    success: bool | None = None
    score: float | None = None
    answer: str | None = None
    fault: Fault | None = None
    blames_the_model: bool = False
    mistake: str = ""
    last_line: str = ""


def bind(agent: Callable[..., Any], base_url: str, api_key: str, task: Mapping[str, Any]) -> Callable[[], Any]:
    """Bind the agent to its connection arguments and to the task columns that it has parameters for."""
    signature = inspect.signature(agent)
    parameters = signature.parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    keywords = {name: value for name, value in task.items() if takes_all or name in parameters}
    for name in keywords.keys() & set(_CONNECTION):
        raise ContractError(f"The tasks have a column `{name}`, which the agent gets from the Harness. Rename it.")
    by_name = {name for name, one in parameters.items() if one.kind != one.POSITIONAL_ONLY}
    takes_positions = any(one.kind < one.KEYWORD_ONLY for one in parameters.values())
    positional: tuple[str, ...] = ()
    if takes_positions and not by_name.issuperset(_CONNECTION):
        positional = (base_url, api_key)
    else:
        keywords |= {"base_url": base_url, "api_key": api_key}
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise ContractError(
            f"The agent cannot be called: {error}. It is given `base_url`, `api_key` and the task's columns "
            f"({', '.join(task) or 'there are none'})."
        ) from None
    return partial(agent, *positional, **keywords)


def result_of_call(call: Callable[[], Any], wait_for: Callable[[Any], Any]) -> AgentResult:
    """Run the agent. `wait_for` gets its return value, and awaits it if necessary."""
    try:
        return result_of_value(wait_for(call()))
    except BaseException as error:
        return AgentResult(fault=fault_of(error), blames_the_model=_blames_the_model(error))


def result_of_value(value: Any) -> AgentResult:
    # Unwrap numpy and torch scalars.
    value = value.item() if getattr(value, "shape", None) == () else value
    given = value
    if not isinstance(value, Mapping):
        given = {"answer": value} if isinstance(value, str) else {"reward": value}
    if isinstance(value, bool):
        given = {"success": value}
    reward, success, score, answer = map(given.get, _RESULT_KEYS)
    are_numbers = all(one is None or hasattr(one, "__float__") for one in (reward, success, score))
    is_valid = are_numbers and isinstance(answer, str | None) and success in (None, True, False)
    if not (is_valid and given.keys() & set(_RESULT_KEYS)):
        return AgentResult(
            mistake=f"returned the {type(value).__name__} {value!r:.80}. Return a number, True or False, a dict with "
            "`reward` and `success`, or else its answer as text or None, for `reward_funcs` to judge."
        )
    reward = success if reward is None else reward
    for number in (reward, score):
        if number is not None and not math.isfinite(number):
            return AgentResult(fault=Fault(f"returned {number}"))
    return AgentResult(
        reward=None if reward is None else float(reward),
        success=None if success is None else bool(success),
        score=None if score is None else float(score),
        answer=None if answer is None else storable(answer),
    )


def read_last_line(line: str) -> AgentResult:
    """Parse a command's last line of output. The result is empty if the line is not a reward."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return AgentResult()
    is_a_result = isinstance(value, int | float) or (isinstance(value, Mapping) and value.keys() & set(_RESULT_KEYS))
    return result_of_value(value) if is_a_result else AgentResult()


def _blames_the_model(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_blames_the_model, error.exceptions))
    return any(kind.__name__ in _MODEL_ERRORS for kind in type(error).__mro__)

"""tau2-bench's results: one document with all simulations, in which the simulated user may have tools too."""

from collections.abc import Mapping
from typing import Any

from trl_agents._utils.messages import Message
from trl_agents.storage.chats.messages import as_object, parsed

_FINAL_STOPS = ("user_stop", "agent_stop")


def simulations_in(results: Mapping[str, Any]) -> list[Any] | None:
    """Return a row for each simulation, with the domain's policy and tools, or None for another format."""
    simulations = results.get("simulations")
    if results.get("simulation_index") and not simulations:
        raise ValueError('it only lists the simulations of tau2-bench. Save those results with `format="json"`.')
    if not (isinstance(simulations, list) and results.keys() & {"info", "tasks"}):
        return None
    environment = as_object(as_object(results.get("info") or {}).get("environment_info") or {})
    tools = [
        {"name": tool.get("name"), "description": tool.get("doc"), "parameters": tool.get("params")}
        for tool in map(as_object, as_object(environment.get("tool_defs") or {}).values())
    ]
    return [{"policy": environment.get("policy"), "tools": tools} | as_object(one) for one in simulations]


def read_row(row: dict[str, Any]) -> dict[str, Any] | None:
    if not ("termination_reason" in row and "reward_info" in row) and not ("policy" in row and "trial" in row):
        return None
    messages = parsed(row.get("messages") or [])
    if row.get("ticks") or not isinstance(messages, list):
        raise ValueError("it is a simulation of tau2-bench without a list of `messages`, as one of speech is.")
    messages = list(map(parsed, messages))
    # The benchmark itself writes the greeting.
    if messages and isinstance(messages[0], Mapping) and messages[0].get("role") == "assistant":
        messages[0] = {**messages[0], "weight": 0}
    outcome = {
        "system": row.get("policy"),
        "reward": as_object(row.get("reward_info") or {}).get("reward"),
        "truncated": row.get("termination_reason", _FINAL_STOPS[0]) not in _FINAL_STOPS,
    }
    return outcome | {key: value for key, value in row.items() if key != "policy"} | {"messages": messages}


def read_message(message: Message) -> list[Message] | None:
    """Convert a message, dropping the user's tool calls and their results, which the agent never sees."""
    if message.get("tool_messages"):
        results = map(as_object, message["tool_messages"])
        return [_result(result) for result in results if result.get("requestor") != "user"]
    if message.get("role") == "tool":
        return [] if message.get("requestor") == "user" else [_result(message)]
    calls = parsed(message.get("tool_calls"))
    if message.get("role") == "user" and isinstance(calls, list) and calls:
        return [] if all(as_object(call).get("requestor") == "user" for call in calls) else None
    return None


def _result(message: Message) -> Message:
    if "tool_call_id" in message or "id" not in message:
        return message
    return {"tool_call_id" if key == "id" else key: value for key, value in message.items()}

"""The text format of tool calls and final answers as actions, shared by policies, environments and logs."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# `ToolAdapter` writes these when the tools are described in the prompt. A chat template has its own format.
TOOLS_IN_WORDS = "An action is one call to one of these tools, with literal arguments."
NO_CALL_YET = "No tool has been called yet."

TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ADVICE = 'write a call with literal arguments, as in name(key="value").'


class ToolCall(NamedTuple):
    """A tool's name, and its arguments by name and by position."""

    name: str
    arguments: Mapping[str, Any]
    positional: Sequence[Any] = ()


def action_of(calls: Sequence[ToolCall]) -> str:
    """Serialize one call as a JSON object, or several as a list. Keys are sorted, so equal calls give equal text."""
    listed = [{"name": call.name, "arguments": json.loads(_json(call.arguments, sort_keys=True))} for call in calls]
    return _json(listed[0] if len(listed) == 1 else listed)


def answer_action(answer: str) -> str:
    return _json({"answer": answer})


def answer_in(action: str) -> str | None:
    """Return the final answer, or None if the action is something else."""
    match _loaded(action) if action.startswith('{"answer"') else None:
        case {"answer": str(answer), **others} if not others:
            return answer
    return None


def read_calls(action: str) -> list[ToolCall]:
    """Parse JSON, with or without `<tool_call>` tags, or `name(1, key="value")`, or a bare name. No code is run."""
    text = action.strip()
    if text.startswith("<tool_call>") and not TAGGED_CALL.sub("", text).strip():
        return [call for inner in TAGGED_CALL.findall(text) for call in read_calls(inner)]
    loaded = _loaded(text) if text.startswith(("{", "[")) else None
    if loaded:
        return list(map(call_from_json, loaded if isinstance(loaded, list) else [loaded]))
    try:
        tree = ast.parse(text, mode="eval").body
        return list(map(_python_call, tree.elts if isinstance(tree, ast.List) and tree.elts else [tree]))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(_ADVICE) from None


def call_from_json(call: Any) -> ToolCall:
    """Parse a call in the format of transformers, OpenAI, Anthropic or Llama. An unknown key is an error."""
    call = call["function"] if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) else call
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise ValueError(_ADVICE)
    keys = [key for key, value in call.items() if key not in ("name", "id", "type") and value not in (None, "")]
    arguments = call[keys[0]] if keys else {}
    arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
    if len(keys) > 1 or (keys and keys[0] not in _ARGUMENT_KEYS) or not isinstance(arguments, Mapping):
        raise ValueError('a call has a "name", and an object of "arguments".')
    return ToolCall(call["name"], dict(arguments))


def join_results(results: Sequence[str]) -> str:
    """Return the observation after tool calls: a single result as it is, or several as a JSON list."""
    return results[0] if len(results) == 1 else _json(results)


def split_results(observation: str, count: int) -> list[str]:
    """Split an observation into `count` results. If it is not a list of that length, the last call gets it all."""
    listed = _loaded(observation) if count > 1 else None
    if isinstance(listed, list) and len(listed) == count:
        return [result if isinstance(result, str) else _json(result) for result in listed]
    return [""] * (count - 1) + [observation]


def _python_call(node: ast.expr) -> ToolCall:
    match node:
        case ast.Name(name):
            return ToolCall(name, {})
        case ast.Call(ast.Name(name), args, keywords):
            named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
            return ToolCall(name, named, [ast.literal_eval(arg) for arg in args])
    raise ValueError


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _json(value: Any, sort_keys: bool = False) -> str:
    # An escape such as \ud800 gives text that could not be stored.
    return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=str).encode(errors="replace").decode()

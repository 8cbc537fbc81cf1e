"""Tool calls as text."""

import ast
import inspect
import itertools
import json
import math
import typing
from collections.abc import Callable
from typing import Any, Literal

_MOST_CALLS = 64


def parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Read `name(1, key="value")`, a bare name, or `{"name": ..., "arguments": {...}}`. Nothing is evaluated."""
    text = text.strip()
    try:
        if text.startswith("{"):
            call = json.loads(text)
            return str(call["name"]), [], dict(call.get("arguments") or {})
        match ast.parse(text, mode="eval").body:
            case ast.Name(name):
                return name, [], {}
            case ast.Call(ast.Name(name), args, keywords):
                named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                return name, [ast.literal_eval(arg) for arg in args], named
    except (SyntaxError, ValueError, KeyError, TypeError):
        pass
    raise ValueError('write one call with literal arguments, as in name(key="value").')


def every_call(name: str, tool: Callable[..., Any]) -> list[str] | None:
    """All the ways to call a tool whose arguments are booleans or `Literal`s, or None if they cannot be listed."""
    try:
        hints = typing.get_type_hints(tool)
    except NameError:
        hints = {}
    choices = []
    for parameter in inspect.signature(tool).parameters:
        hint = hints.get(parameter)
        if hint is not bool and typing.get_origin(hint) is not Literal:
            return None
        choices.append([f"{parameter}={value!r}" for value in typing.get_args(hint) or (True, False)])
    if math.prod(map(len, choices)) > _MOST_CALLS:
        return None
    return [f"{name}({', '.join(arguments)})" for arguments in itertools.product(*choices)]

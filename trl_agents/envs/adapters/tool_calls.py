"""Listing the calls of a tool, for "choose"."""

import inspect
import itertools
import math
import typing
from collections.abc import Callable
from typing import Any, Literal

_MOST_CALLS = 64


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

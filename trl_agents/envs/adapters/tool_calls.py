"""How a tool can be called: its signature for the prompt, and the list of its calls for "choose"."""

import inspect
import itertools
import math
import typing
from collections.abc import Callable
from typing import Any, Literal

from trl_agents._utils.references import type_hints

_MAX_CALLS = 64


class _Hidden:
    def __repr__(self) -> str:
        return "..."


def shown_signature(tool: Callable[..., Any]) -> inspect.Signature:
    """Return the signature to show in a prompt.

    Prompts are saved, so values that could be secret are hidden: a `partial`'s keywords, and defaults such as text.
    """
    signature = inspect.signature(tool)
    hints = type_hints(tool)
    shown = []
    for name, parameter in signature.parameters.items():
        if name in getattr(tool, "keywords", ()):
            continue
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(default, int | float | None)
        is_empty = isinstance(default, str | list | tuple | dict) and not default
        is_listed = typing.get_origin(hints.get(name)) is Literal
        shown.append(parameter if is_plain or is_empty or is_listed else parameter.replace(default=_Hidden()))
    return signature.replace(parameters=shown)


def every_call(name: str, tool: Callable[..., Any]) -> list[str] | None:
    """List every call of a tool whose arguments are all `bool` or `Literal`. Return None if that is not possible."""
    hints = type_hints(tool)
    choices = []
    for parameter in shown_signature(tool).parameters:
        hint = hints.get(parameter)
        if hint is not bool and typing.get_origin(hint) is not Literal:
            return None
        choices.append([f"{parameter}={value!r}" for value in typing.get_args(hint) or (True, False)])
    if math.prod(map(len, choices)) > _MAX_CALLS:
        return None
    return [f"{name}({', '.join(arguments)})" for arguments in itertools.product(*choices)]

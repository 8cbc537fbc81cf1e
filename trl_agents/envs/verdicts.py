"""Whether an environment reports success, which must be known even if no episode has been solved yet.

Many environments pass `success=True` on a win and say nothing otherwise. While every episode fails, their time steps
look like those of an environment that never reports success. Only their code tells the two apart.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from trl_agents.envs.adapters.common import SUCCESS_KEYS
from trl_agents.episodes import TimeStep

_ADAPTERS = "trl_agents.envs.adapters"


def reports_success(environment: Any) -> bool:
    """Return whether its code, or that of an environment that it wraps as `env`, has a `success` keyword or key."""
    keys: tuple[str, ...] = ("success",)
    seen = set()
    while environment is not None and id(environment) not in seen:
        seen.add(id(environment))
        kind: type = type(environment)
        if kind.__module__.startswith(_ADAPTERS):
            keys = SUCCESS_KEYS
        elif not _literals_of(kind).isdisjoint(keys):
            return True
        environment = getattr(environment, "__dict__", {}).get("env")
    return False


@cache
def _literals_of(kind: type) -> frozenset[str]:
    """The keywords and strings in a class's methods, and in the functions and time steps that those name."""
    waiting = [member for _, member in inspect.getmembers_static(kind)]
    seen = set()
    literals = set()
    while waiting:
        member = waiting.pop()
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, TimeStep) and member.success is not None:
            literals.add("success")
        if not isinstance(member, FunctionType) or member in seen:
            continue
        seen.add(member)
        waiting.append(getattr(member, "__wrapped__", None))
        for code in _with_nested(member.__code__):
            waiting += [member.__globals__.get(name) for name in code.co_names]
            if "super" in code.co_names:
                waiting += [vars(base).get(name) for base in kind.__mro__ for name in code.co_names]
            literals.update(_strings(code.co_consts))
    return frozenset(literals)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple):
            yield from _strings(constant)

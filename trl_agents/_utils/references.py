"""Importing and naming a user's code that a flag or a setting refers to."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, Self, get_type_hints


def import_object(reference: str, files: dict[str, dict[str, Any]] | None = None) -> Any:
    """Return what "MODULE:NAME" or "FILE.py:NAME" names. The working directory is searched for the module too.

    Args:
        files: A cache of the globals of files that were already run. With it, each file is run only once.
    """
    place, _, name = reference.rpartition(":")
    if not place:
        raise ValueError(f"{reference!r} names nothing. Write it as FILE.py:NAME or MODULE:NAME.")
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    files = {} if files is None else files
    if is_file and os.path.abspath(place) not in files:
        files[os.path.abspath(place)] = runpy.run_path(place)
    names = files[os.path.abspath(place)] if is_file else vars(importlib.import_module(place))
    if name not in names:
        raise ValueError(f"{place} defines no {name!r}.")
    return names[name]


def name_of(part: object) -> str:
    """Return the name of a function, a class or a callable object."""
    return getattr(part, "__name__", type(part).__name__)


def unwrapped(part: object) -> object:
    """Return the function that a `partial` wraps, or else `part` itself."""
    return getattr(part, "func", part)


class NamedFunction(str):
    """A string of the form "module:name" that also carries its function, so a setting can be logged as text."""

    function: Callable

    @classmethod
    def of(cls, function: Callable, name: str | None = None) -> Self:
        """Wrap a function. If `name` refers to a file, only the module's name is kept, since paths are private."""
        place, _, own = (name or "").rpartition(":")
        module = os.path.basename(place).removesuffix(".py") or getattr(unwrapped(function), "__module__", None)
        named = cls(f"{module}:{own or name_of(unwrapped(function))}")
        named.function = function
        return named

    def __deepcopy__(self, memo: object) -> Self:
        return self


def type_hints(function: Any) -> dict[str, Any]:
    """Return the function's type hints, or an empty dict if any of them cannot be resolved."""
    try:
        return get_type_hints(unwrapped(function))
    except (NameError, TypeError):
        return {}

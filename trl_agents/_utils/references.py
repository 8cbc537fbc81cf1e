"""A user's code, named in a flag or a setting."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, Self, get_type_hints


def import_object(reference: str, files: dict[str, dict[str, Any]] | None = None) -> Any:
    """Return what "MODULE:NAME" or "FILE.py:NAME" names. The working directory is searched for the module too.

    Args:
        files: The variables of the files that have been run. With it, all that is named in one file shares them.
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
    """The name of a function, a class or a callable object."""
    return getattr(part, "__name__", type(part).__name__)


def unwrapped(part: object) -> object:
    """The function of a `partial`, or else the thing itself."""
    return getattr(part, "func", part)


class NamedFunction(str):
    """A function in a setting. It reads, and is logged, as the text "module:name"."""

    function: Callable

    @classmethod
    def of(cls, function: Callable, name: str | None = None) -> Self:
        """Of a reference to a file, the `name` keeps only the module's name, since a path is private."""
        place, _, own = (name or "").rpartition(":")
        module = os.path.basename(place).removesuffix(".py") or getattr(unwrapped(function), "__module__", None)
        named = cls(f"{module}:{own or name_of(unwrapped(function))}")
        named.function = function
        return named

    def __deepcopy__(self, memo: object) -> Self:
        return self


def type_hints(function: Any) -> dict[str, Any]:
    """Empty if one of them cannot be resolved."""
    try:
        return get_type_hints(unwrapped(function))
    except (NameError, TypeError):
        return {}

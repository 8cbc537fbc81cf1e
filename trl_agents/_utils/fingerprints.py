"""Fingerprints that identify a user's function, class or object without storing the values that it holds."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_agents._utils.hashing import checksum
from trl_agents._utils.held_values import held_values
from trl_agents._utils.references import name_of, unwrapped

_SCALARS = (str, int, float, type(None))


def fingerprint(part: object) -> str:
    """Return the name of `part`, with a checksum of its source and of the options that it was created with."""
    return f"{name_of(unwrapped(part))} ({checksum([json.dumps(_traits(part))])[:8]})"


def options_checksum(part: object) -> str:
    """Return one checksum of the code and options of `part`. Seeds are left out, so an experiment's runs share it."""
    values = {name: value for name, value in held_values("part", part).items() if not name.lower().endswith(".seed")}
    return checksum([json.dumps(values, sort_keys=True)])


def source_checksum(parts: Iterable[object]) -> str | None:
    """Return a checksum of the files that define `parts`, or None if all are built in. Imports are not followed."""
    sources = set()
    for function in (function for part in parts for function in _functions_of(part) if not _is_built_in(function)):
        with suppress(OSError):
            # The rest of a script or a notebook changes for other reasons.
            is_in_script = function.__module__ == "__main__"
            path = Path(function.__code__.co_filename)
            sources.add(inspect.getsource(function).encode() if is_in_script else path.read_bytes())
    return checksum(sorted(sources)) if sources else None


def _is_built_in(function: Any) -> bool:
    """Return whether trl_agents defines the function. Its source may change between releases with no effect."""
    return (function.__module__ or "").startswith("trl_agents.")


def _functions_of(part: Any) -> Iterator[Any]:
    """Yield the function itself, or a class's or object's `__init__`, `__call__` and non-dunder methods."""
    part = getattr(part, "func", getattr(part, "__func__", part))
    if inspect.isfunction(part):
        yield part
    else:
        members = inspect.getmembers_static(part if isinstance(part, type) else type(part), inspect.isfunction)
        yield from (function for name, function in members if name in ("__init__", "__call__") or "__" not in name)


def _traits(part: Any) -> list[Any]:
    traits = [_plain(getattr(part, name, None)) for name in ("args", "keywords") if hasattr(part, "func")]
    for function in _functions_of(part):
        with suppress(OSError, ValueError):
            traits += [] if _is_built_in(function) else [inspect.getsource(function)]
            # A list or an object in a closure is usually state rather than an option.
            cells = (cell.cell_contents for cell in function.__closure__ or ())
            traits += [value for value in cells if isinstance(value, _SCALARS)]
    constructor = type(part).__init__
    if inspect.isfunction(constructor) and not isinstance(part, type):
        names = list(inspect.signature(constructor).parameters)[1:]
        traits += [_plain(getattr(part, name, getattr(part, f"_{name}", None))) for name in names]
    return traits


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return sorted([str(name), _plain(inner)] for name, inner in value.items())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, _SCALARS) else str(getattr(value, "name_or_path", None) or name_of(value))

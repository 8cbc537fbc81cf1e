"""Checksums of the values that a user's function, class or object holds. The values may be secret."""

import inspect
import json
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from trl_agents._utils.hashing import checksum

_SCALARS = (str, bytes, int, float, type(None))
# Limits on the work, since a global variable may be a whole data set. A larger container is sampled.
_DEEPEST = 16
_MOST_ITEMS = 10_000
_MOST_VALUES = 200_000
_MOST_CHARACTERS = 100_000
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")

Variables = Iterator[tuple[str, Any]]


def held_values(name: str, part: object) -> dict[str, str]:
    """Return a checksum for `part` and for each variable that it reaches, under names such as "NAME.level".

    Those are a partial's arguments, an object's or a class's attributes, and a function's defaults, closure and
    global variables. A library's objects count by their `repr` and their plain public attributes.
    """
    walk = _Walk()
    walk.note(name, part, depth=0)
    return {variable: checksum(texts) for variable, texts in walk.texts.items()}


class _Walk:
    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = defaultdict(list)
        self._count = 0
        # By id, with the value itself, which keeps that id from being used again.
        self._seen: dict[int, tuple[object, str]] = {}

    def note(self, name: str, value: Any, depth: int) -> None:
        text = self._text(name, value, depth + 1)
        self.texts[name].append(text)

    def _text(self, name: str, value: Any, depth: int) -> str:
        """What stands for the value itself. Its variables are noted under names of their own."""
        self._count += 1
        if isinstance(value, str | bytes):
            return f"{len(value)} {value[:: len(value) // _MOST_CHARACTERS + 1]!r}"
        if isinstance(value, _SCALARS):
            return repr(value)
        if depth > _DEEPEST or self._count > _MOST_VALUES:
            return type(value).__name__
        if id(value) not in self._seen:
            # The name of its type stands for it within itself, and where it cannot be read.
            self._seen[id(value)] = value, type(value).__name__
            with suppress(Exception):
                self._seen[id(value)] = value, self._read(name, value, depth)
        return self._seen[id(value)][1]

    def _read(self, name: str, value: Any, depth: int) -> str:
        text_of = partial(self._text, name, depth=depth + 1)
        if hasattr(type(value), "iloc"):
            return text_of([value.shape, value.iloc[:: _stride(len(value))].to_numpy()])
        if hasattr(type(value), "tolist") and hasattr(type(value), "reshape"):
            elements = value.reshape(-1)
            return text_of([tuple(value.shape), elements[:: _stride(len(elements))].tolist()])
        if isinstance(value, Mapping):
            items = (json.dumps([text_of(key), text_of(inner)]) for key, inner in islice(value.items(), _MOST_ITEMS))
            return checksum([str(len(value)), *sorted(items)])
        if isinstance(value, Set):
            # Its order differs from process to process, so there is no sample to take.
            return checksum(sorted(map(text_of, value))) if len(value) <= _MOST_ITEMS else f"{len(value)} items"
        if isinstance(value, list | tuple | deque):
            return checksum([str(len(value)), *map(text_of, islice(value, 0, None, _stride(len(value))))])
        if isinstance(value, partial):
            for keyword, argument in value.keywords.items():
                self.note(f"{name}.{keyword}", argument, depth)
            return text_of([value.func, value.args])
        if isinstance(value, MethodType):
            return text_of([value.__func__, value.__self__])
        for variable, inner in _variables(value):
            self.note(f"{name}.{variable}", inner, depth)
        return _identity(value)


def _stride(length: int) -> int:
    return length // _MOST_ITEMS + 1


def _identity(value: Any) -> str:
    if isinstance(value, FunctionType):
        # Lambdas share a name, and may share a line.
        code = "" if _is_from_a_library(value) else _code_text(value.__code__)
        return value.__qualname__ + code
    if isinstance(value, type):
        return value.__qualname__
    if _is_from_a_library(type(value)):
        return _ADDRESS.sub("", repr(value))
    return type(value).__qualname__


def _code_text(code: CodeType) -> str:
    constants = [_code_text(one) if isinstance(one, CodeType) else _constant_text(one) for one in code.co_consts]
    return checksum([code.co_code, *code.co_names, *constants])


def _constant_text(constant: object) -> str:
    """A set's order differs from process to process."""
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _variables(value: Any) -> Variables:
    if isinstance(value, FunctionType):
        yield from _of_function(value)
    elif isinstance(value, type):
        yield from _of_class(value)
    elif not inspect.ismodule(value):
        yield from _of_object(value)


def _of_function(function: FunctionType) -> Variables:
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    yield from ((name, value) for name, value in defaults.items() if value is not None)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has not been assigned yet has an empty cell.
        with suppress(ValueError):
            yield name, cell.cell_contents
    if _is_from_a_library(function):
        return
    for name in sorted(_names_in(code) & function.__globals__.keys()):
        value = function.__globals__[name]
        is_imported = isinstance(value, type | FunctionType) and value.__name__ == name and _is_from_a_library(value)
        if not (is_imported or inspect.ismodule(value) or name.startswith("__")):
            yield name, value


def _names_in(code: CodeType) -> set[str]:
    nested = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _of_class(kind: type) -> Variables:
    """Its attributes, and the variables of its methods. Methods share most of theirs."""
    found = {}
    for base in (base for base in kind.__mro__ if not _is_from_a_library(base)):
        for name, member in vars(base).items():
            member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(member, FunctionType):
                found.update({(variable, id(value)): value for variable, value in _of_function(member)})
            elif not name.startswith("__"):
                found[name, id(member)] = member
    for (name, _), value in found.items():
        if name != "__class__":
            yield name, value


def _of_object(value: Any) -> Variables:
    kind = type(value)
    attributes = dict(getattr(value, "__dict__", {}))
    for slot in _slots(kind):
        attributes[slot] = getattr(value, slot, None)
    if kind.__module__.startswith("trl_agents."):
        # Ours have a `repr` with their options, and hold caches beside those.
        return
    if not _is_from_a_library(kind):
        yield "__class__", kind
    is_model = hasattr(kind, "forward")
    is_open = not is_model and (callable(value) or not _is_from_a_library(kind))
    for name, inner in attributes.items():
        # `_fingerprint` is the checksum that a `datasets.Dataset` keeps of itself.
        is_public = not name.startswith("_") or name == "_fingerprint"
        if is_open or (is_public and isinstance(inner, _SCALARS)):
            yield name, inner


def _slots(kind: type) -> Sequence[str]:
    if _is_from_a_library(kind):
        return ()
    return [name for name, _ in inspect.getmembers_static(kind, inspect.ismemberdescriptor) if "__" not in name]


def _is_from_a_library(definition: type | FunctionType) -> bool:
    module = definition.__module__ or ""
    package = module.partition(".")[0]
    folders = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return is_installed or package == "trl_agents" or package in sys.stdlib_module_names

"""Checksums of the values that a user's function, class or object holds. The values may be secret."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from trl_agents._utils.hashing import checksum
from trl_agents._utils.options import NAMESPACES, Options, is_from_a_library, methods_of

_SCALARS = (str, bytes, int, float, type(None))
# These limit the work, since a global variable may hold a whole dataset. Larger containers are sampled.
_MAX_DEPTH = 16
_MAX_ITEMS = 10_000
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 100_000
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def held_values(name: str, part: object) -> dict[str, str]:
    """Return a checksum for `part` and for each of the `Options` that it reaches, under names such as "NAME.level"."""
    options = Options()
    # The first walk lets `options` see all the code, so that the second knows which variables are state.
    _Walk(options).note(name, part, depth=0)
    walk = _Walk(options)
    walk.note(name, part, depth=0)
    return {variable: checksum(texts) for variable, texts in walk.texts.items()}


class _Walk:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.texts: dict[str, list[str]] = defaultdict(list)
        self._count = 0
        # Keyed by id. Holding the value itself keeps Python from reusing that id.
        self._seen: dict[int, tuple[object, str]] = {}

    def note(self, name: str, value: Any, depth: int) -> None:
        text = self._text(name, value, depth + 1)
        self.texts[name].append(text)

    def _text(self, name: str, value: Any, depth: int) -> str:
        """Return the text to hash for the value itself. Its variables are recorded under their own names."""
        self._count += 1
        if isinstance(value, str | bytes):
            return f"{len(value)} {value[:: len(value) // _MAX_CHARACTERS + 1]!r}"
        if isinstance(value, _SCALARS):
            return repr(value)
        if depth > _MAX_DEPTH or self._count > _MAX_VALUES:
            return type(value).__name__
        if id(value) not in self._seen:
            # The type's name is the fallback for a cyclic reference and for a value that cannot be read.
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
            items = (json.dumps([text_of(key), text_of(inner)]) for key, inner in islice(value.items(), _MAX_ITEMS))
            return checksum([str(len(value)), *sorted(items)])
        if isinstance(value, Set):
            # A set's order differs between processes, so it cannot be sampled.
            return checksum(sorted(map(text_of, value))) if len(value) <= _MAX_ITEMS else f"{len(value)} items"
        if isinstance(value, list | tuple | deque):
            return checksum([str(len(value)), *map(text_of, islice(value, 0, None, _stride(len(value))))])
        if isinstance(value, partial):
            for keyword, argument in value.keywords.items():
                self.note(f"{name}.{keyword}", argument, depth)
            return text_of([value.func, value.args])
        if isinstance(value, MethodType):
            return text_of([value.__func__, value.__self__])
        for variable, inner in self._options.of(value):
            self.note(f"{name}.{variable}", inner, depth)
        return _identity(value)


def _stride(length: int) -> int:
    return length // _MAX_ITEMS + 1


def _identity(value: Any) -> str:
    if isinstance(value, FunctionType):
        # Lambdas share a name, and may share a line.
        code = "" if is_from_a_library(value) else _code_text(value.__code__)
        return value.__qualname__ + code
    if isinstance(value, type):
        return checksum([value.__qualname__, *map(_identity, methods_of(value))])
    if isinstance(value, NAMESPACES):
        return "namespace"
    if is_from_a_library(type(value)):
        return _ADDRESS.sub("", repr(value))
    return type(value).__qualname__


def _code_text(code: CodeType) -> str:
    constants = [_code_text(one) if isinstance(one, CodeType) else _constant_text(one) for one in code.co_consts]
    return checksum([code.co_code, *code.co_names, *constants])


def _constant_text(constant: object) -> str:
    """Return the constant's `repr`. A set is sorted, since its order differs between processes."""
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

"""Classifies the values that a user's code can reach as options, as state, or as irrelevant."""

import argparse
import inspect
import sys
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from trl_agents._utils.variable_uses import Use, attributes_assigned, attributes_read, literals_assigned, uses_in

NAMESPACES = (argparse.Namespace, SimpleNamespace)
_ABSENT = object()

Variables = Iterator[tuple[str, Any]]


class Options:
    """Finds the options of functions, classes and objects, and remembers what their code reads and assigns.

    Options are defaults, constructor arguments, and what code reads from its global, closure and class variables.
    State is anything that the code assigns, a container that it mutates or that a class holds, and a library's object.
    For such a container, only the items that are read by name and its literal in the source count as options.
    """

    def __init__(self) -> None:
        self._attributes_read: set[str] = set()
        # Each entry is the id of a globals dict, a closure cell or an object, and the name that is assigned in it.
        self._assigned: set[tuple[int, str]] = set()
        self._changed_containers: set[int] = set()

    def of(self, value: Any) -> Variables:
        if isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, type):
            yield from self._of_class(value)
        elif isinstance(value, NAMESPACES):
            # A script's arguments include its seed and its output folder.
            names = sorted(vars(value).keys() & self._attributes_read)
            yield from ((name, getattr(value, name)) for name in names if not self._is_assigned(value, name))
        elif not inspect.ismodule(value):
            yield from self._of_object(value)

    def _of_function(self, function: FunctionType) -> Variables:
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        yield from ((name, value) for name, value in defaults.items() if value is not None)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        is_users = not is_from_a_library(function)
        if is_users:
            self._attributes_read |= attributes_read(code)
        for use in dict.fromkeys(uses_in(code)):
            name = use.path[0]
            # A library's containers are its caches and registries.
            use = replace(use, changes_items=use.changes_items or not is_users)
            if name in cells and name != "__class__":
                # A variable that has not been assigned yet has an empty cell.
                with suppress(ValueError):
                    yield from self._of_use(use, cells[name], cells[name].cell_contents, function.__module__)
            elif is_users and not name.startswith("__"):
                value = function.__globals__.get(name, _ABSENT)
                yield from self._of_use(use, function.__globals__, value, function.__module__)

    def _of_use(self, use: Use, owner: Any, value: Any, module: str) -> Variables:
        """Yield the options that one use of a variable reads, following its path from `value` through plain data."""
        path = list(use.path[:1])
        if use.changes_items:
            self._changed_containers.add(id(value))
        for key in use.path[1:]:
            if self._is_assigned(owner, path[-1]):
                return
            inner = _member(value, key)
            if inner is _ABSENT and not (use.is_assigned or self._is_assigned(value, key)):
                break
            module = value.__name__ if inspect.ismodule(value) else module
            owner = vars(value) if inspect.ismodule(value) else value
            value = inner
            path.append(key)
            if use.changes_items:
                self._changed_containers.add(id(value))
        if use.is_assigned:
            self._assigned.add((id(owner), path[-1]))
        if self._is_assigned(owner, path[-1]):
            return
        # Reading a missing item by name does not count as using the whole container.
        is_whole = all(hasattr(value, key) for key in use.path[len(path) :][:1])
        is_data = is_whole and isinstance(value, list | dict | set) and id(value) not in self._changed_containers
        if isinstance(value, Mapping) and (use.is_unpacked or (is_data and "seed" in value)):
            yield from ((".".join([*path, str(key)]), inner) for key, inner in value.items())
        elif is_data:
            yield ".".join(path), value
        else:
            yield from _unless_state(".".join(path), value, module)

    def _of_class(self, kind: type) -> Variables:
        methods = methods_of(kind)
        # Methods share most of their variables.
        found = {(name, id(value)): value for method in methods for name, value in self._of_function(method)}
        yield from ((name, value) for (name, _), value in found.items())
        assigned = {name for method in methods for name in attributes_assigned(method.__code__)}
        for base in _own_bases(kind):
            for name, member in vars(base).items():
                is_method = isinstance(_function_in(member), FunctionType)
                if not (is_method or name.startswith("__") or name in assigned or self._is_assigned(base, name)):
                    yield from _unless_state(name, member, base.__module__)

    def _of_object(self, value: Any) -> Variables:
        kind = type(value)
        if kind.__module__.startswith("trl_agents."):
            # This package's objects show their options in `repr`, and their attributes include caches.
            return
        attributes = dict(getattr(value, "__dict__", {}))
        is_users = not is_from_a_library(kind)
        if is_users:
            yield "__class__", kind
            slots = inspect.getmembers_static(kind, inspect.ismemberdescriptor)
            attributes |= {name: getattr(value, name, None) for name, _ in slots if "__" not in name}
        if hasattr(kind, "forward"):
            yield "name_or_path", attributes.get("name_or_path")
            return
        arguments = inspect.signature(kind.__init__).parameters
        for name, inner in attributes.items():
            if is_users or callable(value):
                is_option = name.lstrip("_") in arguments or not (_is_state(inner) or self._is_assigned(value, name))
            else:
                # `_fingerprint` is the checksum that a `datasets.Dataset` keeps of itself.
                is_public = not name.startswith("_") or name == "_fingerprint"
                is_option = is_public and isinstance(inner, str | int | float)
            if is_option and inner is not None:
                yield name, inner

    def _is_assigned(self, owner: Any, name: str) -> bool:
        kind: type = type(owner)
        return (id(owner), name) in self._assigned or name in _assigned_after_init(kind)


def methods_of(kind: type) -> list[FunctionType]:
    """Return the methods that the user wrote, including property getters."""
    members = (_function_in(member) for base in _own_bases(kind) for member in vars(base).values())
    return [member for member in members if isinstance(member, FunctionType)]


def is_from_a_library(definition: type | FunctionType | ModuleType) -> bool:
    module = definition.__name__ if inspect.ismodule(definition) else definition.__module__ or ""
    package = module.partition(".")[0]
    folders = Path(_file_of(module)).parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return is_installed or package == "trl_agents" or package in sys.stdlib_module_names


@lru_cache(maxsize=256)
def _assigned_after_init(kind: type) -> set[str]:
    later = (method for method in methods_of(kind) if method.__name__ not in ("__init__", "__post_init__"))
    return {name for method in later for name in attributes_assigned(method.__code__)}


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_from_a_library(base)]


def _function_in(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, cached_property):
        return member.func
    return member.fget if isinstance(member, property) else member


def _member(owner: Any, key: str) -> Any:
    """Return an item or a plain attribute, or `_ABSENT` for methods and for members of library modules and objects."""
    if isinstance(owner, Mapping):
        return owner.get(key, _ABSENT)
    if inspect.ismodule(owner):
        return _ABSENT if is_from_a_library(owner) else vars(owner).get(key, _ABSENT)
    kind = owner if isinstance(owner, type) else type(owner)
    if is_from_a_library(kind) and not (isinstance(owner, NAMESPACES) or is_dataclass(owner)):
        return _ABSENT
    member = inspect.getattr_static(owner, key, _ABSENT)
    if isinstance(_function_in(member), FunctionType) or isinstance(owner, type):
        return _ABSENT
    # A slot, or a field of a named tuple.
    return getattr(owner, key, _ABSENT) if inspect.isdatadescriptor(member) else member


def _unless_state(name: str, value: Any, module: str) -> Variables:
    if isinstance(value, list | dict | set):
        # A notebook has no file.
        with suppress(OSError, SyntaxError):
            yield name, literals_assigned(_file_of(module), name.rpartition(".")[2])
    is_imported = isinstance(value, type | FunctionType) and value.__name__ == name and is_from_a_library(value)
    if not (value is None or is_imported or _is_state(value)):
        yield name, value


def _is_state(value: Any) -> bool:
    """Return whether a value is state: a mutable container, or a library's object such as a trainer or connection.

    A library's object is not state if it is callable or hashes by value.
    """
    if isinstance(value, MutableMapping | MutableSequence | MutableSet):
        return True
    if value is None or callable(value) or isinstance(value, NAMESPACES):
        return False
    return is_from_a_library(type(value)) and type(value).__hash__ in (None, object.__hash__)

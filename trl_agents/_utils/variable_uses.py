"""Bytecode analysis of which global and closure variables a function uses, and which parts of them."""

import ast
import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType

_GLOBAL_OPS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
_CLOSURE_OPS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATING_METHODS = {
    *("append", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popitem", "remove", "discard", "clear", "sort", "reverse"),
}


@dataclass(frozen=True)
class Use:
    """One use of a variable.

    `args.limits["steps"]` has the `path` ("args", "limits", "steps"), and `**options` has `is_unpacked`.
    """

    path: tuple[str, ...]
    is_assigned: bool = False
    is_unpacked: bool = False
    changes_items: bool = False


def uses_in(code: CodeType) -> Iterator[Use]:
    instructions = _instructions(code)
    for place, one in enumerate(instructions):
        if one.opname in _GLOBAL_OPS or (one.opname in _CLOSURE_OPS and one.argval in code.co_freevars):
            if one.opname.startswith("STORE"):
                yield Use((one.argval,), is_assigned=True)
            else:
                use = _followed((one.argval,), instructions, place + 1)
                yield replace(use, changes_items=_changes_items(instructions, place + 1))


def attributes_read(code: CodeType) -> set[str]:
    """Return the attribute names that the code reads. String constants count, as in `getattr(args, "level")`."""
    reads = (one for one in _instructions(code) if one.opname in (*_ATTRIBUTE_LOADS, "LOAD_CONST"))
    return {one.argval for one in reads if isinstance(one.argval, str)}


def attributes_assigned(code: CodeType) -> set[str]:
    return {one.argval for one in _instructions(code) if one.opname == "STORE_ATTR"}


def literals_assigned(file: str, name: str) -> list[str]:
    """Return the list, dict and set literals that the file's source assigns to `name`."""
    found = []
    for node in _literal_assignments(Path(file).read_bytes()):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value and any(isinstance(target, ast.Name) and target.id == name for target in targets):
            found.append(ast.unparse(node.value))
    return found


@lru_cache(maxsize=16)
def _literal_assignments(source: bytes) -> list[ast.Assign | ast.AnnAssign]:
    assignments = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign | ast.AnnAssign))
    return [node for node in assignments if isinstance(node.value, ast.List | ast.Dict | ast.Set)]


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, including those of nested functions and comprehensions."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            instructions += _instructions(constant)
    return instructions


def _followed(path: tuple[str, ...], instructions: Sequence[dis.Instruction], place: int) -> Use:
    """Extend `path` by the attribute and item accesses that start at instruction `place`.

    An augmented assignment, such as `stats.calls += 1`, begins with a COPY of its target.
    """
    first = instructions[place]
    second = instructions[min(place + 1, len(instructions) - 1)]
    if first.opname in _ATTRIBUTE_LOADS and first.argval == "get" and _is_text(second):
        return Use((*path, second.argval))
    if first.opname in _ATTRIBUTE_LOADS:
        return _followed((*path, first.argval), instructions, place + 1)
    if _is_text(first) and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
        return _followed((*path, first.argval), instructions, place + 2)
    if first.opname == "STORE_ATTR" or (_is_text(first) and second.opname in ("STORE_SUBSCR", "COPY")):
        return Use((*path, first.argval), is_assigned=True)
    if first.opname == "COPY" and second.opname == "LOAD_ATTR":
        return Use((*path, second.argval), is_assigned=True)
    return Use(path, is_unpacked=first.opname == "DICT_MERGE")


def _changes_items(instructions: Sequence[dis.Instruction], place: int) -> bool:
    """Return whether the value just loaded, or a part of it, is mutated as in `cache[key] = 1` or `log.append(1)`."""
    above = 0
    for one in islice(instructions, place, None):
        if above == 1 and one.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY"):
            return True
        if above == 0 and one.opname in _ATTRIBUTE_LOADS and one.argval in _MUTATING_METHODS:
            return True
        above += dis.stack_effect(one.opcode, one.arg, jump=False)
        if above < 0:
            break
    return False


def _is_text(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)

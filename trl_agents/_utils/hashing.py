"""Content hashes: checksums, and derived seeds that do not depend on the order of random draws."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from trl_agents._utils.images import as_text


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that is the same for the same parts in every process and on every platform."""
    digest = hashlib.blake2b("\x1f".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def checksum(parts: Iterable[str | bytes | memoryview]) -> str:
    """Return the first 16 hexadecimal digits of the parts' SHA-256."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
        digest.update(b"\x1f")
    return digest.hexdigest()[:16]


def row_checksum(row: Mapping[str, Any]) -> str:
    return checksum([json.dumps(dict(row), sort_keys=True, default=as_text)])


def concealed(value: object) -> str | None:
    """Return a checksum to store in place of a value that may be secret. None stays None."""
    return None if value is None else checksum([json.dumps(value, sort_keys=True, default=str)])


def task_key(row: Mapping[str, Any]) -> str:
    """Identify a task by its content, whichever `split` and `task_type` it is listed under.

    None values are left out, since a `Dataset` fills in None for the columns that only other rows have.
    """
    content = _without_none(row)
    if content.keys() - {"task_type", "split"}:
        content.pop("task_type", None)
    # Where a row is only a number in its split, the split is part of what the task is.
    if content.keys() - {"task_id", "split"}:
        content.pop("split", None)
    return row_checksum(content)


def _without_none(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _without_none(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_without_none(inner) for inner in value]
    return value

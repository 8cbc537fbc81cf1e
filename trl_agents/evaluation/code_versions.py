"""Telling that a user's environment, prompt builder or parser has been edited since an evaluation began."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trl_agents._utils.fingerprints import functions_of
from trl_agents._utils.hashing import checksum


def code_version(parts: Iterable[object]) -> str | None:
    """A checksum of the files that define them, or None if they are all ours. What those files import is not seen."""
    sources = set()
    for function in (function for part in parts for function in functions_of(part)):
        module, path = function.__module__ or "", Path(function.__code__.co_filename)
        if not module.startswith("trl_agents."):
            with suppress(OSError):
                # The rest of a script or a notebook changes for other reasons.
                sources.add(inspect.getsource(function).encode() if module == "__main__" else path.read_bytes())
    return checksum(sorted(sources)) if sources else None

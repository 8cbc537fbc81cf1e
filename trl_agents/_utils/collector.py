"""Keeping Python's garbage collector out of the way of work that makes small objects by the million."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 50_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """At Python's own threshold, a rollout sets off many walks through all the objects of torch and transformers."""
    before = gc.get_threshold()
    # A threshold of 0 means that collection is off.
    gc.set_threshold(before[0] and max(before[0], _NEW_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*before)

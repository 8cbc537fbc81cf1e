"""Garbage collector tuning for work that creates millions of small objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_GC_THRESHOLD = 50_000


@contextmanager
def reduced_gc() -> Iterator[None]:
    """Raise the garbage collection threshold within the block.

    At Python's default threshold, a rollout triggers many scans of all the objects of torch and transformers.
    """
    before = gc.get_threshold()
    # A threshold of 0 means that collection is off.
    gc.set_threshold(max(before[0], _GC_THRESHOLD) if before[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*before)

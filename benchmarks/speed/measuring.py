"""Time, tokens and peak memory of a stretch of work."""

import contextlib
import ctypes
import gc
import threading
import time
from dataclasses import dataclass

import psutil


@dataclass
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    tokens: int = 0
    # Above what the process held when the work began.
    peak_mb: float = 0.0

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.tokens:,} tokens, peak +{self.peak_mb:,.0f} MB"


@contextlib.contextmanager
def measured(*models):
    """Tokens are counted as the models' embeddings see them, padding included."""
    cost, process, done = Cost(), psutil.Process(), threading.Event()
    gc.collect()
    # Or memory that earlier work has freed would be counted as held.
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    floor = process.memory_info().rss

    def count(_, inputs):
        cost.tokens += inputs[0].numel()

    def watch():
        while not done.wait(0.02):
            cost.peak_mb = max(cost.peak_mb, (process.memory_info().rss - floor) / 1e6)

    with contextlib.ExitStack() as stack:
        for model in filter(None, models):
            stack.enter_context(model.get_input_embeddings().register_forward_pre_hook(count))
        threading.Thread(target=watch, daemon=True).start()
        stack.callback(done.set)
        start = time.perf_counter()
        cpu_start = time.process_time()
        yield cost
        cost.cpu_seconds = time.process_time() - cpu_start
        cost.seconds = time.perf_counter() - start

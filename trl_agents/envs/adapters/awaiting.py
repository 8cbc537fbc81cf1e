"""Calling environments whose methods may be asynchronous."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Awaiter:
    """Call it with a method's result. A coroutine is run on a thread of its own, since a notebook's has a loop."""

    def __init__(self) -> None:
        self._thread, self._loop = ThreadPoolExecutor(1), asyncio.Runner()

    def __call__(self, result: Any) -> Any:
        return self._thread.submit(self._loop.run, result).result() if inspect.iscoroutine(result) else result

    def close(self) -> None:
        self._thread.submit(self._loop.close).result()
        self._thread.shutdown()

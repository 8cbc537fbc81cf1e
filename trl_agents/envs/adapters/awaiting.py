"""The one event loop of a process, on which all asynchronous tools, environments and reward functions run.

An asynchronous client is bound to the first loop that uses it, so the loop lasts as long as the process. It has a
thread of its own, since a notebook's main thread already runs one.
"""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any

# Python handles a signal that reached another thread only once the main thread wakes up.
WAKE_SECONDS = 0.1
_THREAD_NAME = "trl_agents event loop"
_STARTING = threading.Lock()


class Awaiter:
    """Resolves a function's result. An awaitable is run on the shared loop, and cancelled on Ctrl-C."""

    def __call__(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        future = schedule(result)
        try:
            while not future.done():
                wait_for_any([future], WAKE_SECONDS)
        finally:
            future.cancel()
        return future.result()


def schedule(awaitable: Awaitable[Any]) -> Future:
    """Start the awaitable on the shared loop, without waiting for it."""
    if threading.current_thread().name == _THREAD_NAME:
        raise RuntimeError(
            "An async tool or reward function called synchronous code of trl_agents that waits for another async "
            "function. Make that call with `await asyncio.to_thread(...)`."
        )

    async def awaited() -> Any:
        return await awaitable

    with _STARTING:
        loop = _loop_of(os.getpid())
    return asyncio.run_coroutine_threadsafe(awaited(), loop)


def wait_for_any(futures: Collection[Future], seconds: float) -> None:
    wait(futures, seconds, FIRST_COMPLETED)


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """Start the shared loop. It is cached by process id, because a fork does not inherit the thread."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    threading.Thread(target=_run_forever, args=(loop,), name=_THREAD_NAME, daemon=True).start()
    return loop


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task that raises one of these stops the loop. Whoever awaits the task still gets the exception.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


class _DaemonThreads(ThreadPoolExecutor):
    """Runs `asyncio.to_thread`. Python joins a stock executor's threads at exit, so a hung one outlasts SIGTERM."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

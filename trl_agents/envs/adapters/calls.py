"""Calls users' sync and async functions, so that the async calls of different episodes overlap.

Code that makes such calls is a generator, typed `Work`. It runs on the calling thread, since a sync function's
connections may be bound to that thread, and yields whenever it has started an async call on the shared event loop.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from trl_agents.envs.adapters.awaiting import WAKE_SECONDS, schedule, wait_for_any
from trl_agents.envs.slow_calls import WatchedCall
from trl_agents.episodes import TimeStep

T = TypeVar("T")


@dataclass(frozen=True)
class Waiting:
    """Signals that a `Work` generator is waiting for the async function with this name."""

    name: str


Work = Generator[tuple[Waiting, Future], None, T]


@dataclass(frozen=True)
class Caller:
    """Makes the calls of one episode: `result = yield from call(name, function, ...)`. See `WatchedCall`."""

    task_id: str | None = None
    patience: dict[str, float] = field(default_factory=dict)

    def __call__(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Work[Any]:
        watched = WatchedCall(name, self.task_id, self.patience)
        try:
            watched.begin()
            result = function(*args, **kwargs)
            if not inspect.isawaitable(result):
                return result
            future = schedule(result)
            # This generator may be resumed much later, as after the model's turn.
            future.add_done_callback(lambda _: watched.end())
            try:
                yield Waiting(name), future
            finally:
                future.cancel()
            return future.result()
        finally:
            watched.end()


class Scheduler(Generic[T]):
    """Runs numbered `Work` generators concurrently. It is truthy while any of them is waiting."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Work[T], Future]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def advance(self, number: int, work: Work[T]) -> T | Waiting:
        """Run the work until it has a result, or has to wait."""
        try:
            waiting, future = next(work)
        except StopIteration as end:
            return end.value
        self._waiting[number] = (work, future)
        return waiting

    def resume(self, seconds: float = WAKE_SECONDS) -> Iterator[tuple[int, T | Waiting]]:
        """Wait up to `seconds` for any async call to return, and advance each generator whose call has returned."""
        wait_for_any([future for _, future in self._waiting.values()], seconds)
        for number, (work, future) in list(self._waiting.items()):
            if future.done():
                del self._waiting[number]
                yield number, self.advance(number, work)

    def cancel(self) -> None:
        while self._waiting:
            _, (work, _) = self._waiting.popitem()
            work.close()


def finish(work: Work[T]) -> T:
    """Run one `Work` generator to completion, and return its result."""
    scheduler = Scheduler[T]()
    try:
        result = scheduler.advance(0, work)
        while isinstance(result, Waiting):
            result = dict(scheduler.resume()).get(0, result)
        return result
    finally:
        scheduler.cancel()


class AsyncAdapter(ABC):
    """Base of adapters whose functions may be async. Pools use the `*_work` generators; `reset` and `step` block."""

    def reset(self, /, **task: Any) -> TimeStep:
        return finish(self.reset_work(Caller(), **task))

    def step(self, action: str) -> TimeStep:
        return finish(self.step_work(Caller(), action))

    def close(self) -> None:
        finish(self.close_work(Caller()))

    @abstractmethod
    def reset_work(self, call: Caller, /, **task: Any) -> Work[TimeStep]: ...

    @abstractmethod
    def step_work(self, call: Caller, action: str) -> Work[TimeStep]: ...

    @abstractmethod
    def close_work(self, call: Caller) -> Work[None]: ...


def call_method(call: Caller, environment: Any, name: str, /, *args: Any, **kwargs: Any) -> Work[Any]:
    """Call `reset`, `step` or `close` of any environment, such as an adapter whose subclass overrides it."""
    method = getattr(environment, name)
    if getattr(method, "__func__", None) is getattr(AsyncAdapter, name):
        return getattr(environment, f"{name}_work")(call, *args, **kwargs)
    return call(method_name(environment, name), method, *args, **kwargs)


def method_name(owner: object, name: str) -> str:
    return f"`{type(owner).__name__}.{name}`"

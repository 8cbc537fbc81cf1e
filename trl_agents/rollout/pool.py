"""The `Pool` protocol, and a pool that runs its environments in this process."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from trl_agents.envs.adapters.awaiting import WAKE_SECONDS
from trl_agents.envs.adapters.calls import Scheduler, Waiting
from trl_agents.envs.mix import Source
from trl_agents.envs.runner import EnvironmentRunner, Outcome, Request, Reset

# A cancelled call may still block the event loop or hold a lock, so an async `close` gets only this long after one.
_CLOSING_SECONDS = 3.0


class Pool(Protocol):
    """A set of numbered environment slots, called slots. Each plays one episode at a time."""

    def send(self, requests: Mapping[int, Request]) -> None:
        """Submit a request for each given slot. A `Reset` at one slot ends the episodes at all the others."""

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        """Yield the answers that are ready, waiting up to `seconds` for the first.

        The caller must consume them all.
        """

    def instances(self, slots: Sequence[int]) -> list[Any] | None:
        """Return the user's environment objects at these slots, or None if they are in other processes."""

    def close(self) -> None:
        """Close the environments. A later `Reset` makes new ones."""


class LocalPool:
    """Makes sync calls one after another on the calling thread, and lets async calls overlap.

    It cannot recover from an environment that hangs or exits the process.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._runners: dict[int, EnvironmentRunner] = {}
        self._in_use: dict[int, object] = {}
        self._patience: dict[str, float] = {}
        self._requests: dict[int, Request] = {}
        self._scheduler = Scheduler[Outcome]()
        self._has_cancelled = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._scheduler)

    def send(self, requests: Mapping[int, Request]) -> None:
        if any(isinstance(request, Reset) for request in requests.values()):
            self._cancel()
        self._requests |= requests

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        """Start the pending requests and return their answers.

        Async calls are awaited all together, and only if `seconds` is positive. They therefore run while the model
        generates for other slots, and their speed never changes the batches.
        """
        requests = self._requests
        self._requests = {}
        try:
            events = dict(self.start(requests))
            while seconds > 0 and self.is_waiting:
                events.update(self.resume(WAKE_SECONDS))
        except BaseException as error:
            # A signal can arrive after an async call has started and before the scheduler has recorded it.
            self._has_cancelled |= not isinstance(error, Exception)
            self._cancel()
            raise
        return ((slot, event) for slot, event in events.items() if not isinstance(event, Waiting))

    def start(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Outcome | Waiting]]:
        """Run each request until it finishes or has to wait for an async call."""
        for slot, request in requests.items():
            if slot not in self._runners:
                self._runners[slot] = EnvironmentRunner(self._source, self._in_use, self._patience)
            yield slot, self._scheduler.advance(slot, self._runners[slot].answer(request))

    def resume(self, seconds: float) -> Iterator[tuple[int, Outcome | Waiting]]:
        """Resume the requests whose async call returns within `seconds`."""
        return self._scheduler.resume(seconds)

    def instances(self, slots: Sequence[int]) -> list[Any]:
        return [self._runners[slot].instance for slot in slots]

    def close(self) -> None:
        self._cancel()
        closing = Scheduler[None]()
        while self._runners:
            slot, runner = self._runners.popitem()
            closing.advance(slot, runner.close_work())
        deadline = time.monotonic() + (_CLOSING_SECONDS if self._has_cancelled else math.inf)
        self._has_cancelled = False
        try:
            while closing and time.monotonic() < deadline:
                list(closing.resume())
        finally:
            closing.cancel()

    def _cancel(self) -> None:
        self._has_cancelled |= self.is_waiting
        self._scheduler.cancel()
        self._requests = {}

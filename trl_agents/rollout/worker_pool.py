"""Environments in worker processes, which step in parallel and can be replaced."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from trl_agents._utils.ranks import usable_cores
from trl_agents.envs import slow_calls
from trl_agents.envs.adapters.calls import Waiting
from trl_agents.envs.mix import Source, factories_of, harness_of, has_harness
from trl_agents.envs.protocol import ContractError, same_state
from trl_agents.envs.runner import Fault, Outcome, Request, Reset
from trl_agents.envs.suite import suite_attribute
from trl_agents.episodes import TimeStep
from trl_agents.rollout.harness.pool import HarnessPool
from trl_agents.rollout.pool import LocalPool, Pool
from trl_agents.rollout.worker import Worker
from trl_agents.rollout.worker_main import ImportBegan, ImportEnded, SlowCall

DEFAULT_TIMEOUT = 300.0
_MAX_WORKERS = 8
# The timeout for a worker's start-up and for each import, which a tight timeout on calls should not cover.
_STARTING_SECONDS = 300.0
# How often a silent worker is checked for having died or timed out.
_HEALTH_CHECK_SECONDS = 0.1


def make_pool(
    source: Source, workers: int | None = None, timeout: float | None = None, overlap: bool | None = None
) -> Pool:
    """Create a pool.

    If `workers` is unset, workers are used for a `timeout`, for `overlap` or for a `slow` factory.
    """
    seconds = timeout or DEFAULT_TIMEOUT
    count = workers
    if workers is None and (
        timeout is not None or overlap or (suite_attribute(source, "slow") and os.name == "posix")
    ):
        count = max(1, min(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MAX_WORKERS))
    has_environments = not all(map(harness_of, factories_of(source)))
    pool = WorkerPool(source, count, seconds) if count and has_environments else LocalPool(source)
    if has_harness(source):
        return HarnessPool(source, pool, workers, wants_processes=timeout is not None, timeout=seconds)
    return pool


@dataclass
class _Slot:
    """An episode's slot in a worker, with the history needed to replay it on a new worker."""

    lane: "_Lane"
    place: int
    history: list[tuple[Request, TimeStep]] = field(default_factory=list)
    # How much of the history the lane's current worker has played.
    played: int = 0
    # Its call was one of several in progress when the worker failed, and is repeated alone to find the culprit.
    is_suspect: bool = False


@dataclass
class _Lane:
    """A slot for one worker, which is replaced if it fails.

    Attributes:
        awaited: The slots that await the worker's answer, in order. None stands for its start-up.
        waiting: The name of the async call that each slot is waiting for, if any.
        imports: How many imports the worker has in progress.
    """

    worker: Worker | None = None
    awaited: list[int | None] = field(default_factory=list)
    waiting: dict[int, str] = field(default_factory=dict)
    imports: int = 0
    deadline: float = math.inf

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self.deadline + (_STARTING_SECONDS if self.imports else 0)

    @property
    def in_progress(self) -> list[int | None]:
        """The requests being processed. A worker starts them in order, moving on when one finishes or has to wait."""
        others = [number for number in self.awaited if number not in self.waiting]
        return [*self.waiting, *others[:1]]


class WorkerPool:
    """Runs environments in workers. A call that takes over `timeout` seconds or kills its worker gets a `Fault`.

    The worker's other episodes are replayed on a new worker, and continue if they reach the same state.
    """

    def __init__(self, source: Source, workers: int, timeout: float) -> None:
        if os.name != "posix":
            raise ValueError("Environment workers need Linux or macOS. Set `environment_workers=0`.")
        try:
            # cloudpickle can pickle by value, so classes from a notebook or a script can be sent.
            self._source = cloudpickle.dumps(source)
        except Exception as error:
            raise ValueError(
                f"`environment_factory` cannot be sent to a worker process ({error}). Have it open files and "
                "connections when it is called, or set `environment_workers=0`."
            ) from error
        self._timeout = timeout
        self._lanes = [_Lane() for _ in range(workers)]
        self._slots: dict[int, _Slot] = {}
        self._pending: dict[int, Request] = {}
        self._next_look = 0.0

    def send(self, requests: Mapping[int, Request]) -> None:
        begins = any(isinstance(request, Reset) for request in requests.values())
        for lane in self._lanes:
            # Answers may be left over from interrupted play, and an idle worker may have died on its own.
            has_stale_answers = begins and lane.awaited
            died_while_idle = not lane.awaited and lane.worker and not lane.worker.alive
            if has_stale_answers or died_while_idle:
                self._discard(lane)
        if begins:
            self._assign_slots(list(requests))
            self._pending.clear()
        self._pending |= requests
        self._send(self._pending)

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        deadline = time.monotonic() + seconds
        answers: list[tuple[int, Outcome]] = []
        while self._pending:
            busy = [lane for lane in self._lanes if lane.awaited]
            # A process that the environment forked can keep a dead worker's socket open, so wake up regularly.
            patience = max(min(self._timeout / 4, 0.5, deadline - time.monotonic()), 0)
            ready = wait([lane.worker.connection for lane in busy if lane.worker], timeout=patience)
            # A streaming policy calls this once per token, so silent workers are checked only at intervals.
            if time.monotonic() < self._next_look:
                busy = [lane for lane in busy if lane.worker and lane.worker.connection in ready]
            else:
                self._next_look = time.monotonic() + _HEALTH_CHECK_SECONDS
            answers += [answer for lane in busy for answer in self._receive(lane, self._pending)]
            if busy:
                self.send({})
            if answers or time.monotonic() >= deadline:
                break
        return iter(answers)

    def instances(self, slots: Sequence[int]) -> None:
        return None

    def close(self) -> None:
        idle = [lane.worker for lane in self._lanes if lane.worker and not lane.awaited]
        try:
            for worker in idle:
                worker.ask_to_close()
            for worker in idle:
                worker.wait_until_closed()
        finally:
            for lane in self._lanes:
                self._discard(lane)

    def _assign_slots(self, numbers: list[int]) -> None:
        """Give each worker a contiguous range of slots, so that a group's episodes share a worker and its caches."""
        self._slots = {}
        count = len(self._lanes)
        for i, lane in enumerate(self._lanes):
            start = math.ceil(len(numbers) * i / count)
            end = math.ceil(len(numbers) * (i + 1) / count)
            share = numbers[start:end]
            self._slots |= {number: _Slot(lane, place) for place, number in enumerate(share)}

    def _send(self, pending: Mapping[int, Request]) -> None:
        """Give each lane the next request of each slot that it can take: one to replay, or else the new one."""
        shares = [(lane, self._share(lane, pending)) for lane in self._lanes]
        starting = [lane for lane, numbers in shares if numbers and lane.worker is None]
        for lane in starting:
            lane.worker = Worker()
        for lane, numbers in shares:
            if not numbers or lane.worker is None:
                continue
            if any(lane is other for other in starting):
                message = self._source
                lane.awaited.append(None)
            else:
                batch = {self._slots[number].place: self._next_request(number, pending) for number in numbers}
                message = cloudpickle.dumps(batch)
                lane.awaited.extend(numbers)
            # If the worker has died, that shows when its answer is awaited.
            with contextlib.suppress(OSError):
                lane.worker.connection.send_bytes(message)
            lane.deadline = time.monotonic() + self._limit(lane)

    def _limit(self, lane: _Lane) -> float:
        return max(self._timeout, _STARTING_SECONDS) if None in lane.awaited else self._timeout

    def _share(self, lane: _Lane, pending: Mapping[int, Request]) -> list[int]:
        """Return the slots to send requests for. A worker accepts them only while idle or waiting for async calls."""
        if len(lane.awaited) > len(lane.waiting):
            return []
        own = [number for number in pending if self._slots[number].lane is lane]
        suspects = [number for number in own if self._slots[number].is_suspect]
        return [number for number in suspects[:1] or own if number not in lane.awaited]

    def _next_request(self, number: int, pending: Mapping[int, Request]) -> Request:
        slot = self._slots[number]
        return slot.history[slot.played][0] if slot.played < len(slot.history) else pending[number]

    def _receive(self, lane: _Lane, pending: dict[int, Request]) -> Iterator[tuple[int, Outcome]]:
        """Yield the lane's ready answers, and handle a worker that has died or timed out."""
        worker = lane.worker
        assert worker is not None
        alive = worker.alive
        while lane.awaited and worker.connection.poll():
            try:
                message = worker.connection.recv()
            except (EOFError, OSError):
                alive = False
                break
            yield from self._take(lane, message, pending)
        if not lane.awaited or (alive and not lane.is_overdue):
            return

        if alive:
            summary = f"did not answer within {self._limit(lane):g} s (`environment_timeout`)"
        else:
            summary = f"ended its worker process ({worker.cause_of_death()})"
        details = worker.stack()
        if None in lane.awaited:
            self._discard(lane)
            raise ContractError(f"While `environment_factory` was being loaded, it {summary}.\n{details}")
        suspects = [number for number in lane.in_progress if number is not None]
        if suspects[0] in lane.waiting:
            details = f"Its last async call was to {lane.waiting[suspects[0]]}.\n{details}"
        self._discard(lane)
        if len(suspects) == 1:
            del pending[suspects[0]]
            yield suspects[0], Fault(summary, details)
        else:
            for number in suspects:
                self._slots[number].is_suspect = True

    def _take(self, lane: _Lane, message: Any, pending: dict[int, Request]) -> Iterator[tuple[int, Outcome]]:
        """Handle one message from a worker, and yield it if it is an answer."""
        match message:
            case ContractError():
                raise message
            case SlowCall(text):
                slow_calls.logger.warning(text)
            case ImportBegan():
                lane.imports += 1
            case ImportEnded(seconds):
                lane.imports -= 1
                lane.deadline += seconds
            case None:
                lane.awaited.remove(None)
            case (place, event):
                lane.deadline = time.monotonic() + self._timeout
                number = next(one for one in lane.awaited if one is not None and self._slots[one].place == place)
                if isinstance(event, Waiting):
                    lane.waiting[number] = event.name
                    return
                lane.awaited.remove(number)
                lane.waiting.pop(number, None)
                outcome = self._record(number, event, pending[number])
                if outcome is not None:
                    self._slots[number].is_suspect = False
                    del pending[number]
                    yield number, outcome

    def _record(self, number: int, outcome: Outcome, request: Request) -> Outcome | None:
        """Record an answer, and return it unless it is only a step of a replay."""
        slot = self._slots[number]
        if isinstance(outcome, Fault):
            return outcome
        slot.played += 1
        if slot.played > len(slot.history):
            slot.history.append((request, outcome))
            return outcome
        if not same_state(outcome, slot.history[slot.played - 1][1]):
            return Fault("was lost with its worker process, and a replay of its actions came out differently")
        return None

    def _discard(self, lane: _Lane) -> None:
        if lane.worker:
            lane.worker.kill()
        lane.worker = None
        lane.awaited.clear()
        lane.waiting.clear()
        lane.imports = 0
        for slot in self._slots.values():
            if slot.lane is lane:
                slot.played = 0

"""Environments in worker processes, which step in parallel and can be replaced."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import cloudpickle

from trl_agents._utils.ranks import usable_cores
from trl_agents.envs.mix import Source
from trl_agents.envs.protocol import ContractError, same_state
from trl_agents.envs.runner import Fault, Outcome, Request, Reset
from trl_agents.envs.suite import suite_attribute
from trl_agents.episodes import TimeStep
from trl_agents.rollout.pool import LocalPool, Pool
from trl_agents.rollout.worker import Worker

DEFAULT_TIMEOUT = 300.0
_MOST_WORKERS = 8
# Starting a worker imports the environment's libraries, which a tight limit on steps should not count against it.
_STARTING_SECONDS = 300.0
# How often a worker that has sent nothing is checked for its death and its time limit.
_LOOK_SECONDS = 0.1


def make_pool(
    source: Source, workers: int | None = None, timeout: float | None = None, overlap: bool | None = None
) -> Pool:
    """With `workers` unset, they are used for a time limit, for `overlap`, and for a `slow` factory."""
    if workers is None and (
        timeout is not None or overlap or (suite_attribute(source, "slow") and os.name == "posix")
    ):
        workers = max(1, min(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MOST_WORKERS))
    return WorkerPool(source, workers, timeout or DEFAULT_TIMEOUT) if workers else LocalPool(source)


@dataclass
class _Seat:
    """An episode's place, and what it takes to bring a new worker to the same state."""

    lane: "_Lane"
    place: int
    history: list[tuple[Request, TimeStep]] = field(default_factory=list)
    # How much of the history the lane's present worker has been through.
    played: int = 0


@dataclass
class _Lane:
    """A worker, or room for one, and the seats that await its answer, in order. None stands for its start-up."""

    worker: Worker | None = None
    awaited: deque[int | None] = field(default_factory=deque)
    deadline: float = math.inf


class WorkerPool:
    """A call that takes over `timeout` seconds, or ends its worker, is answered with a `Fault`.

    The worker's other episodes are replayed on a new one, and go on if they arrive in the same state.
    """

    def __init__(self, source: Source, workers: int, timeout: float) -> None:
        if os.name != "posix":
            raise ValueError("Environment workers need Linux or macOS. Set `environment_workers=0`.")
        try:
            # By value where need be, so that classes from a notebook or a script can be sent.
            self._source = cloudpickle.dumps(source)
        except Exception as error:
            raise ValueError(
                f"`environment_factory` cannot be sent to a worker process ({error}). Have it open files and "
                "connections when it is called, or set `environment_workers=0`."
            ) from error
        self._timeout = timeout
        self._lanes = [_Lane() for _ in range(workers)]
        self._seats: dict[int, _Seat] = {}
        self._pending: dict[int, Request] = {}
        self._next_look = 0.0

    def send(self, requests: Mapping[int, Request]) -> None:
        begins = any(isinstance(request, Reset) for request in requests.values())
        for lane in self._lanes:
            # Answers left over from play that was broken off, or a death that was no episode's doing.
            if begins if lane.awaited else lane.worker and not lane.worker.alive:
                self._discard(lane)
        if begins:
            self._assign_seats(list(requests))
            self._pending.clear()
        self._pending |= requests
        self._send(self._pending)

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        deadline, answers = time.monotonic() + seconds, list[tuple[int, Outcome]]()
        while self._pending:
            busy = [lane for lane in self._lanes if lane.awaited]
            # A process that the environment forked can keep a dead worker's socket open, so look up now and then.
            patience = max(min(self._timeout / 4, 0.5, deadline - time.monotonic()), 0)
            ready = wait([lane.worker.connection for lane in busy if lane.worker], timeout=patience)
            # A sampler asks between any two tokens, which must cost next to nothing.
            if time.monotonic() < self._next_look:
                busy = [lane for lane in busy if lane.worker and lane.worker.connection in ready]
            else:
                self._next_look = time.monotonic() + _LOOK_SECONDS
            answers += [answer for lane in busy for answer in self._receive(lane, self._pending)]
            if busy:
                self.send({})
            if answers or time.monotonic() >= deadline:
                break
        return iter(answers)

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

    def _assign_seats(self, numbers: list[int]) -> None:
        """In runs, so that the episodes of a group share a worker and its caches."""
        self._seats, count = {}, len(self._lanes)
        for i, lane in enumerate(self._lanes):
            share = numbers[-(-len(numbers) * i // count) : -(-len(numbers) * (i + 1) // count)]
            self._seats |= {number: _Seat(lane, place) for place, number in enumerate(share)}

    def _send(self, pending: Mapping[int, Request]) -> None:
        """Give each idle lane the next request of each of its seats: one to replay, or else the new one."""
        idle = [lane for lane in self._lanes if not lane.awaited]
        shares = [(lane, [number for number in pending if self._seats[number].lane is lane]) for lane in idle]
        starting = [lane for lane, numbers in shares if numbers and lane.worker is None]
        for lane in starting:
            lane.worker = Worker()
        for lane, numbers in shares:
            if not numbers or lane.worker is None:
                continue
            if any(lane is other for other in starting):
                message, seconds = self._source, max(self._timeout, _STARTING_SECONDS)
                lane.awaited.append(None)
            else:
                batch = {self._seats[number].place: self._next_request(number, pending) for number in numbers}
                message, seconds = cloudpickle.dumps(batch), self._timeout
                lane.awaited.extend(numbers)
            # If the worker has died, that shows when its answer is awaited.
            with contextlib.suppress(OSError):
                lane.worker.connection.send_bytes(message)
            lane.deadline = time.monotonic() + seconds

    def _next_request(self, number: int, pending: Mapping[int, Request]) -> Request:
        seat = self._seats[number]
        return seat.history[seat.played][0] if seat.played < len(seat.history) else pending[number]

    def _receive(self, lane: _Lane, pending: dict[int, Request]) -> Iterator[tuple[int, Outcome]]:
        """Take in the answers that have come, and deal with a worker that will give no more."""
        worker = lane.worker
        assert worker is not None
        alive = worker.alive
        while lane.awaited and worker.connection.poll():
            try:
                answer = worker.connection.recv()
            except (EOFError, OSError):
                alive = False
                break
            if isinstance(answer, ContractError):
                raise answer
            lane.deadline = time.monotonic() + self._timeout
            number = lane.awaited.popleft()
            if number is not None and (outcome := self._record(number, answer[1], pending[number])):
                del pending[number]
                yield number, outcome
        if not lane.awaited or (alive and time.monotonic() < lane.deadline):
            return

        if alive:
            summary = f"did not answer within {self._timeout:g} s (`environment_timeout`)"
        else:
            summary = f"ended its worker process ({worker.cause_of_death()})"
        fault, culprit = Fault(summary, worker.stack()), lane.awaited[0]
        self._discard(lane)
        if culprit is None:
            raise ContractError(f"While `environment_factory` was being loaded, it {summary}.\n{fault.details}")
        del pending[culprit]
        yield culprit, fault

    def _record(self, number: int, outcome: Outcome, request: Request) -> Outcome | None:
        """Note an answer, and return it unless it is just one more step of a replay."""
        seat = self._seats[number]
        if isinstance(outcome, Fault):
            return outcome
        seat.played += 1
        if seat.played > len(seat.history):
            seat.history.append((request, outcome))
            return outcome
        if not same_state(outcome, seat.history[seat.played - 1][1]):
            return Fault("was lost with its worker process, and a replay of its actions came out differently")
        return None

    def _discard(self, lane: _Lane) -> None:
        if lane.worker:
            lane.worker.kill()
        lane.worker = None
        lane.awaited.clear()
        for seat in self._seats.values():
            if seat.lane is lane:
                seat.played = 0

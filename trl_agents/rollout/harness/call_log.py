"""The log of one episode's API calls, shared by the server's thread and the trainer's."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from trl_agents._utils.errors import RefusedCall
from trl_agents.episodes import Call, Decision, Situation

STEP_LIMIT = "step_limit"
HIDDEN_KEY = "[key]"
# After this many refused or abandoned requests in a row, the agent is assumed to be in an endless loop.
_MAX_WASTED_REQUESTS = 200
_MAX_REQUESTS_PAST_LIMIT = 16


class Attempt(NamedTuple):
    """The parts of an HTTP request that show whether it is a retry of an earlier one."""

    body_checksum: str
    idempotency_key: str | None
    says_it_is_a_retry: bool


@dataclass(eq=False)
class Exchange:
    """A call and its answer. It becomes a step only once the agent has the answer.

    Attributes:
        arrived, delivered: Readings of `time.monotonic`.
        situation: Set once the policy has taken the call.
        listeners: The open requests that wait for the answer.
    """

    call: Call
    attempt: Attempt
    arrived: float = field(default_factory=time.monotonic)
    delivered: float = math.inf
    situation: Situation | None = None
    answer: Future[Decision | RefusedCall] = field(default_factory=Future)
    listeners: int = 0

    @property
    def is_delivered(self) -> bool:
        return self.delivered < math.inf

    @property
    def counts_as_a_step(self) -> bool:
        return self.is_delivered or self.listeners > 0


class CallLog:
    """Accepts an agent's calls up to the step limit, and distinguishes retries from new calls.

    Args:
        submit: A callback for each new call, which runs on the server's thread.

    Attributes:
        key: The API key that identifies this episode.
        idle_since: When the agent last stopped waiting for the model, or None while it waits.
        refusals: The first refusal of each kind, by its code and parameter.
        last_refusal: The latest refusal, if no call has been answered since.
        unanswered: The call that reached the step limit or was too long, if no other has been answered since.
    """

    def __init__(self, max_steps: int, submit: Callable[[Exchange], None]) -> None:
        self.key = f"sk-{secrets.token_urlsafe(32)}"
        self.idle_since: float | None = time.monotonic()
        self.refusals: dict[tuple[str, str | None], RefusedCall] = {}
        self.last_refusal: RefusedCall | None = None
        self.unanswered: Exchange | None = None
        self._max_steps = max_steps
        self._submit = submit
        self._exchanges: list[Exchange] = []
        self._wasted = 0
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def has_passed_the_limit(self) -> bool:
        return (STEP_LIMIT, None) in self.refusals

    @property
    def is_looping(self) -> bool:
        return self._wasted >= (_MAX_REQUESTS_PAST_LIMIT if self.has_passed_the_limit else _MAX_WASTED_REQUESTS)

    def listen(self, call: Call, attempt: Attempt) -> Exchange:
        """Return the exchange that answers a request. Follow it with `leave`."""
        with self._lock:
            if self._is_closed:
                raise episode_is_over()
            earlier = self._repeated_by(attempt)
            exchange = earlier or Exchange(call, attempt)
            steps = sum(one.counts_as_a_step for one in self._exchanges)
            if steps >= self._max_steps and not exchange.counts_as_a_step:
                self.unanswered = self.unanswered or exchange
                problem = f"The episode has reached its limit of {self._max_steps} calls (`max_episode_steps`)."
                raise RefusedCall(problem, code=STEP_LIMIT)
            exchange.listeners += 1
            self.idle_since = None
            if earlier is None:
                self._exchanges.append(exchange)
                self._submit(exchange)
            return exchange

    def deliver(self, exchange: Exchange) -> None:
        """Note that the agent is being sent the answer."""
        answer = exchange.answer.result()
        with self._lock:
            if self._is_closed:
                return
            if isinstance(answer, RefusedCall):
                if answer.code == "context_length_exceeded":
                    self.unanswered = exchange
                self.note_refusal(answer)
                return
            exchange.delivered = min(exchange.delivered, time.monotonic())
            if not self.has_passed_the_limit:
                self._wasted = 0
                self.last_refusal = None
                self.unanswered = None

    def leave(self, exchange: Exchange) -> None:
        with self._lock:
            exchange.listeners -= 1
            if not exchange.answer.done():
                self._wasted += 1
            if not any(one.listeners for one in self._exchanges):
                self.idle_since = time.monotonic()

    def note_refusal(self, refusal: RefusedCall) -> None:
        with self._lock:
            if not self._is_closed:
                self._wasted += 1
                self.last_refusal = refusal
                self.refusals.setdefault((refusal.code, refusal.param), refusal)

    def close(self) -> list[Exchange]:
        """Refuse all pending and later calls, and return the exchanges that were delivered."""
        with self._lock:
            self._is_closed = True
            for exchange in self._exchanges:
                if not exchange.answer.done():
                    exchange.answer.set_result(episode_is_over())
            return [exchange for exchange in self._exchanges if exchange.is_delivered]

    def _repeated_by(self, attempt: Attempt) -> Exchange | None:
        """Return the exchange that this request retries, or None.

        An identical request is a new step, unless the earlier answer never arrived or the client marks it as a retry.
        """
        equal = [one for one in self._exchanges if one.attempt.body_checksum == attempt.body_checksum]
        if attempt.idempotency_key:
            return next((one for one in equal if one.attempt.idempotency_key == attempt.idempotency_key), None)
        given_up = [one for one in equal if not one.counts_as_a_step]
        if given_up:
            return given_up[0]
        return equal[-1] if equal and attempt.says_it_is_a_retry else None


def episode_is_over() -> RefusedCall:
    return RefusedCall("The API key is not that of a running episode.", code="invalid_api_key", status=401)

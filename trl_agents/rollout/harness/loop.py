"""Runs many outside agents side by side, and has the policy answer their calls in batches."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trl_agents._utils.errors import RefusedCall
from trl_agents.episodes import Decision, Episode
from trl_agents.policy.protocol import Policy, StreamingPolicy
from trl_agents.rollout.drops import Dropped, check_drops, log_drop
from trl_agents.rollout.harness.call_log import Exchange
from trl_agents.rollout.harness.hosting import AgentHost
from trl_agents.rollout.harness.running import RunningAgent
from trl_agents.rollout.loop import Assignment, Played
from trl_agents.rollout.stopwatch import Stopwatch

_POLL_SECONDS = 0.01
# To fill a batch, an idle policy waits for busy agents until no call has arrived for this long.
_BATCHING_SECONDS = 0.25
_MAX_BATCHING_SECONDS = 2.0
# It waits this long even if all agents have called, since sub-agents that start together call a moment apart.
_SETTLING_SECONDS = 0.02
_STOPPING_SECONDS = 2.0

# Maps a task to its agent's host and the columns to pass to that agent.
Route = Callable[[Mapping[str, Any]], tuple[AgentHost, Mapping[str, Any]]]


@dataclass(frozen=True)
class HarnessLoop:
    """Plays episodes of outside agents, at most `at_once` at a time.

    Attributes:
        on_progress: A progress callback, called with 1 for each episode that ends or is dropped.
    """

    route: Route
    max_episode_steps: int
    at_once: int
    max_dropped_rate: float
    on_progress: Callable[[int], object]

    def play(
        self, assignments: Sequence[Assignment], policy: Policy, stopwatch: Stopwatch, total_episodes: int
    ) -> Played:
        """Play each assignment to its end. Play stops once too many of `total_episodes` episodes are dropped."""
        played = Played([], [])
        waiting = deque(assignments)
        running: list[RunningAgent] = []
        stopper = _Stopper()
        calls = _Calls(policy)
        unpaid: list[int] = []
        may_overlap = min(len(assignments), self.at_once) > 1
        next_poll = 0.0
        try:
            while waiting or running:
                with stopwatch("environments"):
                    while waiting and len(running) < self.at_once:
                        running.append(self._agent_for(waiting.popleft(), calls))
                        running[-1].start()
                    calls.receive()
                    # With a streaming policy this loop runs once per token, so polling is rate-limited.
                    if time.monotonic() >= next_poll:
                        for agent, outcome in _ended(running, stopper, may_overlap):
                            if agent.is_unpaid:
                                unpaid.append(len(played.episodes))
                            self._note(outcome, played, total_episodes)
                        stopper.insist()
                        next_poll = time.monotonic() + _POLL_SECONDS
                with stopwatch("acting"):
                    calls.answer(all_have_called=all(agent.is_waiting for agent in running))
        finally:
            for agent in running:
                stopper.add(agent)
            stopper.finish()
        return Played(_with_lowest_reward(played.episodes, unpaid), played.dropped)

    def _agent_for(self, assignment: Assignment, calls: "_Calls") -> RunningAgent:
        host, task = self.route(assignment.task)
        # An agent is part of reference cycles. It must not keep the policy and its caches alive through `calls`.
        return RunningAgent(assignment, host, task, max_steps=self.max_episode_steps, submit=calls.inbox.put)

    def _note(self, outcome: Episode | Dropped, played: Played, total_episodes: int) -> None:
        self.on_progress(1)
        if isinstance(outcome, Episode):
            played.episodes.append(outcome)
            return
        log_drop(outcome, played.dropped)
        played.dropped.append(outcome)
        check_drops(played.dropped, total_episodes, self.max_dropped_rate)


def _ended(
    running: list[RunningAgent], stopper: "_Stopper", may_overlap: bool
) -> Iterator[tuple[RunningAgent, Episode | Dropped]]:
    """Move the agents whose episodes are over from `running` to the stopper, and yield them with their outcomes."""
    for agent in list(running):
        outcome = agent.poll()
        if outcome is None:
            continue
        if may_overlap:
            agent.refuse_a_shared_key()
        stopper.add(agent)
        running.remove(agent)
        yield agent, outcome


def _with_lowest_reward(episodes: Sequence[Episode], unpaid: Sequence[int]) -> list[Episode]:
    """Give the `unpaid` episodes the lowest reward. Where rewards are costs, 0 would reward giving up."""
    paid = list(episodes)
    lowest = min([0.0, *(episode.total_reward for episode in episodes)])
    for place in unpaid:
        *earlier, last = paid[place].steps
        paid[place] = replace(paid[place], steps=(*earlier, replace(last, reward=lowest)))
    return paid


class _Calls:
    """Queues the calls of all running agents, and passes them to the policy in batches."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.inbox: queue.SimpleQueue[tuple[RunningAgent, Exchange]] = queue.SimpleQueue()
        self._batch: list[tuple[RunningAgent, Exchange]] = []
        self._deciding: set[Exchange] = set()

    def receive(self) -> None:
        """Collect the calls that have arrived. If the policy is idle, wait briefly for one."""
        with suppress(queue.Empty):
            self._batch.append(self.inbox.get(block=not self._deciding, timeout=_POLL_SECONDS))
            while True:
                self._batch.append(self.inbox.get_nowait())

    def answer(self, all_have_called: bool) -> None:
        """Pass a ready batch to the policy, advance it once, and deliver the decisions that are finished."""
        batch = self._take_batch() if self._deciding or self._is_complete(all_have_called) else []
        asked = {exchange: agent.situation_for(exchange) for agent, exchange in batch}
        if isinstance(self._policy, StreamingPolicy):
            for exchange, (situation, seed) in asked.items():
                try:
                    self._policy.add(exchange, situation, seed)
                except RefusedCall as refusal:
                    # A copy, since the traceback would keep the policy alive.
                    exchange.answer.set_result(RefusedCall(str(refusal), refusal.code, refusal.param))
                else:
                    exchange.situation = situation
                    self._deciding.add(exchange)
            decisions = self._policy.advance()
            self._deciding -= decisions.keys()
        else:
            for exchange, (situation, _) in asked.items():
                exchange.situation = situation
            situations = tuple(situation for situation, _ in asked.values())
            seeds = tuple(seed for _, seed in asked.values())
            answers = self._policy(situations, seeds) if asked else []
            decisions = dict(zip(asked, answers, strict=True))
        for exchange, decision in decisions.items():
            if not exchange.answer.done():
                exchange.answer.set_result(_answer_of(decision))

    def _is_complete(self, all_have_called: bool) -> bool:
        now = time.monotonic()
        ages = [now - exchange.arrived for _, exchange in self._batch]
        patience = _SETTLING_SECONDS if all_have_called else _BATCHING_SECONDS
        return min(ages, default=math.inf) >= patience or max(ages) >= _MAX_BATCHING_SECONDS

    def _take_batch(self) -> list[tuple[RunningAgent, Exchange]]:
        """Return the pending calls sorted, so that their numbers and seeds do not depend on their arrival order."""

        def order(entry: tuple[RunningAgent, Exchange]) -> tuple[int, int, list[str]]:
            agent, exchange = entry
            texts = [message["content"] for message in exchange.call.messages]
            return agent.assignment.group, agent.assignment.index, texts

        batch = sorted((entry for entry in self._batch if not entry[1].answer.done()), key=order)
        self._batch = []
        return batch


def _answer_of(decision: Decision) -> Decision | RefusedCall:
    if not decision.refusal:
        return decision
    is_too_long = "context" in decision.refusal.lower()
    return RefusedCall(decision.refusal, code="context_length_exceeded" if is_too_long else "invalid_value")


class _Stopper:
    """Keeps stopping the agents of finished episodes until their threads and processes have ended."""

    def __init__(self) -> None:
        self._deadlines: dict[RunningAgent, float] = {}

    def add(self, agent: RunningAgent) -> None:
        self._deadlines.setdefault(agent, time.monotonic() + _STOPPING_SECONDS)

    def insist(self) -> None:
        for agent, deadline in list(self._deadlines.items()):
            if agent.stop():
                del self._deadlines[agent]
            elif time.monotonic() > deadline:
                del self._deadlines[agent]
                agent.warn_of_survival()

    def finish(self) -> None:
        self.insist()
        while self._deadlines:
            time.sleep(_POLL_SECONDS)
            self.insist()

"""Plays many episodes concurrently, each at its own pace."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.texts import task_name
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.runner import Act, Fault, Outcome, Reset
from trl_agents.episodes import Decision, Ending, Episode, Situation, Step, TimeStep, terminal_ending
from trl_agents.policy.protocol import Policy, StreamingPolicy
from trl_agents.rollout.drops import Dropped, check_drops, log_drop
from trl_agents.rollout.pool import Pool
from trl_agents.rollout.stopwatch import Stopwatch

_NO_TOOLS = (
    '`action_mode` is "tool", but the environment has no tools. Pass a list of functions or a tool class, or set '
    "`tools` in the TimeStep that `reset` returns."
)


@dataclass(frozen=True)
class Assignment:
    """An episode to play. Its `seed` and the step number seed all sampling. `advice` is appended to the rules."""

    task: Mapping[str, Any]
    task_id: str
    group: int
    index: int
    seed: int
    advice: str = ""
    random_action_rate: float = 0.0


def ignore_progress(count: int) -> None:
    pass


def assign_tasks(
    tasks: Sequence[Mapping[str, Any]], rows: Iterable[int], episodes_per_task: int, seed: int, first_group: int = 0
) -> list[Assignment]:
    """Assign one group of episodes to each of the `rows` of `tasks`. The default `task_id` is the row number."""
    assignments = []
    for group, row in enumerate(rows, first_group):
        task = tasks[row]
        task_id = task_name(row if task.get("task_id") is None else task["task_id"])
        assignments += [
            Assignment(task, task_id, group, index, derive_seed(seed, group, index))
            for index in range(episodes_per_task)
        ]
    return assignments


def evaluation_assignments(tasks: Sequence[Mapping[str, Any]], episodes_per_task: int, seed: int) -> list[Assignment]:
    """Assign every task, with the same episode seeds in every evaluation under this `seed`."""
    return assign_tasks(tasks, range(len(tasks)), episodes_per_task, derive_seed(seed, "evaluation"))


@dataclass(frozen=True)
class Played:
    """The finished episodes, in the order of their assignments, and the dropped ones."""

    episodes: list[Episode]
    dropped: list[Dropped]


@dataclass(frozen=True)
class EpisodeLoop:
    """Plays episodes on a pool of environments, at most `max_environments` at a time.

    An episode is stepped as soon as it has its action, and asks for the next as soon as it has its observation.

    Attributes:
        overlap: False moves all episodes in lockstep. With True, a batched policy never waits for a slow environment.
            If unset, it waits half as long as its last call took.
        retry_malformed: False cuts an episode off at a reply without an action.
        on_progress: A progress callback, called with 1 for each episode that ends or is dropped.
    """

    pool: Pool
    max_episode_steps: int
    history_length: int
    max_environments: int = 128
    max_dropped_rate: float = 0.0
    action_mode: str = "generate"
    overlap: bool | None = None
    history: str = "window"
    retry_malformed: bool = True
    on_progress: Callable[[int], object] = ignore_progress

    def play(
        self,
        assignments: Sequence[Assignment],
        policy: Policy | None,
        stopwatch: Stopwatch | None = None,
        total_episodes: int | None = None,
    ) -> Played:
        """Play each assignment to its end. The policy is asked only about episodes that are still going.

        Args:
            policy: If None, the environment's `expert_action` is played.
            total_episodes: The number of episodes on all ranks, which `max_dropped_rate` is a share of.
        """
        stopwatch = stopwatch or Stopwatch()
        played = Played([], [])
        for start in range(0, len(assignments), self.max_environments):
            running = {
                slot: _Running(one, self)
                for slot, one in enumerate(assignments[start : start + self.max_environments])
            }
            for slot, fault in self._play_wave(running, policy, stopwatch):
                failed = running.pop(slot)
                lost = failed.assignment
                drop = Dropped(lost.task_id, lost.group, lost.index, failed.length, fault)
                log_drop(drop, played.dropped)
                played.dropped.append(drop)
                self.on_progress(1)
                check_drops(played.dropped, total_episodes or len(assignments), self.max_dropped_rate)
            played.episodes.extend(one.episode() for one in running.values())
        return played

    def _play_wave(
        self, running: Mapping[int, "_Running"], policy: Policy | None, stopwatch: Stopwatch
    ) -> Iterator[tuple[int, Fault]]:
        """Play the episodes to their end, and yield each slot whose environment fails, with its fault."""
        self.pool.send({slot: Reset(one.assignment.task, one.assignment.task_id) for slot, one in running.items()})
        stream = policy if isinstance(policy, StreamingPolicy) else None
        stepping = set(running)
        deciding: set[int] = set()
        wait_seconds = 0.0
        while stepping or deciding:
            with stopwatch("environments"):
                answers = self._answers(len(stepping), wait_seconds, block=not deciding)
            stepping -= answers.keys()
            ready = []
            for slot, outcome in sorted(answers.items()):
                if isinstance(outcome, Fault):
                    yield slot, outcome
                elif running[slot].observe(outcome):
                    ready.append(slot)

            began = time.perf_counter()
            with stopwatch("acting"):
                if stream and self.overlap is not False:
                    for slot in ready:
                        stream.add(slot, running[slot].situation, running[slot].seed())
                    deciding.update(ready)
                    decisions = stream.advance() if deciding else {}
                else:
                    decisions = dict(zip(ready, _decide([running[slot] for slot in ready], policy), strict=True))
                    # A small batch can cost nearly as much as a full one, so stragglers get some time.
                    if ready and not self.overlap:
                        wait_seconds = (time.perf_counter() - began) / 2
            if decisions:
                self.pool.send({slot: running[slot].decide(decision) for slot, decision in decisions.items()})
                stepping.update(decisions)
                deciding.difference_update(decisions)

    def _answers(self, awaited: int, wait_seconds: float, block: bool) -> dict[int, Outcome]:
        """Return the environments' answers.

        With `block`, wait for the first; then wait `wait_seconds` seconds for more.
        """
        answers = dict(self.pool.receive(math.inf if block else 0.0)) if awaited else {}
        deadline = math.inf if self.overlap is False else time.perf_counter() + wait_seconds
        while len(answers) < awaited:
            seconds = deadline - time.perf_counter()
            if seconds <= 0:
                break
            answers.update(self.pool.receive(seconds))
        return answers


def _decide(acting: Sequence["_Running"], policy: Policy | None) -> list[Decision]:
    if policy is None or not acting:
        return [one.expert_decision() for one in acting]
    return policy([one.situation for one in acting], [one.seed() for one in acting])


class _Running:
    """An episode in progress."""

    situation: Situation

    def __init__(self, assignment: Assignment, loop: EpisodeLoop) -> None:
        self.assignment = assignment
        self._loop = loop
        self._steps: list[Step] = []
        self._decision: Decision | None = None
        self._reports_success = False
        self.ending: Ending | None = None

    @property
    def length(self) -> int:
        return len(self._steps)

    @property
    def at_last_step(self) -> bool:
        return self.length + 1 == self._loop.max_episode_steps

    def seed(self) -> int:
        return derive_seed(self.assignment.seed, len(self._steps))

    def expert_decision(self) -> Decision:
        return Decision(self._now.expert_action or "", well_formed=bool(self._now.expert_action))

    def decide(self, decision: Decision) -> Act:
        if self.assignment.random_action_rate and self._now.actions:
            rng = random.Random(derive_seed(self.seed(), "random action"))
            if rng.random() < self.assignment.random_action_rate:
                decision = Decision(rng.choice(self._now.actions), random=True)
        self._decision = decision
        return Act(decision.action, self.at_last_step or self._gives_up(decision))

    def _gives_up(self, decision: Decision) -> bool:
        return not (decision.action or self._loop.retry_malformed)

    def observe(self, time_step: TimeStep) -> bool:
        """Record the environment's time step, and return whether the episode continues."""
        self._reports_success |= time_step.success is not None
        if self._decision is None:
            if self._loop.action_mode == "tool" and not (time_step.tools or time_step.messages):
                raise ContractError(_NO_TOOLS)
            rules = "\n".join(filter(None, [time_step.rules, self.assignment.advice]))
            self._now = replace(time_step, rules=rules)
            self._first = self._now
        else:
            self._advance(self._decision, time_step)
            if time_step.rules and self.assignment.advice:
                time_step = replace(time_step, rules=f"{time_step.rules}\n{self.assignment.advice}")
            self._first = self._first.updated_by(time_step)
        self.situation = Situation.of(
            first=self._first,
            now=self._now,
            past=[step.turn for step in self._steps],
            history_length=self._loop.history_length,
            action_mode=self._loop.action_mode,
            history=self._loop.history,
        )
        return self.ending is None

    def _advance(self, decision: Decision, after: TimeStep) -> None:
        before = self._now
        at_limit = self.at_last_step
        if self._gives_up(decision):
            after = replace(after, truncated=True)
        self._now = after
        self._steps.append(
            Step(
                observation=before.observation,
                actions=tuple(before.actions),
                decision=decision,
                reward=after.reward,
                terminated=after.terminated,
                truncated=not after.terminated and (after.truncated or at_limit),
                next_observation=after.observation,
                next_actions=tuple(after.actions),
                state_key=before.state_key,
                next_state_key=after.state_key,
                privileged=before.privileged,
                expert_action=before.expert_action,
                situation=self.situation,
                free_form=before.free_form,
                rules=self._first.rules,
                tools=self._first.tools or (),
                messages=before.messages,
                next_messages=after.messages,
                images=tuple(before.images),
                next_images=tuple(after.images),
            )
        )
        if after.terminated:
            self.ending = terminal_ending(self._success())
        elif after.truncated or at_limit:
            self.ending = "step_limit" if at_limit else "truncated"
        if self.ending:
            self._loop.on_progress(1)

    def _success(self) -> bool | None:
        return bool(self._now.success) if self._reports_success else None

    def episode(self) -> Episode:
        assignment = self.assignment
        return Episode(
            group=assignment.group,
            index=assignment.index,
            steps=tuple(self._steps),
            task_id=assignment.task_id,
            goal=self._first.goal,
            rules=self._steps[0].rules,
            success=self._success(),
            score=self._now.score,
            ending=self.ending,
            task=assignment.task,
            tools=self._steps[0].tools,
            goal_images=tuple(self._first.goal_images),
        )

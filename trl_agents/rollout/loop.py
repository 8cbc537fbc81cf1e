"""Plays many episodes in step with each other, so that the policy sees them as a batch."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.runner import Act, Fault, Request, Reset
from trl_agents.episodes import Decision, Ending, Episode, Situation, Step, TimeStep
from trl_agents.policy.protocol import Policy
from trl_agents.rollout.drops import Dropped, check_drops, log_drop
from trl_agents.rollout.pool import Pool
from trl_agents.rollout.stopwatch import Stopwatch


@dataclass(frozen=True)
class Assignment:
    """An episode to play. Its `seed` and the step number decide every draw in it. `advice` joins the rules."""

    task: Mapping[str, Any]
    task_id: str
    group: int
    index: int
    seed: int
    advice: str = ""
    random_action_rate: float = 0.0


def assign_tasks(
    tasks: Sequence[Mapping[str, Any]], rows: Iterable[int], episodes_per_task: int, seed: int, first_group: int = 0
) -> list[Assignment]:
    """One group of episodes for each of the `rows` of `tasks`. A task without a `task_id` is named by its row."""
    assignments = []
    for group, row in enumerate(rows, first_group):
        task = tasks[row]
        task_id = str(task.get("task_id", row))
        assignments += [
            Assignment(task, task_id, group, index, derive_seed(seed, group, index))
            for index in range(episodes_per_task)
        ]
    return assignments


def evaluation_assignments(tasks: Sequence[Mapping[str, Any]], episodes_per_task: int, seed: int) -> list[Assignment]:
    """Every task, with the same draws whenever it is evaluated under this seed."""
    return assign_tasks(tasks, range(len(tasks)), episodes_per_task, derive_seed(seed, "evaluation"))


@dataclass(frozen=True)
class Played:
    """The episodes that were played to their end, in the order of their assignments, and those that were not."""

    episodes: list[Episode]
    dropped: list[Dropped]


@dataclass(frozen=True)
class EpisodeLoop:
    """Plays episodes on a pool of environments, at most `max_environments` at a time.

    With `overlap`, the episodes take turns in two halves: the policy acts for one while the other is stepped.
    """

    pool: Pool
    max_episode_steps: int
    history_length: int
    max_environments: int = 128
    max_dropped_rate: float = 0.0
    action_mode: str = "generate"
    overlap: bool | None = None

    def play(
        self,
        assignments: Sequence[Assignment],
        policy: Policy | None,
        stopwatch: Stopwatch | None = None,
        out_of: int | None = None,
    ) -> Played:
        """Play each assignment to its end. The policy is asked only about episodes that are still going.

        Args:
            policy: None takes the environment's `expert_action`, which no policy may see.
            out_of: The episodes of all ranks, if these are a share. Play stops once too many of them are dropped.
        """
        stopwatch, played = stopwatch or Stopwatch(), Played([], [])
        for start in range(0, len(assignments), self.max_environments):
            games = {
                seat: _Running(one, self)
                for seat, one in enumerate(assignments[start : start + self.max_environments])
            }
            for seat, fault in self._play_wave(games, policy, stopwatch):
                lost, steps = games[seat].assignment, games.pop(seat).length
                drop = Dropped(lost.task_id, lost.group, lost.index, steps, fault)
                log_drop(drop, played.dropped)
                played.dropped.append(drop)
                check_drops(played.dropped, out_of or len(assignments), self.max_dropped_rate)
            played.episodes.extend(game.episode() for game in games.values())
        return played

    def _play_wave(
        self, games: Mapping[int, "_Running"], policy: Policy | None, stopwatch: Stopwatch
    ) -> Iterator[tuple[int, Fault]]:
        """Play the games to their end, and report the seats at which the environment fails."""
        requests: dict[int, Request] = {
            seat: Reset(game.assignment.task, game.assignment.task_id) for seat, game in games.items()
        }
        ready: list[int] = []
        while requests or ready:
            with stopwatch("environments"):
                answers = self.pool.run(requests)
            # Without overlap, the environments have nothing to do here, or the policy has not.
            requests = _decide(games, ready, policy, stopwatch)
            ready = []
            with stopwatch("environments"):
                for seat, outcome in answers:
                    if isinstance(outcome, Fault):
                        yield seat, outcome
                    elif games[seat].observe(outcome):
                        ready.append(seat)
            ready.sort()
            if self.overlap and not requests and len(ready) > 1:
                # Every other seat, so that each worker has a part of both halves.
                first, ready = ready[::2], ready[1::2]
                requests = _decide(games, first, policy, stopwatch)


def _decide(
    games: Mapping[int, "_Running"], seats: Sequence[int], policy: Policy | None, stopwatch: Stopwatch
) -> dict[int, Request]:
    with stopwatch("acting"):
        acting = [games[seat] for seat in seats]
        if policy is None or not acting:
            decisions = [game.expert_decision() for game in acting]
        else:
            decisions = policy([game.situation for game in acting], [game.seed() for game in acting])
    return {seat: games[seat].decide(decision) for seat, decision in zip(seats, decisions, strict=True)}


class _Running:
    """An episode in progress."""

    situation: Situation

    def __init__(self, assignment: Assignment, loop: EpisodeLoop) -> None:
        self.assignment = assignment
        self._loop = loop
        self._steps: list[Step] = []
        self._decision: Decision | None = None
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
        return Act(decision.action, self.at_last_step)

    def observe(self, time_step: TimeStep) -> bool:
        """Take in the environment's answer, and say whether the episode goes on."""
        if self._decision is None:
            rules = "\n".join(filter(None, [time_step.rules, self.assignment.advice]))
            self._first = self._now = replace(time_step, rules=rules)
        else:
            self._advance(self._decision, time_step)
        past, loop = [(step.observation, step.decision) for step in self._steps], self._loop
        self.situation = Situation.of(self._first, self._now, past, loop.history_length, loop.action_mode)
        return self.ending is None

    def _advance(self, decision: Decision, after: TimeStep) -> None:
        before, situation, at_limit = self._now, self.situation, self.at_last_step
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
                situation=situation,
                free_form=before.free_form,
            )
        )
        if after.terminated:
            self.ending = "success" if after.success else "failure"
        elif after.truncated or at_limit:
            self.ending = "step_limit" if at_limit else "truncated"

    def episode(self) -> Episode:
        assignment, last = self.assignment, self._now
        return Episode(
            group=assignment.group,
            index=assignment.index,
            steps=tuple(self._steps),
            task_id=assignment.task_id,
            goal=self._first.goal,
            rules=self._first.rules,
            success=last.success,
            score=last.score,
            ending=self.ending,
            task=assignment.task,
        )

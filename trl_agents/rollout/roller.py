"""Plays many episodes in step with each other, so that the policy sees them as a batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trl_agents.envs.runner import Act, Fault, Request, Reset
from trl_agents.episodes import Decision, Ending, Episode, Situation, Step, TimeStep
from trl_agents.policy.protocol import Policy
from trl_agents.rollout.drops import Dropped, check_drops, log_drop
from trl_agents.rollout.pool import Pool
from trl_agents.rollout.stopwatch import Stopwatch
from trl_agents.seeding import derive_seed


@dataclass(frozen=True)
class Assignment:
    """An episode to play. Its `seed` and the step number decide every draw in it."""

    task: Mapping[str, Any]
    task_id: str
    group: int
    index: int
    seed: int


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
class Roller:
    """Plays episodes on a pool of environments, at most `max_environments` at a time."""

    pool: Pool
    max_episode_steps: int
    history_length: int
    max_environments: int = 128
    max_dropped_rate: float = 0.0
    action_mode: str = "generate"

    def play(
        self,
        assignments: Sequence[Assignment],
        policy: Policy,
        stopwatch: Stopwatch | None = None,
        out_of: int | None = None,
    ) -> Played:
        """Play each assignment to its end. The policy is asked only about episodes that are still going.

        Args:
            out_of: The episodes of all ranks, if these are a share. Play stops once too many of them are dropped.
        """
        stopwatch = stopwatch or Stopwatch()
        played = Played([], [])

        def ask(wave: Sequence[Assignment], requests: Mapping[int, Request]) -> dict[int, TimeStep]:
            answers = {}
            with stopwatch("environments"):
                for seat, outcome in self.pool.run(requests):
                    if isinstance(outcome, Fault):
                        lost, steps = wave[seat], games.pop(seat).length if seat in games else 0
                        drop = Dropped(lost.task_id, lost.group, lost.index, steps, outcome)
                        log_drop(drop, played.dropped)
                        played.dropped.append(drop)
                        check_drops(played.dropped, out_of or len(assignments), self.max_dropped_rate)
                    else:
                        answers[seat] = outcome
            return dict(sorted(answers.items()))

        for start in range(0, len(assignments), self.max_environments):
            wave = assignments[start : start + self.max_environments]
            games: dict[int, _Game] = {}
            firsts = ask(wave, {seat: Reset(one.task, one.task_id) for seat, one in enumerate(wave)})
            games = {seat: _Game(wave[seat], first, self) for seat, first in firsts.items()}
            while live := {seat: game for seat, game in games.items() if game.ending is None}:
                with stopwatch("acting"):
                    decided = policy([g.situation for g in live.values()], [g.seed() for g in live.values()])
                decisions = dict(zip(live, decided, strict=True))
                acts = {seat: Act(decisions[seat].action, game.at_last_step) for seat, game in live.items()}
                for seat, after in ask(wave, acts).items():
                    games[seat].advance(decisions[seat], after)
            played.episodes.extend(game.episode() for game in games.values())
        return played


class _Game:
    """An episode in progress."""

    def __init__(self, assignment: Assignment, first: TimeStep, roller: Roller) -> None:
        self._assignment = assignment
        self._roller = roller
        self._steps: list[Step] = []
        self._first = self._now = first
        self.ending: Ending | None = None

    @property
    def length(self) -> int:
        return len(self._steps)

    @property
    def at_last_step(self) -> bool:
        return self.length + 1 == self._roller.max_episode_steps

    def seed(self) -> int:
        return derive_seed(self._assignment.seed, len(self._steps))

    @property
    def situation(self) -> Situation:
        history, roller = [(step.observation, step.action) for step in self._steps], self._roller
        return Situation.of(self._first, self._now, history, roller.history_length, roller.action_mode)

    def advance(self, decision: Decision, after: TimeStep) -> None:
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
            )
        )
        if after.terminated:
            self.ending = "success" if after.success else "failure"
        elif after.truncated or at_limit:
            self.ending = "step_limit" if at_limit else "truncated"

    def episode(self) -> Episode:
        assignment, last = self._assignment, self._now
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
        )

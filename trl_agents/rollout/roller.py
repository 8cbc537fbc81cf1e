"""Plays many episodes in step with each other, so that the policy sees them as a batch."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trl_agents.envs.protocol import Environment, EnvironmentFactory, checked
from trl_agents.episodes import Decision, Ending, Episode, Situation, Step, TimeStep
from trl_agents.policy.protocol import Policy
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


class Roller:
    """Owns a pool of at most `max_environments` environments, and plays episodes on them."""

    def __init__(
        self, factory: EnvironmentFactory, max_episode_steps: int, history_length: int, max_environments: int = 128
    ) -> None:
        self._factory = factory
        self._max_episode_steps = max_episode_steps
        self._history_length = history_length
        self._max_environments = max_environments
        self._pool: list[Environment] = []

    def play(
        self, assignments: Sequence[Assignment], policy: Policy, stopwatch: Stopwatch | None = None
    ) -> list[Episode]:
        """Play each assignment to its end. The policy is asked only about episodes that are still going."""
        stopwatch = stopwatch or Stopwatch()
        episodes = []
        for start in range(0, len(assignments), self._max_environments):
            wave = assignments[start : start + self._max_environments]
            with stopwatch("environments"):
                self._grow_pool(len(wave))
                games = [_Game(*pair, self._max_episode_steps) for pair in zip(self._pool, wave, strict=False)]
            while live := [game for game in games if game.ending is None]:
                with stopwatch("acting"):
                    situations = [game.situation(self._history_length) for game in live]
                    decisions = policy(situations, [game.seed() for game in live])
                with stopwatch("environments"):
                    for game, situation, decision in zip(live, situations, decisions, strict=True):
                        game.advance(situation, decision)
            episodes += [game.episode() for game in games]
        return episodes

    def close(self) -> None:
        """Close the environments. A later `play` makes new ones."""
        while self._pool:
            if close := getattr(self._pool.pop(), "close", None):
                close()

    def _grow_pool(self, size: int) -> None:
        while len(self._pool) < size:
            environment = self._factory()
            if not all(callable(getattr(environment, method, None)) for method in ("reset", "step")):
                raise TypeError(f"`environment_factory` returned {environment!r:.80}, which lacks `reset` or `step`.")
            if any(environment is other for other in self._pool):
                raise ValueError(
                    "`environment_factory` returned the same object twice. Each call must make a new one."
                )
            self._pool.append(environment)


class _Game:
    """An episode in progress."""

    def __init__(self, environment: Environment, assignment: Assignment, step_limit: int) -> None:
        self._environment = environment
        self._assignment = assignment
        self._step_limit = step_limit
        self._steps: list[Step] = []
        self.ending: Ending | None = None
        # The episodes of a group share a row, so an environment that edits its task must get a copy.
        self._first = self._now = self._call("reset", **copy.deepcopy(dict(assignment.task)))
        if self._first.terminated or self._first.truncated:
            raise ValueError(f"`reset` returned an episode that is already over, on task {assignment.task_id!r}.")

    def seed(self) -> int:
        return derive_seed(self._assignment.seed, len(self._steps))

    def situation(self, history_length: int) -> Situation:
        recent = self._steps[max(len(self._steps) - history_length, 0) :]
        return Situation(
            goal=self._first.goal,
            observation=self._now.observation,
            actions=tuple(self._now.actions),
            rules=self._first.rules,
            history=tuple((step.observation, step.action) for step in recent),
            free_form=self._now.free_form,
        )

    def advance(self, situation: Situation, decision: Decision) -> None:
        before = self._now
        # A reply with no action uses up a step and leaves the environment alone.
        after = self._now = self._call("step", decision.action) if decision.action else replace(before, reward=0.0)
        at_limit = len(self._steps) + 1 == self._step_limit
        self._steps.append(
            Step(
                observation=before.observation,
                actions=tuple(before.actions),
                decision=decision,
                reward=float(after.reward),
                terminated=bool(after.terminated),
                truncated=not after.terminated and bool(after.truncated or at_limit),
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
            success=bool(last.success),
            score=None if last.score is None else float(last.score),
            ending=self.ending,
        )

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> TimeStep:
        """Call the environment, and check what it returns before that can spoil a rollout."""
        where = f"{type(self._environment).__name__}.{method}, on task {self._assignment.task_id!r},"
        try:
            result = getattr(self._environment, method)(*args, **kwargs)
        except Exception as error:
            error.add_note(f"{where} raised this after {len(self._steps)} steps.")
            raise
        return checked(result, where)

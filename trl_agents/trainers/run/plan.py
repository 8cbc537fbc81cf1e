"""The plan of a run: which tasks a rollout gets, and how many rollouts and updates there are."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from trl_agents._utils.hashing import derive_seed
from trl_agents.objectives.batching import Sample, cut_into_updates
from trl_agents.trainers.agent_config import AgentConfig

_DEFAULT_UPDATES = 4


class RunPlan:
    """Derives a run's schedule from only the config and the rollout's number, so a resumed run has the same plan.

    Attributes:
        rollouts: The number of rollouts in the run, or None if only `max_steps` ends it.
        most_steps: An upper bound on the number of optimizer steps.
    """

    def __init__(self, args: AgentConfig, task_count: int, longest_episode: int = 0) -> None:
        self._args = args
        self._task_count = task_count
        self.rollouts = args.max_rollouts
        if self.rollouts is None and args.max_steps < 0:
            self.rollouts = math.ceil(args.num_train_epochs * task_count / args.tasks_per_rollout)
        most_samples = args.tasks_per_rollout * args.num_generations * max(args.max_episode_steps, longest_episode)
        self.most_steps = self.expected_steps(0, 0, self.updates_for(most_samples) * args.num_iterations)

    def task_rows(self, rollout: int) -> list[int]:
        """Return a rollout's rows from an endless sequence of epochs over the tasks, each shuffled separately."""
        args = self._args
        places = range(rollout * args.tasks_per_rollout, (rollout + 1) * args.tasks_per_rollout)
        if not args.shuffle_dataset:
            return [place % self._task_count for place in places]
        seed = args.seed if args.data_seed is None else args.data_seed
        epochs_and_places = (divmod(place, self._task_count) for place in places)
        return [_order(self._task_count, seed, epoch)[place] for epoch, place in epochs_and_places]

    def updates_for(self, sample_count: int) -> int:
        """Return the number of updates in one pass over a rollout of this size."""
        if self._args.samples_per_update:
            return math.ceil(sample_count / self._args.samples_per_update)
        return min(self._args.updates_per_rollout or _DEFAULT_UPDATES, sample_count)

    def split(self, samples: Sequence[Sample], steps: int, rollout: int) -> list[list[Sample]]:
        """Split a rollout's samples into updates. Each of its `steps` counts once, however many objectives use it."""
        most_of_one_objective = max(Counter(sample.objective for sample in samples).values())
        count = self.updates_for(min(most_of_one_objective, steps))
        seed = derive_seed(self._args.seed, "rollout", rollout)
        updates = []
        for iteration in range(self._args.num_iterations):
            updates += cut_into_updates(samples, count, derive_seed(seed, "updates", iteration))
        return updates

    def expected_steps(self, rollouts_done: int, steps_done: int, steps_per_rollout: int) -> int:
        """Estimate the run's total steps from `steps_per_rollout`. The estimate is exact on the last rollout."""
        limits = [self._args.max_steps] if self._args.max_steps > 0 else []
        if self.rollouts is not None:
            limits.append(steps_done + (self.rollouts - rollouts_done) * steps_per_rollout)
        return min(limits)

    def schedule_step(self, rollouts_done: float, steps_done: int, time_used: float = 0.0) -> int:
        """Return the current position in the learning-rate schedule, which is `most_steps` long.

        Short episodes give fewer updates, so a run that is measured in rollouts has to skip ahead in the schedule. So
        does a run that has used a larger fraction of its time limit (`time_used`) than of its steps.
        """
        warmup = self._args.warmup_steps
        if warmup >= 1 and steps_done <= warmup:
            return steps_done
        by_rollouts = round(self.most_steps * rollouts_done / self.rollouts) if self.rollouts else 0
        return max(steps_done, by_rollouts, min(int(self.most_steps * time_used), self.most_steps - 1))

    def is_out_of_time(self, seconds: float) -> bool:
        return self._args.max_minutes is not None and seconds >= 60 * self._args.max_minutes

    def epochs(self, rollouts_done: float) -> float:
        """Return the number of passes over the training tasks so far."""
        return rollouts_done * self._args.tasks_per_rollout / self._task_count


@lru_cache(maxsize=2)
def _order(task_count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "tasks", epoch)).sample(range(task_count), task_count)

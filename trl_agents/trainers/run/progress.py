"""The callback that tracks a run's progress and makes `Trainer`'s bookkeeping follow rollouts."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import DefaultFlowCallback, IntervalStrategy, TrainerCallback, TrainerControl, TrainerState

from trl_agents.objectives.batching import Sample
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.clock import TimeLimit
from trl_agents.trainers.run.files import Position
from trl_agents.trainers.run.plan import RunPlan


class RolloutProgress(TrainerCallback):
    """Holds the current rollout's pending updates.

    Attributes:
        plan: Set when the trainer is made, and again whenever training begins.
        rollouts: How many rollouts have been played.
        owes_evaluation: Whether an evaluation of the current weights was requested and has not finished.
    """

    plan: RunPlan

    def __init__(self) -> None:
        self.restart(Position())

    def restart(self, position: Position, max_minutes: float | None = None) -> None:
        self.time_limit = TimeLimit(max_minutes, position.seconds)
        self.rollouts = position.rollouts
        self._updates = deque(position.pending)
        self._update_count = position.update_count
        self._finished_epoch = False
        self._save_due = "save" in position.due
        self._evaluation_due = "evaluation" in position.due and not self.at_boundary
        self.owes_evaluation = "evaluation" in position.due and self.at_boundary

    def position(self, steps: int) -> Position:
        flags = {"save": self._save_due, "evaluation": self._evaluation_due or self.owes_evaluation}
        due = tuple(name for name, is_due in flags.items() if is_due)
        return Position(
            self.rollouts,
            steps,
            pending=list(self._updates),
            update_count=self._update_count,
            due=due,
            seconds=self.time_limit.seconds,
        )

    @property
    def at_boundary(self) -> bool:
        return not self._updates

    def begin_rollout(self, updates: Sequence[Sequence[Sample]], args: AgentConfig, state: TrainerState) -> None:
        state.max_steps = self.plan.expected_steps(self.rollouts, state.global_step, len(updates))
        state.compute_steps(args, state.max_steps)
        self._updates = deque(updates)
        self._update_count = len(updates)
        self.rollouts += 1

    def next_update(self) -> Sequence[Sample]:
        return self._updates.popleft()

    def on_train_begin(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._updates:
            owed = state.global_step + len(self._updates)
            state.max_steps = self.plan.expected_steps(self.rollouts, owed, self._update_count)

    def on_step_begin(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        scheduler = kwargs["lr_scheduler"]
        step = self.plan.schedule_step(self._rollouts_done(), state.global_step, self.time_limit.share_used)
        if isinstance(scheduler, LambdaLR) and scheduler.last_epoch != step:
            scheduler.last_epoch = step - 1
            scheduler.step()

    def on_step_end(self, args: AgentConfig, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.time_limit.note_update(ends_rollout=self.at_boundary):
            state.max_steps = state.global_step
            # The default flow has already run for this step. Run it again, so that it sees this as the last step.
            DefaultFlowCallback().on_step_end(args, state, control)
        state.epoch = self.plan.epochs(self._rollouts_done())
        crossed = self.at_boundary and int(state.epoch) > int(self.plan.epochs(self.rollouts - 1))
        # At the end of the run, `Trainer` ends the epoch itself.
        self._finished_epoch = crossed and not control.should_training_stop
        # Log at the end, or the last rollouts' metrics would never be logged.
        control.should_log |= control.should_training_stop and args.logging_strategy == IntervalStrategy.STEPS

    def take_finished_epoch(self) -> bool:
        """Return True, once, after the step that completes a pass over the tasks."""
        finished = self._finished_epoch
        self._finished_epoch = False
        return finished

    def hold_until_boundary(self, control: TrainerControl) -> None:
        """Defer saving and evaluation, whoever asked for them, until the rollout is used up or the run stops."""
        self._save_due |= control.should_save
        self._evaluation_due |= control.should_evaluate
        control.should_save = False
        control.should_evaluate = False
        if self.at_boundary or control.should_training_stop or control.should_epoch_stop:
            control.should_save = self._save_due
            control.should_evaluate = self._evaluation_due
            self._save_due = False
            self._evaluation_due = False

    def _rollouts_done(self) -> float:
        return self.rollouts - len(self._updates) / self._update_count


def resize_progress_bars(callbacks: Sequence[TrainerCallback], total: int) -> None:
    """Update the total of the terminal and notebook progress bars, which read it only when training begins."""
    for callback in callbacks:
        for name in ("training_bar", "training_tracker"):
            bar = getattr(callback, name, None)
            if bar is not None:
                bar.total = total

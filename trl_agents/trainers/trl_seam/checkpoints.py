"""Writes complete checkpoints, also when a run is interrupted, and resumes and ranks them."""

import logging
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import TrainOutput, rotate_checkpoints
from typing_extensions import override

from trl_agents._utils.errors import Interrupted
from trl_agents._utils.exits import advise_on_memory
from trl_agents._utils.ranks import gather, on_every_rank, on_first_rank, raised_on_every_rank
from trl_agents.policy.settings import AGENT_FILE, read_agent_file
from trl_agents.trainers.run import files
from trl_agents.trainers.run.files import on_saving_ranks
from trl_agents.trainers.run.run import Run
from trl_agents.trainers.trl_seam import sharding, weights
from trl_agents.trainers.trl_seam.loading import overriding
from trl_agents.trainers.trl_seam.loop import LoopSeam

logger = logging.getLogger(__name__)


class CheckpointSeam(LoopSeam):
    """Adds the run's own state to `Trainer`'s checkpoints.

    Attributes:
        best_loaded_at: The length of the log when the best checkpoint replaced the last weights, or None.
    """

    run: Run
    best_loaded_at: int | None = None
    _resumed_from: str | None = None

    def train_from(self, checkpoint: Path | None, **kwargs: Any) -> TrainOutput:
        self._resumed_from = str(checkpoint) if checkpoint else None
        self.best_loaded_at = None
        self.take_the_model()
        if self.is_deepspeed_enabled:
            self.model_wrapped = sharding.unwrapped_for_a_new_engine(self.model)
        try:
            with overriding(self.args, eval_on_start=self.args.eval_on_start or self.progress.owes_evaluation):
                return super().train(self._resumed_from, **kwargs)
        except RuntimeError as error:
            advise_on_memory(error)
            raise
        finally:
            self.is_in_train = False
            self.screen.close()

    @contextmanager
    def continuing(self, resume: str | Path | bool | None) -> Iterator[str | Path | bool | None]:
        """Yield what to resume from. A trainer that has already trained continues from a checkpoint of its state."""
        steps = self.state.global_step
        is_asked = files.wants_to_resume(resume)
        if not steps or (is_asked and not files.wants_the_newest(resume)):
            yield resume
            return
        scratch = None
        if self.run.has_ended and self.best_loaded_at is None:
            checkpoint, is_new = self._ensure_checkpoint(save_total_limit=None, push_to_hub=False)
            scratch = checkpoint if is_new and self.args.save_strategy == "no" else None
        elif not on_first_rank(lambda: files.whole_checkpoints(self.run.folder)):
            raise ValueError(
                f"This trainer has had {steps} updates, and left no checkpoint to go on from. Make a new one."
            )
        if not is_asked:
            self.run.extend_if_over(steps)
        yield True
        if scratch and str(scratch) != self.state.best_model_checkpoint:
            on_saving_ranks(self.args, partial(shutil.rmtree, ignore_errors=True), scratch)

    @contextmanager
    def checkpoint_on_a_stop(self) -> Iterator[None]:
        """Save a checkpoint if the block is interrupted. Use it between updates, when the state is consistent."""
        try:
            yield
        except Interrupted:
            self._checkpoint_now()
            raise
        except Exception as error:
            # Weights that give NaN must not rotate the last good checkpoint out.
            if raised_on_every_rank(error) and not any(gather(isinstance(error, FloatingPointError))):
                with suppress(OSError):
                    self._checkpoint_now()
            raise

    def after_checkpoint(self, checkpoint: Path, position: files.Position) -> None:
        """A hook that is called once a checkpoint is complete, before any older one is deleted."""

    def _ensure_checkpoint(self, **settings: Any) -> tuple[Path, bool]:
        """Return the current step's checkpoint and whether it is new. If missing, it is saved with `settings`."""
        folder = self.run.folder / f"checkpoint-{self.state.global_step}"
        is_new = not on_first_rank(lambda: files.is_whole(folder))
        if is_new:
            with overriding(self.args, save_only_model=False, **settings):
                self._save_checkpoint(self.model_wrapped, None)
        return folder, is_new

    def _checkpoint_now(self) -> None:
        # Once the best model has been loaded, the run is over, and these are not the weights of this step.
        if not self.state.global_step or self.best_loaded_at is not None:
            return
        folder, _ = self._ensure_checkpoint()
        if self.is_world_process_zero():
            logger.warning(
                f"The run stops at {folder}. To go on, set `resume_from_checkpoint` to True and `output_dir` to "
                f"{self.run.folder}."
            )

    @override
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Save a checkpoint, marked incomplete until every rank is done. Only then upload it and rotate old ones."""
        args = self.args
        run_dir = self._get_output_dir(trial)
        folder = Path(run_dir, f"checkpoint-{self.state.global_step}")
        on_saving_ranks(args, files.mark_incomplete, folder)
        with files.naming_write_errors(folder):
            with overriding(args, save_total_limit=None, push_to_hub=False):
                Trainer._save_checkpoint(self, model, trial)
            self.accelerator.wait_for_everyone()
            # Save the arguments again, since `Trainer` saved them with the two overrides above.
            on_saving_ranks(args, torch.save, args, folder / TRAINING_ARGS_NAME)
            on_saving_ranks(args, self.run.save_state, folder)
        position = self.progress.position(self.state.global_step)
        on_saving_ranks(args, files.finish_checkpoint, folder, position)
        self.after_checkpoint(folder, position)
        if args.should_save:
            rotate_checkpoints(run_dir, args.save_total_limit, self.state.best_model_checkpoint)

    @override
    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        """Evaluate. If that is interrupted, the checkpoint records it as pending, and a resumed run begins with it."""

        def check_best_metric() -> None:
            name = self.args.metric_for_best_model
            if name and not name.endswith("success_rate") and _logged_name(name) not in metrics:
                raise ValueError(
                    f"`metric_for_best_model` is {name!r}, but evaluation gave only {', '.join(metrics)}."
                )

        was_owed = self.progress.owes_evaluation
        self.progress.owes_evaluation = True
        with self.checkpoint_on_a_stop():
            metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler and not was_owed)
            on_every_rank(check_best_metric)
        self.progress.owes_evaluation = False
        if was_owed and self._determine_best_metric(metrics, trial):
            self.state.best_model_checkpoint = self._resumed_from
        return metrics

    @override
    def _determine_best_metric(self, metrics: Mapping[str, float], trial: Any) -> bool:
        """Whether these metrics are the best so far. The reward decides when success is unknown or tied."""
        args = self.args
        name = _logged_name(args.metric_for_best_model or "")
        if not (args.greater_is_better and name.endswith(("success_rate", "reward"))):
            return super()._determine_best_metric(metrics, trial)
        prefix = name.removesuffix("success_rate").removesuffix("reward")
        by_success = name.endswith("success_rate") or not args.is_given("metric_for_best_model")
        of_best_step = [line for line in self.state.log_history if line["step"] == self.state.best_global_step]
        best = next((line for line in of_best_step if f"{prefix}episodes" in line), None)
        if best:
            if _rank(metrics, prefix, by_success) <= _rank(best, prefix, by_success):
                return False
            self.state.best_metric = None
        return super()._determine_best_metric({name: 0.0, **metrics}, trial)

    @override
    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """Restore the state and relocate the best checkpoint, whose saved path is stale if the folder was copied."""

        def is_news(record: logging.LogRecord) -> bool:
            return "recorded in the resumed state" not in record.getMessage()

        trainer_logger = logging.getLogger(Trainer.__module__)
        trainer_logger.addFilter(is_news)
        try:
            result = super()._init_training_state(*args, **kwargs)
        finally:
            trainer_logger.removeFilter(is_news)
        state = self.state
        if state.best_global_step and self._resumed_from:
            best = Path(self._resumed_from).with_name(f"checkpoint-{state.best_global_step}")
            state.best_model_checkpoint = str(best) if files.is_whole(best) else None
            if not state.best_model_checkpoint:
                logger.warning(f"The best model so far, {best}, is gone. The best of those to come takes its place.")
                state.best_metric = None
                state.best_global_step = None
        return result

    @override
    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.best_loaded_at = len(self.state.log_history)

    @override
    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Warn about missing weights, except tied ones, which are saved under only one of their names."""
        named = dict(self.model.named_parameters(remove_duplicate=False))
        loaded = {weight for name, weight in named.items() if name not in load_result.missing_keys}
        missing = [name for name in load_result.missing_keys if named.get(name) not in loaded]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Load the states and apply a changed learning rate, which the saved one would silently override."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and files.has_optimizer_state(Path(checkpoint)):
            old = read_agent_file(Path(checkpoint, AGENT_FILE))["settings"]["learning_rate"]
            if old and old != self.args.learning_rate:
                weights.change_learning_rate(self.optimizer, self.lr_scheduler, old, self.args.learning_rate)


def _rank(metrics: Mapping[str, float], prefix: str, by_success: bool) -> tuple[float, float]:
    """Return an evaluation's sort key: its success rate, then its reward.

    A crashed episode has no reward, and must not raise the mean by that. It counts as 0, or as twice a negative mean.
    """
    success = metrics.get(f"{prefix}success_rate", 0.0) if by_success else 0.0
    reward = metrics.get(f"{prefix}reward")
    if reward is None:
        return success, -math.inf
    return success, reward - abs(reward) * metrics.get(f"{prefix}dropped_rate", 0.0)


def _logged_name(metric: str) -> str:
    return f"eval_{metric.removeprefix('eval_')}"

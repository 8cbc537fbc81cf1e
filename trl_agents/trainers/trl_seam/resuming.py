"""The checkpoint of a run that has to stop, and taking a run up again where it stood."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trl_agents._utils.errors import Interrupted
from trl_agents._utils.ranks import gather, on_every_rank, on_first_rank, raised_on_every_rank
from trl_agents.policy.settings import AGENT_FILE, read_agent_file
from trl_agents.trainers.run import files as run_files
from trl_agents.trainers.trl_seam.loop import changed
from trl_agents.trainers.trl_seam.saving import SavingSeam

logger = logging.getLogger(__name__)


class ResumingSeam(SavingSeam):
    @contextmanager
    def checkpoint_on_a_stop(self) -> Iterator[None]:
        """For work between two updates: whatever stops it, the weights and the optimizer's state are whole."""
        try:
            yield
        except Interrupted:
            self._checkpoint_now()
            raise
        except Exception as error:
            # Weights that give NaN must not push the last good checkpoint out.
            if raised_on_every_rank(error) and not any(gather(isinstance(error, FloatingPointError))):
                with suppress(OSError):
                    self._checkpoint_now()
            raise

    def _checkpoint_now(self) -> None:
        step, output_dir = self.state.global_step, self.args.output_dir
        # Once the best model has been loaded, the run is over, and these are not the weights of this step.
        if not step or self.best_loaded_at is not None:
            return
        folder = Path(output_dir, f"checkpoint-{step}")
        if not on_first_rank(lambda: run_files.is_whole(folder)):
            with changed(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, None)
        if self.is_world_process_zero():
            logger.warning(
                f"The run stops at {folder}. To go on, set `resume_from_checkpoint` to True and `output_dir` to "
                f"{output_dir}."
            )

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        """An evaluation that is broken off is owed by the checkpoint, and a resumed run begins with it."""
        made_up = self.progress.owes_evaluation
        self.progress.owes_evaluation = True
        with self.checkpoint_on_a_stop():
            metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler and not made_up)
            on_every_rank(lambda: self._check_best_metric(metrics))
        self.progress.owes_evaluation = False
        if made_up and self._determine_best_metric(metrics, trial):
            self.state.best_model_checkpoint = self._resumed_from
        return metrics

    def _check_best_metric(self, metrics: dict[str, float]) -> None:
        if (name := self.args.metric_for_best_model) and f"eval_{name.removeprefix('eval_')}" not in metrics:
            raise ValueError(f"`metric_for_best_model` is {name!r}, but evaluation gave only {', '.join(metrics)}.")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Their states hold the old learning rate, which would silently win over a new one."""
        super()._load_optimizer_and_scheduler(checkpoint)
        self._resumed_from = checkpoint
        if checkpoint is None or not run_files.has_optimizer_state(Path(checkpoint)):
            return
        old, new = read_agent_file(Path(checkpoint, AGENT_FILE))["settings"]["learning_rate"], self.args.learning_rate
        if old and new != old:
            for group in self.optimizer.param_groups:
                group.update({name: group[name] * new / old for name in ("lr", "initial_lr") if name in group})
            scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
            for name in {"base_lrs", "_last_lr"} & vars(scheduler).keys():
                setattr(scheduler, name, [rate * new / old for rate in getattr(scheduler, name)])

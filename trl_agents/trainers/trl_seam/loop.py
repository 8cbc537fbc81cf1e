"""Adapts `Trainer`'s loop so that a step is one update from a rollout, with any number of micro-batches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from typing_extensions import override

from trl_agents.models.inputs import attention_for_any_shape, evaluation_mode
from trl_agents.objectives.batching import Sample
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.finiteness import check_deepspeed_step, check_gradients, check_loss, check_weights
from trl_agents.trainers.run.progress import RolloutProgress, resize_progress_bars
from trl_agents.trainers.run.screen import MetricsFile, Screen
from trl_agents.trainers.trl_seam.loading import LoadingSeam

_PRINTED_EPISODES = 2


class LoopSeam(LoadingSeam):
    control: TrainerControl

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.progress = RolloutProgress()
        self.screen = Screen(self.progress)
        self.log_completions = False
        self._unlogged: Sequence[Mapping[str, Any]] = ()
        callbacks = self.callback_handler.callbacks
        # It goes second, so that it sees the default flow's decisions and all other callbacks see its changes.
        callbacks.insert(1, self.progress)
        # `Trainer`'s own printer comes after the user's callbacks.
        callbacks[-1:] = [MetricsFile(), self.screen]
        for callback in callbacks:
            # An evaluation before training would make it write to the working directory.
            if isinstance(callback, TensorBoardCallback) and not getattr(callback, "logging_dir", True):
                callback.logging_dir = str(Path(self.args.output_dir, default_logdir()))

    def should_print(self) -> bool:
        """Whether this process prints its progress."""
        return self.screen in self.callback_handler.callbacks and self.is_world_process_zero()

    def shows_bars(self) -> bool:
        return self.should_print() and not self.args.disable_tqdm

    def queue_updates(self, updates: Sequence[Sequence[Sample]]) -> None:
        """Queue a rollout's updates, and re-estimate the length of the run from their number."""
        self.progress.begin_rollout(updates, self.args, self.state)
        resize_progress_bars(self.callback_handler.callbacks, self.state.max_steps)
        self.screen.begin_updates(len(updates), self.shows_bars())

    def accumulate_gradients(self, model: nn.Module, losses: Sequence[Callable[[nn.Module], Tensor]]) -> Tensor:
        """Compute each micro-batch's loss and its backward pass, and return the summed loss."""
        results: list[Tensor] = []
        for loss in losses:
            is_last = len(results) == len(losses) - 1
            # DeepSpeed takes its optimizer step inside `backward` whenever this is set.
            self.accelerator.gradient_state._set_sync_gradients(is_last)
            syncing = nullcontext() if is_last or self.is_deepspeed_enabled else self.accelerator.no_sync(model)
            with syncing, attention_for_any_shape():
                results.append(Trainer.training_step(self, model, loss))
        return torch.stack(results).sum()

    def check_update(self, model: nn.Module, loss: Tensor, terms: Mapping[str, float]) -> None:
        """Raise if the update's loss or gradient is not finite."""
        step = self.state.global_step + 1
        check_loss(float(self.accelerator.reduce(loss, "mean")), terms, step)
        # In fp16 an overflow is routine: the step is skipped, and the loss's scale is lowered.
        if self.accelerator.mixed_precision == "fp16":
            return
        if self.is_deepspeed_enabled:
            check_deepspeed_step(model, step)
        else:
            check_gradients(model, step)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics that the next log line averages."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        self.screen.note(metrics)

    def record_episodes(self, samples: Sequence[Mapping[str, Any]], extras: Mapping[str, Sequence[Any]]) -> None:
        """Have TRL print the `samples` at the next log, and add them and the `extras` to the trackers' tables."""
        samples = [{**one, "extra": {name: extras[name][row] for name in extras}} for row, one in enumerate(samples)]
        earlier = self._unlogged if self.log_completions else ()
        self._unlogged = [*earlier, *samples]
        columns = {name: [one[name] for one in self._unlogged] for name in samples[0]}
        rows = columns.pop("extra")
        self._logs["extra"] = {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain(*rows))}
        self._logs |= {"rewards": {"return": columns.pop("return")}, "advantages": columns.pop("advantage"), **columns}
        self.log_completions = True
        wanted = self.args.num_completions_to_print
        self.num_completions_to_print = _PRINTED_EPISODES if wanted is None else wanted
        Path(self.args.output_dir, "completions").mkdir(exist_ok=True)

    def log_evaluation(self, figures: Mapping[str, float], prefix: str) -> dict[str, float]:
        """Log and print an evaluation, and call the callbacks. Return the metrics under their logged names."""
        metrics = {f"{prefix}_{name}": value for name, value in figures.items()}
        if self.is_in_train and self.args.metric_for_best_model:
            # Schedulers and callbacks that watch this metric need one that the evaluation reports.
            self.args.fill_unset(metric_for_best_model="success_rate" if "success_rate" in figures else "reward")
        # TRL uses the model's train/eval mode to decide whether the training metrics belong in this log line.
        with evaluation_mode(self.model):
            self.log(dict(metrics))
        if self.should_print():
            self.screen.show_evaluation(prefix, figures)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    @override
    def get_train_dataloader(self) -> DataLoader:
        """Return a loader with one empty batch per step. The data comes from rollouts."""
        steps: Any = range(self.progress.plan.most_steps)
        return DataLoader(steps, collate_fn=lambda _: {})

    @override
    def set_initial_training_values(self, args: AgentConfig, dataloader: DataLoader) -> tuple[int, ...]:
        """Present the whole run to `Trainer` as one epoch, which `RolloutProgress` ends when the plan is done."""
        steps = len(dataloader)
        return 1, steps, len(self.train_dataset), steps, args.per_device_train_batch_size, steps, steps

    @override
    def compute_loss(self, model: nn.Module, inputs: Callable[[nn.Module], Tensor], *_: Any, **__: Any) -> Tensor:
        with self.accelerator.autocast():
            return inputs(model)

    @override
    def predict(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{type(self).__name__} has no labels to predict. Call `evaluate(tasks)` to play tasks.")

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self.log_completions = False

    @override
    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    @override
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        check_weights(self.model, self.state.global_step)
        if self.progress.take_finished_epoch():
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        self.progress.hold_until_boundary(self.control)
        super()._maybe_log_save_evaluate(*args, **kwargs)

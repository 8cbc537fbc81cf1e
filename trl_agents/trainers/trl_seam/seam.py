"""Every override of a private method of `GRPOTrainer` and `Trainer`: for the loop, checkpoints and uploads."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerControl
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from transformers.trainer_utils import TrainOutput, rotate_checkpoints
from trl import GRPOTrainer
from trl.models import prepare_deepspeed

from trl_agents._utils.errors import Interrupted
from trl_agents._utils.hardware import is_sharded
from trl_agents._utils.ranks import gather, on_every_rank, on_first_rank, raised_on_every_rank
from trl_agents.models.adapters import add_reference_adapter
from trl_agents.models.inputs import attention_for_any_shape, evaluation_mode
from trl_agents.models.loading import naming_wrong_options
from trl_agents.policy.settings import AGENT_FILE, read_agent_file
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run import files as run_files
from trl_agents.trainers.run.finiteness import check_weights
from trl_agents.trainers.run.progress import RolloutProgress
from trl_agents.trainers.run.screen import MetricsFile, Screen
from trl_agents.trainers.trl_seam import sharding, uploads, weights

logger = logging.getLogger(__name__)

_PRINTED_EPISODES = 2


class GRPOSeam(GRPOTrainer):
    """`GRPOTrainer` with a loop in which a step is one update from a rollout, of any number of micro-batches.

    Attributes:
        best_loaded_at: How long the log was when the best checkpoint took the place of the last weights, if it has.
    """

    method_name: ClassVar[str]
    control: TrainerControl
    best_loaded_at: int | None = None
    _is_set_up = False
    _resumed_from: str | None = None

    def __init__(
        self, model: Any, args: AgentConfig, *others: Any, progress: RolloutProgress, reference: bool, **kwargs: Any
    ) -> None:
        """With `reference`, a frozen copy of the starting model is kept, unless an adapter can be turned off."""
        self._tag_names = ["trl", "trl-agents", self.method_name.lower()]
        if args.hub_token:
            args.hub_token = uploads.Secret(args.hub_token)
        if args.n_gpu > 1:
            logger.warning(
                f"This process uses one of its {args.n_gpu} GPUs. For all, start it with `accelerate launch`."
            )
            args._n_gpu = 1
        if args.deepspeed_plugin and AcceleratorState._shared_state:
            # An earlier trainer, such as a warm start's, has left its own DeepSpeed set-up in force.
            AcceleratorState._reset_state()
            args.deepspeed_plugin.set_deepspeed_weakref()

        # TRL reloads the reference from the model's path, where a model built or changed in memory cannot be found.
        in_memory = not (isinstance(model, str) or kwargs["peft_config"] or is_peft_model(model) or is_sharded(model))
        frozen = weights.frozen_copy(model) if reference and in_memory else None
        # TRL would look for an adapter called "default" to copy.
        has_own_name = not isinstance(model, str) and is_peft_model(model) and model.active_adapter != "default"
        if reference and has_own_name:
            add_reference_adapter(model)
        placement = {"device_map": args.device} if isinstance(model, str) and args.device.type == "cuda" else {}
        stand_ins = {
            # TRL keeps a reference only for a KL term.
            "beta": float(reference and frozen is None and not has_own_name),
            "reward_weights": None,
            # TRL lets vLLM run this many of its batches at once, which should be all of a rank's episodes.
            "steps_per_generation": -(-args.episodes_at_once // args.per_device_train_batch_size),
            # TRL's default would spread the model over all the GPUs that it sees.
            "model_init_kwargs": placement | (args.model_init_kwargs or {}) or None,
        }
        with changed(args, **stand_ins), naming_wrong_options(args.model_init_kwargs or {}):
            super().__init__(model, _rewards_come_from_environments, args, *others, **kwargs)
        self.beta = args.beta
        if frozen is not None and self.is_deepspeed_enabled:
            self.ref_model = prepare_deepspeed(frozen, self.accelerator)
        elif frozen is not None:
            self.ref_model = self.accelerator.prepare_model(frozen, evaluation_mode=True)

        if self.is_fsdp_enabled:
            raise ValueError("FSDP is not supported: ranks play episodes of uneven length. Use DeepSpeed ZeRO-3.")
        if args.gradient_accumulation_steps != 1:
            raise ValueError("Gradient accumulation is derived. Remove it from accelerate's and DeepSpeed's configs.")
        if self.is_deepspeed_enabled:
            deepspeed_config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            sharding.complete_deepspeed_config(deepspeed_config, self.model, args.optim, self.ref_model)
        if args.disable_dropout:
            weights.disable_functional_dropout(self.model)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("`model` has no weights to train. Load an adapter with `is_trainable=True`.")

        self.progress, self._is_set_up = progress, True
        # Second, to see the default flow's decisions and to be seen by all the others.
        self.callback_handler.callbacks.insert(1, progress)
        # `Trainer`'s own printer comes after the user's callbacks.
        self.screen, self.log_completions = Screen(progress), False
        self._unlogged: Sequence[Mapping[str, Any]] = ()
        self.callback_handler.callbacks[-1:] = [MetricsFile(), self.screen]
        for callback in self.callback_handler.callbacks:
            # An evaluation before training would make it write to the working directory.
            if isinstance(callback, TensorBoardCallback) and not getattr(callback, "logging_dir", True):
                callback.logging_dir = str(Path(args.output_dir, default_logdir()))

    # The loop

    def train_from(self, checkpoint: Path | None, **kwargs: Any) -> TrainOutput:
        self._resumed_from, self.best_loaded_at = str(checkpoint) if checkpoint else None, None
        with changed(self.args, eval_on_start=self.args.eval_on_start or self.progress.owes_evaluation):
            return super().train(self._resumed_from, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        """One empty batch for each step. The data comes from rollouts."""
        steps: Any = range(self.progress.plan.most_steps)
        return DataLoader(steps, collate_fn=lambda _: {})

    def set_initial_training_values(self, args: AgentConfig, dataloader: DataLoader) -> tuple[int, ...]:
        """To `Trainer`, the whole run is one epoch, which `RolloutProgress` ends when the plan is done."""
        steps = len(dataloader)
        return 1, steps, len(self.train_dataset), steps, args.per_device_train_batch_size, steps, steps

    def accumulate_gradients(self, model: nn.Module, losses: Sequence[Callable[[nn.Module], Tensor]]) -> Tensor:
        """Compute each micro-batch's loss and its backward pass, and return the summed loss."""
        results: list[Tensor] = []
        for loss in losses:
            last = len(results) == len(losses) - 1
            # DeepSpeed takes its optimizer step inside `backward` whenever this is set.
            self.accelerator.gradient_state._set_sync_gradients(last)
            syncing = nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model)
            with syncing, attention_for_any_shape():
                results.append(Trainer.training_step(self, model, loss))
        return torch.stack(results).sum()

    def compute_loss(self, model: nn.Module, inputs: Callable[[nn.Module], Tensor], *_: Any, **__: Any) -> Tensor:
        with self.accelerator.autocast():
            return inputs(model)

    @contextmanager
    def gathered_model(self) -> Iterator[PreTrainedModel]:
        """The model with its weights in one piece, for as many forward passes as this rank happens to need."""
        gathering: AbstractContextManager = nullcontext()
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            # DeepSpeed has not taken the model over yet, and `Trainer` leaves its placement to DeepSpeed.
            if not getattr(self.model, "is_quantized", False):
                self.model.to(self.accelerator.device)
            if is_sharded(self.model):
                import deepspeed

                gathering = deepspeed.zero.GatheredParameters(list(self.model.parameters()))
        elif is_sharded(self.model):
            gathering = weights.outside_zero3(self.model_wrapped)
        with gathering:
            yield self.model

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics that the next log line averages."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)
        self.screen.note(metrics)

    def record_episodes(self, samples: Sequence[Mapping[str, Any]]) -> None:
        """Have TRL print these with the next log line, and add them to the trackers' tables."""
        self._unlogged = [*(self._unlogged if self.log_completions else ()), *samples]
        columns = {name: [one[name] for one in self._unlogged] for name in samples[0]}
        self._logs |= {"rewards": {"return": columns.pop("return")}, "advantages": columns.pop("advantage"), **columns}
        self.log_completions, wanted = True, self.args.num_completions_to_print
        self.num_completions_to_print = _PRINTED_EPISODES if wanted is None else wanted
        Path(self.args.output_dir, "completions").mkdir(exist_ok=True)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs, start_time)
        self.log_completions = False

    @property
    def is_shown(self) -> bool:
        """Whether this process prints its progress."""
        return self.screen in self.callback_handler.callbacks and self.is_world_process_zero()

    def log_evaluation(self, metrics: Mapping[str, float]) -> None:
        # TRL goes by the model's mode to decide whether the training metrics belong in this line.
        with evaluation_mode(self.model):
            self.log(dict(metrics))

    @property
    def model_tags(self) -> list[str]:
        return self._tag_names

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        check_weights(self.model, self.state.global_step)
        if self.progress.take_finished_epoch():
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        self.progress.hold_until_boundary(self.control)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        """An evaluation that is broken off is owed by the checkpoint, and a resumed run begins with it."""

        def check_best_metric() -> None:
            if (name := self.args.metric_for_best_model) and f"eval_{name.removeprefix('eval_')}" not in metrics:
                raise ValueError(
                    f"`metric_for_best_model` is {name!r}, but evaluation gave only {', '.join(metrics)}."
                )

        made_up = self.progress.owes_evaluation
        self.progress.owes_evaluation = True
        with self.checkpoint_on_a_stop():
            metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler and not made_up)
            on_every_rank(check_best_metric)
        self.progress.owes_evaluation = False
        if made_up and self._determine_best_metric(metrics, trial):
            self.state.best_model_checkpoint = self._resumed_from
        return metrics

    # Checkpoints

    def save_run_state(self, checkpoint: Path) -> None:
        """Write what the run needs beside `Trainer`'s own files."""

    def on_saving_ranks(self, write: Callable[..., None], *args: Any) -> None:
        """Write files on the rank that saves, or on each node's. The others wait, and share any error."""
        on_every_rank(lambda: write(*args) if self.args.should_save else None)

    def save_locally(self, output_dir: str | None = None) -> None:
        """`save_model` without the upload."""
        self.save_model(output_dir, _internal_call=True)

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

    def ensure_checkpoint(self, **settings: Any) -> tuple[Path, bool]:
        """Return the checkpoint of the present step, and whether it had to be written, under these `settings`."""
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if is_new := not on_first_rank(lambda: run_files.is_whole(folder)):
            with changed(self.args, save_only_model=False, **settings):
                self._save_checkpoint(self.model_wrapped, None)
        return folder, is_new

    def _checkpoint_now(self) -> None:
        # Once the best model has been loaded, the run is over, and these are not the weights of this step.
        if not self.state.global_step or self.best_loaded_at is not None:
            return
        folder, output_dir = self.ensure_checkpoint()[0], self.args.output_dir
        if self.is_world_process_zero():
            logger.warning(
                f"The run stops at {folder}. To go on, set `resume_from_checkpoint` to True and `output_dir` to "
                f"{output_dir}."
            )

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """It is marked incomplete until every rank is done. Only then is it uploaded, or an older one deleted."""
        args, run_dir = self.args, self._get_output_dir(trial)
        folder = Path(run_dir, f"checkpoint-{self.state.global_step}")
        self.on_saving_ranks(run_files.mark_incomplete, folder)
        with changed(args, save_total_limit=None, push_to_hub=False), run_files.naming_write_errors(folder):
            Trainer._save_checkpoint(self, model, trial)
            self.accelerator.wait_for_everyone()
            self.on_saving_ranks(self.save_run_state, folder)
        position = self.progress.position(self.state.global_step)
        self.on_saving_ranks(run_files.finish_checkpoint, folder, position)
        if args.push_to_hub and self.is_world_process_zero():
            # Remaining updates hold prompts and replies, so of such a checkpoint only the model is uploaded.
            strategy = "every_save" if position.pending and args.hub_strategy != "end" else args.hub_strategy
            with uploads.surviving_upload_errors(), changed(args, hub_strategy=strategy):
                self._push_from_checkpoint(str(folder))
        if args.should_save:
            rotate_checkpoints(run_dir, args.save_total_limit, self.state.best_model_checkpoint)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint names its best model by a path, which is another run's, or gone, once the folder is copied."""
        noisy = logging.getLogger(Trainer.__module__)
        noisy.addFilter(quiet := lambda record: "recorded in the resumed state" not in record.getMessage())
        try:
            result = super()._init_training_state(*args, **kwargs)
        finally:
            noisy.removeFilter(quiet)
        if (state := self.state).best_global_step and self._resumed_from:
            best = Path(self._resumed_from).with_name(f"checkpoint-{state.best_global_step}")
            state.best_model_checkpoint = str(best) if run_files.is_whole(best) else None
            if not state.best_model_checkpoint:
                logger.warning(f"The best model so far, {best}, is gone. The best of those to come takes its place.")
                state.best_metric = state.best_global_step = None
        return result

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.best_loaded_at = len(self.state.log_history)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """A tied weight is saved under one of its names, and is not missing under the others."""
        missing, named = load_result.missing_keys, dict(self.model.named_parameters(remove_duplicate=False))
        loaded = {weight for name, weight in named.items() if name not in missing}
        missing = [name for name in missing if named.get(name) not in loaded]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Their states hold the old learning rate, which would silently win over a new one."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and run_files.has_optimizer_state(Path(checkpoint)):
            old = read_agent_file(Path(checkpoint, AGENT_FILE))["settings"]["learning_rate"]
            if old and old != self.args.learning_rate:
                weights.change_learning_rate(self.optimizer, self.lr_scheduler, old, self.args.learning_rate)

    # Uploads

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Before training, a refusal is worth stopping for. An outage is not: the first upload tries again."""
        self.push_in_progress = None
        try:
            super().init_hf_repo(*args, **kwargs)
        except Exception as error:
            if self._is_set_up or uploads.is_refusal(error):
                raise
            uploads.warn_of_failed_upload(error)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its tokenizer and its card, with `Trainer`'s arguments. Rollouts stay on this machine."""
        # Saving can take all ranks, so none may leave before it for lack of a repository.
        on_every_rank(lambda: self._make_repository(kwargs.get("token"), kwargs.get("private")))
        with changed(self.args, output_dir=uploads.staging_folder(self.args.output_dir)):
            self._finish_current_push()
            return super().push_to_hub(*args, **kwargs)

    def _make_repository(self, token: str | None = None, private: bool | None = None) -> None:
        if self.hub_model_id is None:
            with changed(self.args, hub_private_repo=self.args.hub_private_repo if private is None else private):
                self.init_hf_repo(token=token)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if self.args.hub_strategy == "end" or (busy and not self.args.hub_always_push):
            return
        # An upload reads its files as it goes, so they must not change under it.
        self._finish_current_push()
        self._make_repository()
        with changed(self.args, output_dir=uploads.staging_folder(self.args.output_dir)):
            self.create_model_card()
            shutil.copy(Path(checkpoint_folder, AGENT_FILE), self.args.output_dir)
            super()._push_from_checkpoint(checkpoint_folder)
        for job in getattr(self.push_in_progress, "jobs", ()):
            job.add_done_callback(uploads.report_upload)


@contextmanager
def changed(args: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)


def _rewards_come_from_environments(**_: Any) -> list[float]:
    """`GRPOTrainer` insists on a reward function. Nothing calls it."""
    raise AssertionError("agent trainers take their rewards from environments")

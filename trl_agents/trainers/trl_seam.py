"""The one module that touches the private parts of TRL's `GRPOTrainer` and of transformers' `Trainer`.

`GRPOTrainer` keeps what it does well: loading models, PEFT, the reference model, distributed set-up, logging,
checkpoints and the Hub. Its batching assumes one completion for each prompt, so that part is bypassed.
"""

import copy
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerControl
from transformers.trainer_utils import rotate_checkpoints
from trl import GRPOTrainer
from trl.models import prepare_deepspeed, unwrap_model_for_generation
from trl.trainer.utils import add_fused_lm_head, use_adapter

from trl_agents.episodes import Query
from trl_agents.hardware import is_sharded
from trl_agents.policy.model_inputs import attention_for_any_shape
from trl_agents.policy.scoring import Scores, by_query
from trl_agents.policy.settings import AGENT_FILE
from trl_agents.ranks import on_every_rank
from trl_agents.trainers import run_files
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.batching import MicroBatch
from trl_agents.trainers.plan import RunPlan
from trl_agents.trainers.progress import RolloutProgress

logger = logging.getLogger(__name__)


class GRPOSeam(GRPOTrainer):
    """`GRPOTrainer` with a loop in which a step is one update from a rollout, of any number of micro-batches."""

    # For the model card.
    method_name: ClassVar[str]
    paper: ClassVar[dict[str, str]]

    control: TrainerControl
    # How long the log was when the best checkpoint took the place of the last weights, if it has.
    best_loaded_at: int | None = None

    def __init__(self, model: Any, args: AgentConfig, train_dataset: Any, **kwargs: Any) -> None:
        self._tag_names = ["trl", "trl-agents", self.method_name.lower()]
        if args.n_gpu > 1:
            logger.warning(
                f"This process uses one of its {args.n_gpu} GPUs. For all, start it with `accelerate launch`."
            )
            args._n_gpu = 1
        if args.hub_token:
            args.hub_token = _Secret(args.hub_token)
        self._whole: PreTrainedModel | None = None

        # TRL reloads the reference from the model's path, where a model built or changed in memory cannot be found.
        beta, reference = args.beta, None
        full_training = not (isinstance(model, str) or kwargs["peft_config"] or is_peft_model(model))
        if beta and full_training and not is_sharded(model):
            reference, args.beta = _frozen_copy(model), 0.0
        # TRL lets vLLM run this many of its batches at once, which should be all of a rank's episodes.
        args.steps_per_generation = -(-args.episodes_at_once // args.per_device_train_batch_size)
        # TRL builds its temperature into the model's output layer. In "choose", tokens are scored at 1.
        temperature = args.temperature if args.action_mode == "generate" else 1.0
        try:
            with _changed(args, temperature=temperature):
                super().__init__(model, _rewards_come_from_environments, args, train_dataset, **kwargs)
        finally:
            args.beta = self.beta = beta
            args.steps_per_generation = None
        if reference is not None:
            add_fused_lm_head(reference, temperature)
            if self.is_deepspeed_enabled:
                self.ref_model = prepare_deepspeed(reference, self.accelerator)
            else:
                self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)

        if self.is_fsdp_enabled:
            raise ValueError("FSDP is not supported: ranks play episodes of uneven length. Use DeepSpeed ZeRO-3.")
        if args.gradient_accumulation_steps != 1:
            raise ValueError("Gradient accumulation is derived. Remove it from accelerate's and DeepSpeed's configs.")
        if self.is_deepspeed_enabled and not args.optim.startswith("adamw"):
            # With offload, accelerate would put DeepSpeed's Adam in the place of any optimizer, without a word.
            self.accelerator.state.deepspeed_plugin.deepspeed_config.setdefault("zero_force_ds_cpu_optimizer", False)
        if args.disable_dropout:
            _disable_functional_dropout(self.model)

        self.progress = RolloutProgress(RunPlan(args, len(train_dataset)))
        # Second, to see the default flow's decisions and to be seen by all the others.
        self.callback_handler.callbacks.insert(1, self.progress)

    def get_train_dataloader(self) -> DataLoader:
        """One empty batch for each step. The data comes from rollouts."""
        steps: Any = range(self.progress.plan.most_steps)
        return DataLoader(steps, collate_fn=lambda _: {})

    def set_initial_training_values(self, args: AgentConfig, dataloader: DataLoader) -> tuple[int, ...]:
        """To `Trainer`, the whole run is one epoch, which `RolloutProgress` ends when the plan is done."""
        steps = len(dataloader)
        return 1, steps, len(self.train_dataset), steps, args.per_device_train_batch_size, steps, steps

    def accumulate_gradients(self, model: nn.Module, batches: list[MicroBatch]) -> Tensor:
        """Run `compute_loss` and its backward pass on each micro-batch, and return the summed loss."""
        losses: list[Tensor] = []
        for batch in batches:
            last = len(losses) == len(batches) - 1
            # DeepSpeed takes its optimizer step inside `backward` whenever this is set.
            self.accelerator.gradient_state._set_sync_gradients(last)
            syncing = nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model)
            with syncing, attention_for_any_shape():
                losses.append(Trainer.training_step(self, model, batch))
        return torch.stack(losses).sum()

    def stock_scores(self, model: nn.Module, queries: Sequence[Query], with_entropy: bool) -> list[Scores]:
        """TRL's own scoring, with a padded row for each reply."""
        spans = [(len(query.prompt), query.prompt + reply) for query in queries for reply in query.replies]
        # Padded on the right, because TRL passes no positions.
        ids = pad_sequence([torch.tensor(row) for _, row in spans], True, -1).to(self.accelerator.device)
        first = min(start for start, _ in spans)
        tables = self._get_per_token_logps_and_entropies(
            model, ids.clamp(min=0), (ids >= 0).long(), ids.shape[1] - first, compute_entropy=with_entropy
        )

        def replies(table: Tensor) -> Tensor:
            return torch.cat([table[i, start - first : len(row) - first] for i, (start, row) in enumerate(spans)])

        return by_query(queries, replies(tables[0]), replies(tables[1]) if with_entropy else None)

    def tag_model(self, tag: str) -> None:
        """Add a tag to the model card."""
        self._tag_names = [*self._tag_names, tag]

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics that the next log line averages."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def log_evaluation(self, metrics: Mapping[str, float]) -> None:
        # TRL goes by the model's mode to decide whether the training metrics belong in this line.
        with _evaluation_mode(self.model):
            self.log(dict(metrics))

    @property
    def model_tags(self) -> list[str]:
        return self._tag_names

    @contextmanager
    def whole_model(self) -> Iterator[PreTrainedModel]:
        """The model, for as many forward passes as this rank happens to need. Nested uses gather its weights once."""
        if self._whole is not None:
            yield self._whole
            return
        whole: AbstractContextManager = nullcontext()
        if self.is_deepspeed_enabled and self.model_wrapped is self.model:
            # DeepSpeed has not taken the model over yet, and `Trainer` leaves its placement to DeepSpeed.
            if not getattr(self.model, "is_quantized", False):
                self.model.to(self.accelerator.device)
            if is_sharded(self.model):
                import deepspeed

                whole = deepspeed.zero.GatheredParameters(list(self.model.parameters()))
        elif is_sharded(self.model):
            whole = _outside_zero3(self.model_wrapped, self.accelerator, self.args.gradient_checkpointing_kwargs)
        with whole:
            self._whole = self.model
            try:
                yield self.model
            finally:
                self._whole = None

    @contextmanager
    def acting_model(self) -> Iterator[PreTrainedModel]:
        """The whole model, in evaluation mode and without gradients."""
        with (
            self.whole_model() as model,
            _evaluation_mode(model),
            torch.no_grad(),
            self.accelerator.autocast(),
            attention_for_any_shape(),
        ):
            yield model

    @contextmanager
    def reference_model(self) -> Iterator[nn.Module]:
        """The policy that training started from."""
        with torch.no_grad():
            if self.ref_model is not None:
                self.ref_model.eval()
                yield self.ref_model
            else:
                with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
                    yield self.model

    def on_saving_ranks(self, write: Callable[..., None], *args: Any) -> None:
        """Write files on the rank that saves, or on each node's. The others wait, and share any error."""
        on_every_rank(lambda: write(*args) if self.args.should_save else None)

    def save_locally(self, output_dir: str | None = None) -> None:
        """`save_model` without the upload."""
        self.save_model(output_dir, _internal_call=True)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """It is marked incomplete until every rank is done. Only then is it uploaded, or an older one deleted."""
        args, run_dir = self.args, self._get_output_dir(trial)
        folder = Path(run_dir, f"checkpoint-{self.state.global_step}")
        self.on_saving_ranks(run_files.begin_checkpoint, folder)
        with _changed(args, save_total_limit=None, push_to_hub=False):
            Trainer._save_checkpoint(self, model, trial)
        self.accelerator.wait_for_everyone()
        position = self.progress.position(self.state.global_step)
        self.on_saving_ranks(run_files.finish_checkpoint, folder, position)
        if args.push_to_hub and self.is_world_process_zero():
            # Remaining updates hold prompts and replies, so of such a checkpoint only the model is uploaded.
            strategy = "every_save" if position.pending and args.hub_strategy != "end" else args.hub_strategy
            with surviving_upload_errors(), _changed(args, hub_strategy=strategy):
                self._push_from_checkpoint(str(folder))
        if args.should_save:
            rotate_checkpoints(run_dir, args.save_total_limit, self.state.best_model_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.best_loaded_at = len(self.state.log_history)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Before training, a refusal is worth stopping for. An outage is not: the first upload tries again."""
        self.push_in_progress = None
        try:
            super().init_hf_repo(*args, **kwargs)
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            refused = isinstance(error, ValueError) or (status < 500 and status != 429)
            if refused or hasattr(self, "progress"):
                raise
            warn_of_failed_upload(error)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its tokenizer and its card. Rollouts stay on this machine."""
        # Saving can take all ranks, so none may leave before it for lack of a repository.
        on_every_rank(lambda: self._make_repository(kwargs.get("token"), kwargs.get("private")))
        with self._uploading_only_the_model():
            self._finish_current_push()
            return super().push_to_hub(*args, **kwargs)

    def _make_repository(self, token: str | None = None, private: bool | None = None) -> None:
        if self.hub_model_id is None:
            with _changed(self.args, hub_private_repo=self.args.hub_private_repo if private is None else private):
                self.init_hf_repo(token=token)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if self.args.hub_strategy == "end" or (busy and not self.args.hub_always_push):
            return
        # An upload reads its files as it goes, so they must not change under it.
        self._finish_current_push()
        self._make_repository()
        with self._uploading_only_the_model():
            self.create_model_card()
            shutil.copy(Path(checkpoint_folder, AGENT_FILE), self.args.output_dir)
            super()._push_from_checkpoint(checkpoint_folder)
        for job in getattr(self.push_in_progress, "jobs", ()):
            job.add_done_callback(_report_upload)

    @contextmanager
    def _uploading_only_the_model(self) -> Iterator[None]:
        """`Trainer` saves to its output folder and uploads all of it. Lend it one with nothing else in it."""
        output_dir = self.args.output_dir
        # The folder's name is the repository's default name.
        staging = Path(output_dir, "_hub", Path(output_dir).absolute().name)
        staging.mkdir(parents=True, exist_ok=True)
        with _changed(self.args, output_dir=str(staging)):
            yield

    def _prepare_inputs(self, inputs: MicroBatch) -> MicroBatch:
        return inputs

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.progress.take_finished_epoch():
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        self.progress.hold_until_boundary(self.control)
        super()._maybe_log_save_evaluate(*args, **kwargs)


class _Secret(str):
    """`Trainer` pickles its arguments into every checkpoint, and uploads them. This is pickled as None."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "_Secret":
        return self


def _report_upload(job: Future) -> None:
    with surviving_upload_errors():
        job.result()


def warn_of_failed_upload(error: BaseException) -> None:
    logger.warning(f"An upload to the Hub failed, and the model is saved only here. {type(error).__name__}: {error}")


@contextmanager
def surviving_upload_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors and its HTTP library's have no common base.
        warn_of_failed_upload(error)


@contextmanager
def _changed(args: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)


@contextmanager
def _outside_zero3(engine: Any, accelerator: Any, checkpointing: Any) -> Iterator[None]:
    """TRL gathers the weights and lifts DeepSpeed's hooks, but for one that makes ranks meet at a forward pass."""
    hooks, key = engine.module._forward_pre_hooks, engine.optimizer.parameter_offload.fwd_pre_hook.id
    with unwrap_model_for_generation(engine, accelerator, gradient_checkpointing_kwargs=checkpointing):
        hook = hooks.pop(key)
        try:
            yield
        finally:
            hooks[key] = hook


@contextmanager
def _evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def _frozen_copy(model: nn.Module) -> nn.Module:
    clone = copy.deepcopy(model).requires_grad_(False)
    # TRL and accelerate patch `forward` with closures over the original, which the copy would go on calling.
    for module in clone.modules():
        vars(module).pop("_original_forward", None)
        if not hasattr(module, "_hf_hook") or module is clone:
            vars(module).pop("forward", None)
    return clone


def _disable_functional_dropout(model: nn.Module) -> None:
    """TRL turns off `nn.Dropout` modules. Many models keep a rate in a plain attribute instead."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)


def _rewards_come_from_environments(**_: Any) -> list[float]:
    """`GRPOTrainer` insists on a reward function. Nothing calls it."""
    raise AssertionError("agent trainers take their rewards from environments")

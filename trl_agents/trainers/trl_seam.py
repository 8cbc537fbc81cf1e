"""The one module that touches the private parts of TRL's `GRPOTrainer` and of transformers' `Trainer`.

`GRPOTrainer` keeps what it does well: loading models, PEFT, the reference model, distributed set-up, logging,
checkpoints and the Hub. Its batching assumes one completion for each prompt, so that part is bypassed.
"""

import copy
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainerControl
from transformers.integrations import is_deepspeed_zero3_enabled
from trl import GRPOTrainer
from trl.models import prepare_deepspeed, unwrap_model_for_generation
from trl.trainer.utils import use_adapter

from trl_agents.policy.model_inputs import attention_for_any_shape
from trl_agents.policy.settings import AGENT_FILE
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.batching import MicroBatch
from trl_agents.trainers.plan import RunPlan
from trl_agents.trainers.progress import RolloutProgress


class GRPOSeam(GRPOTrainer):
    """`GRPOTrainer` with a loop in which a step is one update from a rollout, of any number of micro-batches."""

    # For the model card.
    method_name: ClassVar[str]
    paper: ClassVar[dict[str, str]]

    control: TrainerControl

    def __init__(self, model: Any, args: AgentConfig, train_dataset: Any, **kwargs: Any) -> None:
        self._name, self._paper = self.method_name, self.paper
        self._tag_names = ["trl", "trl-agents", self.method_name.lower()]

        # TRL reloads the reference from the model's path, where a model built or changed in memory cannot be found.
        beta, reference = args.beta, None
        full_training = not (isinstance(model, str) or kwargs["peft_config"] or is_peft_model(model))
        if beta and full_training and not is_deepspeed_zero3_enabled():
            reference, args.beta = _frozen_copy(model), 0.0
        try:
            super().__init__(model, _rewards_come_from_environments, args, train_dataset, **kwargs)
        finally:
            args.beta = self.beta = beta
        if reference is not None:
            if self.is_deepspeed_enabled:
                self.ref_model = prepare_deepspeed(reference, self.accelerator)
            else:
                self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)

        if self.is_fsdp_enabled:
            raise ValueError("FSDP is not supported: ranks play episodes of uneven length. Launch without it.")
        if args.gradient_accumulation_steps != 1:
            raise ValueError("Gradient accumulation is derived. Remove it from accelerate's and DeepSpeed's configs.")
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

    @contextmanager
    def acting_model(self) -> Iterator[PreTrainedModel]:
        """The model, whole and in evaluation mode, for as many forward passes as this rank happens to need."""
        sharded = self.is_deepspeed_enabled and is_deepspeed_zero3_enabled() and self.model_wrapped is not self.model
        # Only where it is needed: with activation checkpointing on, each use leaves a hook behind.
        whole: AbstractContextManager = (
            unwrap_model_for_generation(self.model_wrapped, self.accelerator) if sharded else nullcontext(self.model)
        )
        with (
            _evaluation_mode(self.model),
            whole as model,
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
                yield self.ref_model.eval()
            else:
                with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
                    yield self.model

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Upload the model, its tokenizer and its card. Rollouts stay on this machine."""
        with self._uploading_only_the_model():
            return super().push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with self._uploading_only_the_model():
            self.create_model_card(model_name=self.hub_model_id.split("/")[-1] if self.hub_model_id else None)
            if self.args.should_save:
                shutil.copy(Path(checkpoint_folder, AGENT_FILE), self.args.output_dir)
            super()._push_from_checkpoint(checkpoint_folder)

    @contextmanager
    def _uploading_only_the_model(self) -> Iterator[None]:
        """`Trainer` saves to its output folder and uploads all of it. Lend it one with nothing else in it."""
        output_dir = self.args.output_dir
        # The folder's name is the repository's default name.
        staging = Path(output_dir, "_hub", Path(output_dir).absolute().name)
        staging.mkdir(parents=True, exist_ok=True)
        self.args.output_dir = str(staging)
        try:
            yield
        finally:
            self.args.output_dir = output_dir

    def _prepare_inputs(self, inputs: MicroBatch) -> MicroBatch:
        return inputs

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.progress.take_finished_epoch():
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        self.progress.hold_until_boundary(self.control)
        super()._maybe_log_save_evaluate(*args, **kwargs)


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

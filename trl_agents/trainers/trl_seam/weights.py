"""Forward passes outside an update, wherever DeepSpeed has put the weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import use_adapter

from trl_agents._utils.hardware import is_sharded
from trl_agents.models.inputs import attention_for_any_shape
from trl_agents.trainers.trl_seam.loop import LoopSeam, evaluation_mode


class WeightsSeam(LoopSeam):
    _whole: PreTrainedModel | None = None

    @contextmanager
    def gathered_model(self) -> Iterator[PreTrainedModel]:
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
            self.gathered_model() as model,
            evaluation_mode(model),
            torch.no_grad(),
            self.accelerator.autocast(),
            attention_for_any_shape(),
        ):
            yield model

    @contextmanager
    def reference_model(self) -> Iterator[nn.Module]:
        """The policy that training started from."""
        with torch.no_grad(), self.accelerator.autocast(), attention_for_any_shape():
            if self.ref_model is not None:
                self.ref_model.eval()
                yield self.ref_model
            else:
                with use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None):
                    yield self.model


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

"""`GRPOTrainer`'s set-up, with the reference model, the precision and the DeepSpeed config that episodes need."""

import copy
import logging
import math
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate.state import AcceleratorState
from accelerate.utils import is_peft_model
from transformers import PreTrainedModel
from trl import GRPOTrainer
from trl.models import prepare_deepspeed

from trl_agents._utils.hardware import is_sharded
from trl_agents.models.adapters import add_reference_adapter
from trl_agents.models.freezing import train_in_float32
from trl_agents.models.head import transformers_model
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.trl_seam import sharding, weights

logger = logging.getLogger(__name__)

_CLAIM = "_trl_agents_last_changed_by"


class LoadingSeam(GRPOTrainer):
    """Loads the model and sets up the accelerator.

    With `needs_reference`, it keeps a frozen copy of the starting model, unless disabling an adapter gives that model.
    """

    def __init__(
        self, model: Any, args: AgentConfig, *, needs_reference: bool, peft_config: Any, **kwargs: Any
    ) -> None:
        if args.n_gpu > 1:
            logger.warning(
                f"This process uses one of its {args.n_gpu} GPUs. For all, start it with `accelerate launch`."
            )
            args._n_gpu = 1
        if args.deepspeed_plugin and AcceleratorState._shared_state:
            # An earlier trainer, such as a warm start's, has left its own DeepSpeed set-up in force.
            AcceleratorState._reset_state()
            args.deepspeed_plugin.set_deepspeed_weakref()

        is_loaded = not isinstance(model, str)
        frozen = None
        trl_keeps_reference = needs_reference
        if needs_reference and is_loaded and is_peft_model(model) and model.active_adapter != "default":
            # TRL would look for an adapter called "default" to copy.
            add_reference_adapter(model)
            trl_keeps_reference = False
        elif needs_reference and is_loaded and not (peft_config or is_peft_model(model) or is_sharded(model)):
            # TRL reloads the reference from the model's path, which would miss changes made in memory.
            frozen = weights.frozen_copy(model)
            trl_keeps_reference = False
        # TRL's default would spread the model over all the GPUs that it sees.
        placement = {"device_map": args.device} if not is_loaded and args.device.type == "cuda" else {}
        model_init_kwargs = placement | (args.model_init_kwargs or {})
        with overriding(
            args,
            # TRL keeps a reference only for a KL term.
            beta=float(trl_keeps_reference),
            reward_weights=None,
            # TRL lets vLLM run this many of its batches at once, which should be all of a rank's episodes.
            steps_per_generation=math.ceil(args.episodes_at_once / args.per_device_train_batch_size),
            model_init_kwargs=model_init_kwargs or None,
        ):
            # PEFT writes the model's name and layers into its config.
            super().__init__(model, _no_reward_function, args, peft_config=copy.deepcopy(peft_config), **kwargs)
        self.beta = args.beta
        if frozen is not None and self.is_deepspeed_enabled:
            self.ref_model = prepare_deepspeed(frozen, self.accelerator)
        elif frozen is not None:
            self.ref_model = self.accelerator.prepare_model(frozen, evaluation_mode=True)

        if self.is_fsdp_enabled:
            raise ValueError("FSDP is not supported: ranks play episodes of uneven length. Use DeepSpeed ZeRO-3.")
        if args.gradient_accumulation_steps != 1:
            raise ValueError("Gradient accumulation is derived. Remove it from accelerate's and DeepSpeed's configs.")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("`model` has no weights to train. Load an adapter with `is_trainable=True`.")
        self._claim = getattr(self.model, _CLAIM, None)
        if peft_config:
            # The adapter has been added to the model in place.
            self.take_the_model()
        if args.disable_dropout:
            weights.disable_functional_dropout(self.model)
        if self.is_deepspeed_enabled:
            # DeepSpeed keeps float32 copies of what it trains.
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            sharding.complete_deepspeed_config(
                config, self.model, args.optim, self.ref_model, args.gradient_checkpointing
            )
        else:
            train_in_float32(self.model, self.ref_model, autocasts=self.accelerator.native_amp)

    def take_the_model(self) -> None:
        """Mark the model as changed by this trainer. An earlier trainer, such as a warm start's, may share it."""
        self._claim = uuid.uuid4().hex
        setattr(transformers_model(self.model), _CLAIM, self._claim)

    def has_lost_the_model(self) -> bool:
        """Whether another trainer has changed the model since this trainer was created or last changed it."""
        return getattr(self.model, _CLAIM, None) != self._claim

    def pass_learning_rate_to_deepspeed(self) -> None:
        """Write the chosen learning rate to DeepSpeed's config, where transformers resolved "auto" too early."""
        if not self.is_deepspeed_enabled or self.args.is_given("learning_rate"):
            return
        config = self.accelerator.state.deepspeed_plugin.deepspeed_config
        for part, name in (("optimizer", "lr"), ("scheduler", "warmup_max_lr")):
            if name in config.get(part, {}).get("params", {}):
                config[part]["params"][name] = self.args.learning_rate

    @contextmanager
    def gathered_model(self) -> Iterator[PreTrainedModel]:
        """Yield the model with its weights gathered, for as many forward passes as this rank needs."""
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


@contextmanager
def overriding(args: AgentConfig, **values: Any) -> Iterator[None]:
    """Temporarily override settings in the trainer's copy, for a parent method that only reads `self.args`."""
    before = {name: getattr(args, name) for name in values}
    args.__dict__.update(values)
    try:
        yield
    finally:
        args.__dict__.update(before)


def _no_reward_function(**_: Any) -> list[float]:
    """Stand in for the reward function that `GRPOTrainer` requires. Nothing calls it."""
    raise AssertionError("agent trainers take their rewards from environments")

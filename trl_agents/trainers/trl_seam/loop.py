"""Setting `GRPOTrainer` up, and running its loop on rollouts."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl
from trl import GRPOTrainer
from trl.models import prepare_deepspeed
from trl.trainer.utils import add_fused_lm_head

from trl_agents._utils.hardware import is_sharded
from trl_agents.episodes import Query
from trl_agents.models.inputs import attention_for_any_shape
from trl_agents.models.loading import naming_wrong_options
from trl_agents.models.scoring import Scores, by_query
from trl_agents.objectives.batching import MicroBatch
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.finiteness import check_weights
from trl_agents.trainers.run.plan import RunPlan
from trl_agents.trainers.run.progress import RolloutProgress

logger = logging.getLogger(__name__)


class LoopSeam(GRPOTrainer):
    """`GRPOTrainer` with a loop in which a step is one update from a rollout, of any number of micro-batches."""

    # For the model card.
    method_name: ClassVar[str]
    paper: ClassVar[dict[str, str]]

    # The steps of the longest episode, if that is not bounded by `max_episode_steps`.
    longest_episode = 0

    control: TrainerControl

    def __init__(self, model: Any, args: AgentConfig, train_dataset: Any, **kwargs: Any) -> None:
        self._tag_names = ["trl", "trl-agents", self.method_name.lower()]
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
        beta, reference = args.beta, None
        full_training = not (isinstance(model, str) or kwargs["peft_config"] or is_peft_model(model))
        # TRL keeps a reference only for a KL term.
        args.beta = beta or float(args.needs_reference)
        if args.beta and full_training and not is_sharded(model):
            reference, args.beta = _frozen_copy(model), 0.0
        # TRL lets vLLM run this many of its batches at once, which should be all of a rank's episodes.
        args.steps_per_generation = -(-args.episodes_at_once // args.per_device_train_batch_size)
        # TRL builds its temperature into the model's output layer.
        temperature = args.token_temperature
        try:
            with changed(args, temperature=temperature), naming_wrong_options(args.model_init_kwargs or {}):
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

        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("`model` has no weights to train. Load an adapter with `is_trainable=True`.")

        self.progress = RolloutProgress(RunPlan(args, len(train_dataset), self.longest_episode))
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

    def reset_entropy_control(self) -> None:
        self.use_adaptive_entropy, self.entropy_coef = bool(self.args.use_adaptive_entropy), self.args.entropy_coef
        self._last_world_entropy = math.inf

    @property
    def entropy_weight(self) -> float:
        """Of the entropy bonus in this update. TRL's controller gives none while the entropy is above its target."""
        if not self.use_adaptive_entropy:
            return self.args.entropy_coef
        return self.entropy_coef if self._last_world_entropy <= self.args.entropy_target else 0.0

    def control_entropy(self, entropy: float) -> None:
        """TRL's rule, on TRL's state. Its own code for it lies inside the loss that is bypassed."""
        args, self._last_world_entropy = self.args, entropy
        if entropy <= args.entropy_target:
            self.entropy_coef = min(self.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            self.entropy_coef = max(self.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)

    def tag_model(self, tag: str) -> None:
        """Add a tag to the model card."""
        self._tag_names = [*self._tag_names, tag]

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to the metrics that the next log line averages."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def log_evaluation(self, metrics: Mapping[str, float]) -> None:
        # TRL goes by the model's mode to decide whether the training metrics belong in this line.
        with evaluation_mode(self.model):
            self.log(dict(metrics))

    @property
    def model_tags(self) -> list[str]:
        return self._tag_names

    def _prepare_inputs(self, inputs: MicroBatch) -> MicroBatch:
        return inputs

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        check_weights(self.model, self.state.global_step)
        if self.progress.take_finished_epoch():
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        self.progress.hold_until_boundary(self.control)
        super()._maybe_log_save_evaluate(*args, **kwargs)


@contextmanager
def changed(args: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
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

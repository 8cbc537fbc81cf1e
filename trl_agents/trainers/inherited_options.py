"""Which options of `GRPOConfig` the agent trainers honour. The others are refused by name, never ignored."""

from collections.abc import Collection
from dataclasses import MISSING, Field, fields
from typing import Any

from transformers import TrainingArguments
from trl import GRPOConfig

from trl_agents.trainers.base_config import BaseConfig

_ENTROPY = (
    *("entropy_coef", "entropy_coef_delta", "entropy_coef_max", "entropy_coef_min"),
    *("entropy_target", "use_adaptive_entropy"),
)
POLICY_GRADIENT_OPTIONS = (
    *("beta", "delta", "epsilon", "epsilon_high", "scale_rewards", "use_bias_correction_kl"),
    *_ENTROPY,
)
# Of the options that TRL adds, only these are let through, so that one added by a later release is refused too.
_HONOURED = {
    *POLICY_GRADIENT_OPTIONS,
    "chat_template_kwargs",
    "disable_dropout",
    "log_completions",
    "log_unique_prompts",
    "max_completion_length",
    "model_init_kwargs",
    "num_completions_to_print",
    "num_generations",
    "num_generations_eval",
    "num_iterations",
    "reward_weights",
    "shuffle_dataset",
    "temperature",
    "trust_remote_code",
    "use_vllm",
}
# These are honoured too, in the `vllm_mode` that they belong to.
_IMPORTANCE = {f"vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")}
_WITH_VLLM = {
    "colocate": {
        *_IMPORTANCE,
        *(f"vllm_{name}" for name in ("mode", "model_impl", "enable_sleep_mode", "gpu_memory_utilization")),
        *(f"vllm_{name}" for name in ("max_model_length", "tensor_parallel_size")),
    },
    "server": {
        *_IMPORTANCE,
        *(f"vllm_{name}" for name in ("mode", "group_port")),
        *(f"vllm_server_{name}" for name in ("base_url", "host", "port", "timeout")),
    },
}

# Options of `TrainingArguments` that mean nothing here, and TRL's for which there is better advice than the default.
_REFUSED = {
    "Batch sizes are derived: set `tasks_per_rollout`, and `updates_per_rollout` or `samples_per_update`.": (
        "gradient_accumulation_steps generation_batch_size steps_per_generation auto_find_batch_size"
    ),
    "Tasks are read straight from the dataset, with no data loader.": (
        "dataloader_drop_last dataloader_num_workers dataloader_persistent_workers dataloader_prefetch_factor"
        " dataloader_multiprocessing_context dataloader_in_order train_sampling_strategy length_column_name"
        " ignore_data_skip remove_unused_columns"
    ),
    "Evaluation plays episodes and collects no logits.": (
        "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps"
        " include_for_metrics batch_eval_metrics bf16_full_eval fp16_full_eval"
    ),
    "The loss is the policy's own, averaged over a whole update on all ranks.": (
        "loss_type label_smoothing_factor label_names neftune_noise_alpha average_tokens_across_devices"
    ),
    "Replies are sampled from the distribution that is trained, shaped by `temperature` alone. Evaluation has "
    "`eval_top_p` and `eval_top_k`.": ("top_p top_k min_p repetition_penalty generation_kwargs"),
    "Prompts and replies are saved in the output folder's `rollouts/`.": "log_completions_hub_repo",
    "See `prompts/mean_length` and `completions/mean_length` in the logs.": "include_num_input_tokens_seen",
    "SIGTERM and Ctrl-C always bring a checkpoint.": "enable_jit_checkpoint",
    "It has no tested path here.": "fsdp fsdp_config parallelism_config use_liger_kernel liger_kernel_config",
}
_ADVICE = {name: advice for advice, names in _REFUSED.items() for name in names.split()}

# What parsing a config makes of a default.
_RESOLVED = [("no", False)]


def refuse_unsupported_options(config: BaseConfig) -> None:
    """Raise if an inherited option that would have no effect was moved from its default."""
    general = {field.name for field in fields(TrainingArguments)} - _ADVICE.keys()
    of_vllm = _WITH_VLLM.get(config.vllm_mode, set()) if config.use_vllm else set()
    unsupported = {field.name for field in fields(GRPOConfig)} - general - _HONOURED - of_vllm
    for field in fields(config):
        if field.name not in unsupported or _is_default(field, getattr(config, field.name)):
            continue
        modes = [mode for mode, names in _WITH_VLLM.items() if field.name in names]
        if modes:
            needed = "" if len(modes) > 1 else f' and `vllm_mode="{modes[0]}"`'
            raise ValueError(f"`{field.name}` is set, but needs `use_vllm=True`{needed}.")
        raise _unsupported(config, field.name, _ADVICE.get(field.name, ""))


def refuse_unused_options(config: BaseConfig, names: Collection[str], reason: str) -> None:
    """Raise if one of the options that this config's method has no use for was moved from its default."""
    for field in fields(config):
        if field.name in names and config.departs_from_default(field.name):
            raise _unsupported(config, field.name, reason)


def _unsupported(config: BaseConfig, name: str, advice: str) -> ValueError:
    refusal = f"{type(config).__name__} does not support `{name}`. Leave it unset. {advice}"
    return ValueError(refusal.strip())


def _is_default(field: Field, value: Any) -> bool:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return value is None or value == default or (not value and not default) or (default, value) in _RESOLVED

"""Which options of `GRPOConfig` the agent trainers support, which they ignore, and which they reject."""

from collections.abc import Collection
from dataclasses import MISSING, Field, fields
from typing import Any

from transformers import TrainingArguments
from trl import GRPOConfig

from trl_agents.trainers.base_config import BaseConfig

_ENTROPY = (
    "entropy_coef",
    "entropy_coef_delta",
    "entropy_coef_max",
    "entropy_coef_min",
    "entropy_target",
    "use_adaptive_entropy",
)
POLICY_GRADIENT_OPTIONS = (
    "beta",
    "delta",
    "epsilon",
    "epsilon_high",
    "scale_rewards",
    "use_bias_correction_kl",
    *_ENTROPY,
)
# An allowlist of the options that TRL adds, so that an option from a later TRL release is rejected too.
_HONOURED = {
    *POLICY_GRADIENT_OPTIONS,
    "chat_template_kwargs",
    "disable_dropout",
    "log_completions",
    "log_unique_prompts",
    "max_completion_length",
    "max_tool_calling_iterations",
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
        "vllm_mode",
        "vllm_model_impl",
        "vllm_enable_sleep_mode",
        "vllm_gpu_memory_utilization",
        "vllm_max_model_length",
        "vllm_tensor_parallel_size",
    },
    "server": {
        *_IMPORTANCE,
        "vllm_mode",
        "vllm_group_port",
        "vllm_server_base_url",
        "vllm_server_host",
        "vllm_server_port",
        "vllm_server_timeout",
    },
}

_BATCH_OPTIONS = ("gradient_accumulation_steps", "generation_batch_size", "steps_per_generation")
# These only control how `GRPOTrainer` loads, batches, pads or speeds up work that is done differently here.
_HARMLESS = {
    *_BATCH_OPTIONS,
    "dataloader_drop_last",
    "dataloader_num_workers",
    "dataloader_persistent_workers",
    "dataloader_in_order",
    "dataloader_prefetch_factor",
    "dataloader_multiprocessing_context",
    "remove_unused_columns",
    "prediction_loss_only",
    "eval_do_concat_batches",
    "eval_use_gather_object",
    "eval_accumulation_steps",
    "batch_eval_metrics",
    "include_for_metrics",
    "include_num_input_tokens_seen",
    "label_names",
    "log_multimodal",
    "pad_to_multiple_of",
    "cache_implementation",
    "ds3_gather_for_generation",
    "enable_jit_checkpoint",
    "use_liger_kernel",
    "liger_kernel_config",
    "use_transformers_paged",
    "use_transformers_continuous_batching",
    "transformers_continuous_batching_config",
}

# Options of `TrainingArguments` that mean nothing here, and TRL's for which there is better advice than the default.
_REFUSED = {
    "A pass is bounded by `per_device_train_batch_size` and `max_packed_tokens`.": "auto_find_batch_size",
    "Tasks are read straight from the dataset, in the order of `shuffle_dataset` or of a `task_sampler`.": (
        "train_sampling_strategy length_column_name ignore_data_skip"
    ),
    "Evaluation plays episodes in the precision of training.": "bf16_full_eval fp16_full_eval",
    "The loss is the policy's own, averaged over a whole update on all ranks.": (
        "loss_type label_smoothing_factor neftune_noise_alpha average_tokens_across_devices"
    ),
    "Replies are sampled from the distribution that is trained, shaped by `temperature` alone. Evaluation has "
    "`eval_top_p` and `eval_top_k`.": ("top_p top_k min_p repetition_penalty generation_kwargs"),
    "Prompts and replies are saved in the output folder's `rollouts/`.": "log_completions_hub_repo",
    "A reply that is cut off is trained on like any other.": "mask_truncated_completions",
    "It has no tested path here.": "fsdp fsdp_config parallelism_config",
}
_ADVICE = {name: advice for advice, names in _REFUSED.items() for name in names.split()}

# Pairs of a default and the value that parsing the config turns it into.
_RESOLVED = [("no", False)]


def refuse_unsupported_options(config: BaseConfig) -> None:
    """Raise if the user has set an inherited option that would change training in TRL but has no effect here."""
    general = {field.name for field in fields(TrainingArguments)} - _ADVICE.keys()
    accepted = general.union(_HONOURED, _HARMLESS, *_WITH_VLLM.values())
    unsupported = {field.name for field in fields(GRPOConfig)} - accepted
    for field in fields(config):
        if field.name in unsupported and not _is_default(field, getattr(config, field.name)):
            raise _unsupported(config, field.name, _ADVICE.get(field.name, ""))


def drop_harmless_options(args: BaseConfig) -> list[str]:
    """In a trainer's copy, reset the harmless options. Return the names of those that were set."""
    in_use = _WITH_VLLM[args.vllm_mode] if args.use_vllm else set()
    idle = _HARMLESS.union(*_WITH_VLLM.values()) - in_use
    dropped = [one for one in fields(args) if one.name in idle and not _is_default(one, getattr(args, one.name))]
    for field in dropped:
        setattr(args, field.name, _default(field))
    return [field.name for field in dropped]


def describe_ignored(names: Collection[str], args: Any) -> str:
    text = f"Not needed here, and ignored: {', '.join(names)}."
    if any(name in _BATCH_OPTIONS for name in names):
        text += (
            f" A rollout has {args.tasks_per_rollout} tasks (`tasks_per_rollout`) of {args.num_generations} episodes "
            "each, and `updates_per_rollout` divides it into optimizer steps."
        )
    if not args.use_vllm and any(name.startswith("vllm_") for name in names):
        text += " vLLM needs `use_vllm=True`."
    return text


def refuse_unused_options(config: BaseConfig, names: Collection[str], reason: str) -> None:
    """Raise if any option in `names`, which this config's method does not use, differs from its default."""
    for field in fields(config):
        if field.name in names and config.departs_from_default(field.name):
            raise _unsupported(config, field.name, reason)


def _unsupported(config: BaseConfig, name: str, advice: str) -> ValueError:
    refusal = f"{type(config).__name__} does not support `{name}`. Leave it unset. {advice}"
    return ValueError(refusal.strip())


def _default(field: Field) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def _is_default(field: Field, value: Any) -> bool:
    default = _default(field)
    return value is None or value == default or (not value and not default) or (default, value) in _RESOLVED

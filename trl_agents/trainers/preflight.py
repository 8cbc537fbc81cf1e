"""Checks that run before the model is loaded, which takes minutes for a large one."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers.integrations import get_available_reporting_integrations
from transformers.utils import find_adapter_config_file

from trl_agents._utils.extras import require
from trl_agents._utils.files import hub_options, local_path
from trl_agents._utils.references import name_of
from trl_agents.envs.mix import Functions
from trl_agents.models.adapters import load_adapter
from trl_agents.models.loading import load_processing_class
from trl_agents.policy.chat import ChatFormat
from trl_agents.policy.settings import AGENT_FILE
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.parts import Parts
from trl_agents.trainers.run.files import nearest_existing


def check_arguments(model: Any, args: AgentConfig, parts: Parts, peft_config: Any) -> None:
    if isinstance(parts.task_sampler, type) or not (parts.task_sampler is None or callable(parts.task_sampler)):
        raise TypeError(f"`task_sampler` is {name_of(parts.task_sampler)}. Pass a function, or `HalfSolvedSampler()`.")
    if not (parts.state_key is None or callable(parts.state_key)):
        raise TypeError(f"`state_key` is a {type(parts.state_key).__name__}. Pass a function of the observation.")
    if parts.action_parser and args.is_given("action_mode") and args.action_mode == "choose":
        raise ValueError('`action_parser` is set, but with `action_mode="choose"` there is no reply to parse.')
    if parts.prompt_builder and args.departs_from_default("prompt_style"):
        raise ValueError("`prompt_style` is set, but has no effect beside a `prompt_builder`.")
    if args.trainable_layers and (peft_config or isinstance(model, PeftModel)):
        raise ValueError("`trainable_layers` is for full training. With LoRA, use its `layers_to_transform`.")
    if args.trainable_layers and args.train_vision_tower:
        raise ValueError("`trainable_layers` freezes all else, but `train_vision_tower` is set. Unset one of them.")
    if args.use_vllm:
        require("`use_vllm`", "vllm", "vllm")
    asked = [args.report_to] if isinstance(args.report_to, str) else args.report_to or ()
    missing = set(asked) - {"all", "none", *get_available_reporting_integrations()}
    if missing:
        raise ImportError(f"`report_to` names {min(missing)!r}, which is not installed. Install it, or leave it out.")
    _check_writable(local_path(args.output_dir))


def check_evaluation(args: AgentConfig, parts: Parts, eval_dataset: Any) -> None:
    """Raise if no evaluation will report `metric_for_best_model`."""
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if metric and isinstance(eval_dataset, Mapping) and not any(metric.startswith(f"{n}_") for n in eval_dataset):
        raise ValueError(
            f"`eval_dataset` has several sets, so `metric_for_best_model` must name one, as in "
            f"'{next(iter(eval_dataset), 'NAME')}_{metric}'."
        )
    lacks_success = isinstance(parts.environments, Functions) and args.success_reward is None
    if lacks_success and metric == "success_rate" and args.is_given("metric_for_best_model"):
        raise ValueError(
            '`metric_for_best_model` is "success_rate", which plain functions never report. Set `success_reward`, or '
            "leave the metric unset."
        )


def checked_model(model: Any, origin: Mapping[str, Any], processing_class: Any, args: AgentConfig) -> Any:
    """Check that the tokenizer can format a chat, and return the model. A warm start's adapter is loaded here."""
    options = args.loading_options
    is_adapter = isinstance(model, str) and find_adapter_config_file(model, **hub_options(options))
    if is_adapter and not origin.get("warm_start"):
        raise ValueError(
            f"{model} is an adapter. To train it further, resume its run, or pass as `model` what "
            f"`peft.AutoPeftModelForCausalLM.from_pretrained({model!r}, is_trainable=True)` returns."
        )
    if processing_class is not None:
        ChatFormat(processing_class, settings=args.acting_settings())
    if not is_adapter:
        return model
    # Its precision defaults to TRL's.
    return load_adapter(model, origin, {"dtype": "float32", **options}, is_trainable=True)


def own_processing_class(model: Any, origin: Mapping[str, Any], args: AgentConfig) -> Any:
    """Load the model's processor or tokenizer. Return None for a text model object, since TRL loads its tokenizer."""
    if not (isinstance(model, str) or hasattr(model.config, "vision_config")):
        return None
    name = model if isinstance(model, str) else model.name_or_path
    # An earlier run has saved its processor as it used it, and vLLM loads its own.
    is_settled = args.use_vllm or (origin and isinstance(model, str)) or Path(name, AGENT_FILE).exists()
    return load_processing_class(name, args.loading_options, disable_cpu_tiling=args.use_cpu and not is_settled)


def _check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise OSError(
            f"`output_dir` is {folder}, which cannot be written: {error.strerror}. Choose another."
        ) from None

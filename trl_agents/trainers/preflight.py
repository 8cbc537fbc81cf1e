"""What can be found wrong before a model has been loaded, which takes minutes for a large one."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoConfig, AutoProcessor
from transformers.integrations import get_available_reporting_integrations
from transformers.utils import find_adapter_config_file

from trl_agents._utils.extras import require
from trl_agents._utils.files import hub_options
from trl_agents.envs.mix import Factories, Functions, Source, as_source
from trl_agents.models.adapters import load_adapter
from trl_agents.models.loading import load_tokenizer, tokenizer_in
from trl_agents.policy.chat import ChatFormat
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.files import nearest_existing


def check_arguments(
    model: Any,
    args: AgentConfig,
    peft_config: Any,
    prompt_builder: Any,
    action_parser: Any,
    eval_dataset: Any,
    task_sampler: Any,
) -> None:
    args.check()
    if isinstance(task_sampler, type) or not (task_sampler is None or callable(task_sampler)):
        raise TypeError(f"`task_sampler` is {task_sampler!r:.60}. Pass a function, or `HalfSolvedSampler()`.")
    if action_parser and args.action_mode == "choose" and not args.left_unset("action_mode"):
        raise ValueError('`action_parser` is set, but with `action_mode="choose"` there is no reply to parse.')
    if prompt_builder and args.prompt_style != "full" and not args.left_unset("prompt_style"):
        raise ValueError("`prompt_style` is set, but has no effect beside a `prompt_builder`.")
    if args.trainable_layers and (peft_config or isinstance(model, PeftModel)):
        raise ValueError("`trainable_layers` is for full training. With LoRA, use its `layers_to_transform`.")
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if metric and isinstance(eval_dataset, Mapping) and not any(metric.startswith(f"{n}_") for n in eval_dataset):
        raise ValueError(
            f"`eval_dataset` has several sets, so `metric_for_best_model` must name one, as in "
            f"'{next(iter(eval_dataset), 'NAME')}_{metric}'."
        )
    if args.use_vllm:
        require("`use_vllm`", "vllm", "vllm")
    asked = [args.report_to] if isinstance(args.report_to, str) else args.report_to or ()
    if missing := set(asked) - {"all", "none", *get_available_reporting_integrations()}:
        raise ImportError(f"`report_to` names {min(missing)!r}, which is not installed. Install it, or leave it out.")
    _check_writable(Path(args.output_dir))


def checked_source(environment_factory: Factories | None, tools: Any, has_rewards: bool) -> Source:
    if (given := tools if environment_factory is None else environment_factory) is None:
        raise TypeError("Pass an `environment_factory`, or `tools`.")
    if tools is not None and environment_factory is not None:
        raise ValueError("Both `tools` and `environment_factory` are set. Make the tools methods of a tool class.")
    if isinstance(source := as_source(given), Functions) and not has_rewards:
        raise ValueError("Plain functions give no reward. Pass `reward_funcs` too.")
    return source


def check_success_is_known(source: Source, args: AgentConfig) -> None:
    by_success = (args.metric_for_best_model or "").removeprefix("eval_") == "success_rate"
    if by_success and isinstance(source, Functions) and args.success_reward is None:
        raise ValueError(
            "The best model is picked by success, which plain functions never report. Set `success_reward`, or "
            '`metric_for_best_model="reward"`.'
        )


def checked_model(model: Any, origin: Mapping[str, Any], processing_class: Any, args: AgentConfig) -> Any:
    """Its small files show a tokenizer that cannot write a chat. The adapter of a warm start is loaded."""
    tokenizer = tokenizer_in(processing_class)
    options = args.loading_options
    is_adapter = isinstance(model, str) and find_adapter_config_file(model, **hub_options(options))
    if is_adapter and not origin.get("warm_start"):
        raise ValueError(
            f"{model} is an adapter. To train it further, resume its run, or pass as `model` what "
            f"`peft.AutoPeftModelForCausalLM.from_pretrained({model!r}, is_trainable=True)` returns."
        )
    if isinstance(model, str) and tokenizer is None:
        tokenizer = load_tokenizer(model, options)
    if tokenizer is not None:
        ChatFormat(tokenizer, settings=args.acting_settings())
    if not is_adapter:
        return model
    # Its precision defaults to TRL's.
    return load_adapter(model, origin.get("architecture"), {"dtype": "float32", **options}, is_trainable=True)


def processor_stand_in(model: Any, args: AgentConfig) -> Any:
    """The tokenizer of a model that also sees pictures, if its processor, which TRL would load, cannot be had."""
    options = args.loading_options
    if not isinstance(model, str):
        return None
    where = {"trust_remote_code": options["trust_remote_code"], **hub_options(options)}
    try:
        if hasattr(AutoConfig.from_pretrained(model, **where), "vision_config"):
            AutoProcessor.from_pretrained(model, **where)
    except (OSError, ImportError):
        return load_tokenizer(model, options)
    return None


def _check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise OSError(
            f"`output_dir` is {folder}, which cannot be written: {error.strerror}. Choose another."
        ) from None

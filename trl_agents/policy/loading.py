"""Loading a model or its tokenizer, outside of TRL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from trl_agents.policy.settings import hub_options


def load_tokenizer(model: str | Path, model_init_kwargs: Mapping[str, Any] | None = None) -> PreTrainedTokenizerBase:
    options = model_init_kwargs or {}
    trust = {name: options[name] for name in ("trust_remote_code",) if name in options}
    try:
        return AutoTokenizer.from_pretrained(str(model), **hub_options(options), **trust)
    except (OSError, ValueError) as error:
        raise ValueError(f"No tokenizer could be loaded from {model}. {error}") from error


def load_whole(model_class: Any, name: str, **options: Any) -> Any:
    """`from_pretrained` for a model that is not trained. Under ZeRO-3, transformers would shard it over the ranks."""
    from transformers.integrations import deepspeed

    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        return model_class.from_pretrained(name, **options)
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config

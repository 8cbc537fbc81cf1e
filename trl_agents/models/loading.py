"""Loading a model or its tokenizer, outside of TRL."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from trl_agents._utils.files import hub_options


def load_tokenizer(model: str | Path, model_init_kwargs: Mapping[str, Any] | None = None) -> PreTrainedTokenizerBase:
    options = model_init_kwargs or {}
    trust = {name: options[name] for name in ("trust_remote_code",) if name in options}
    try:
        return AutoTokenizer.from_pretrained(str(model), **hub_options(options), **trust)
    except (OSError, ValueError) as error:
        raise ValueError(f"No tokenizer could be loaded from {model}. {error}") from error


def tokenizer_in(processing_class: Any) -> Any:
    """A processor holds one. Some tokenizers have an attribute of that name too, which is their back end."""
    is_tokenizer = isinstance(processing_class, PreTrainedTokenizerBase)
    return processing_class if is_tokenizer else getattr(processing_class, "tokenizer", processing_class)


@contextmanager
def unsharded() -> Iterator[None]:
    """For making a model that is not the trained one. Under ZeRO-3, transformers would shard it over the ranks."""
    from transformers.integrations import deepspeed

    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def load_model(name: str | Path, options: Mapping[str, Any], architecture: str | None = None) -> Any:
    """As the class that it was saved as, which is also the one that TRL trains, and with all of its weights."""
    trust = options.get("trust_remote_code", False)
    saved = AutoConfig.from_pretrained(name, trust_remote_code=trust, **hub_options(options)).architectures
    own = getattr(transformers, architecture or next(iter(saved or ()), ""), None)
    model_class: Any = own if hasattr(own, "generate") else AutoModelForCausalLM
    model, found = model_class.from_pretrained(name, output_loading_info=True, **options)
    missing = sorted(found["missing_keys"])
    if missing:
        raise ValueError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. They "
            "would be random. Save or download it again."
        )
    return model

"""Loads a model, its tokenizer or its processor without going through TRL."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import PROCESSOR_NAME, cached_file, find_adapter_config_file

from trl_agents._utils.files import hub_options

logger = logging.getLogger(__name__)

# A CPU takes seconds to encode a tile with this many pixels per side.
_LARGE_TILE = 256
_IF_IT_EXISTS = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


def load_tokenizer(model: str | Path, model_init_kwargs: Mapping[str, Any] | None = None) -> PreTrainedTokenizerBase:
    options = model_init_kwargs or {}
    trust = {name: options[name] for name in ("trust_remote_code",) if name in options}
    try:
        return AutoTokenizer.from_pretrained(str(model), **hub_options(options), **trust)
    except (OSError, ValueError) as error:
        raise ValueError(f"No tokenizer could be loaded from {model}. {error}") from error


def load_processing_class(model: str | Path, options: Mapping[str, Any], disable_cpu_tiling: bool = False) -> Any:
    """Return the model's processor if it takes images, and otherwise its tokenizer.

    Args:
        disable_cpu_tiling: SmolVLM's processor would otherwise split even the smallest image into 17 tiles.
    """
    where = {"trust_remote_code": options.get("trust_remote_code", False), **hub_options(options)}
    tokenizer = load_tokenizer(model, options)
    is_adapter = find_adapter_config_file(str(model), **hub_options(options))
    if is_adapter:
        takes_images = cached_file(str(model), PROCESSOR_NAME, **hub_options(options), **_IF_IT_EXISTS)
    else:
        takes_images = hasattr(AutoConfig.from_pretrained(str(model), **where), "vision_config")
    if not takes_images:
        return tokenizer
    try:
        processor = AutoProcessor.from_pretrained(str(model), **where)
    except (OSError, ImportError, ValueError) as error:
        logger.warning(
            f"{model} can be given only text, since its processor cannot be loaded. Some need "
            f"`pip install 'trl_agents[vision]'`. {str(error).strip():.200}"
        )
        return tokenizer
    images: Any = getattr(processor, "image_processor", None)
    splits = getattr(images, "do_image_splitting", False) and getattr(images, "max_image_size", None)
    if disable_cpu_tiling and splits and splits["longest_edge"] >= _LARGE_TILE:
        images.do_image_splitting = False
        logger.warning("On a CPU, images are not split into tiles. To split them, pass the model's processor.")
    return processor if images else tokenizer


def tokenizer_in(processing_class: Any) -> Any:
    """Return a processor's tokenizer, or the tokenizer itself.

    The type is checked because some tokenizers also have a `tokenizer` attribute, which is their back end.
    """
    is_tokenizer = isinstance(processing_class, PreTrainedTokenizerBase)
    return processing_class if is_tokenizer else getattr(processing_class, "tokenizer", processing_class)


@contextmanager
def unsharded() -> Iterator[None]:
    """Disable ZeRO-3 initialisation, which would shard every new model over the ranks, not only the trained one."""
    from transformers.integrations import deepspeed

    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def load_model(name: str | Path, options: Mapping[str, Any], architecture: str | None = None) -> Any:
    """Load a model as the class that it was saved as, which TRL also trains. Raise if any weight is missing."""
    trust = options.get("trust_remote_code", False)
    saved = AutoConfig.from_pretrained(name, trust_remote_code=trust, **hub_options(options)).architectures
    own = getattr(transformers, architecture or next(iter(saved or ()), ""), None)
    model_class: Any = own if hasattr(own, "generate") else AutoModelForCausalLM
    model, loading_info = model_class.from_pretrained(name, output_loading_info=True, **options)
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise ValueError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {missing[0]}. They "
            "would be random. Save or download it again."
        )
    return model

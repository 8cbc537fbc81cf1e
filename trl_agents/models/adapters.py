"""PEFT adapters: loading one whole, and one that has a name of its own."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights

from trl_agents._utils.files import hub_options
from trl_agents.models.loading import load_model, load_tokenizer

_MISSING = "Found missing adapter keys"


def load_adapter(name: str, architecture: str | None, options: Mapping[str, Any], is_trainable: bool = False) -> Any:
    """On its base model, as the `architecture` that it was trained on. PEFT only warns of weights that do not fit."""
    where = hub_options(options)
    config = PeftConfig.from_pretrained(name, **where)
    of_base = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    of_base |= {"revision": config.revision} if config.revision else {}
    saved, tokens = load_peft_weights(name, device="cpu", **where), len(load_tokenizer(name, options))
    # An adapter that others saved may be for just the text model of a checkpoint that also sees pictures.
    for candidate in [architecture] if architecture else [None, "AutoModelForCausalLM"]:
        base = load_model(str(config.base_model_name_or_path), of_base, candidate)
        if tokens > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(tokens)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _MISSING)
            try:
                model = PeftModel.from_pretrained(base, name, is_trainable=is_trainable, **where)
            except UserWarning as missing:
                problem = str(missing)
                continue
        has_embeddings = any(".base_layer." in key or "embed" in key or "lm_head" in key for key in saved)
        if (count := len(get_peft_model_state_dict(model, save_embedding_layers=has_embeddings))) >= len(saved):
            return model
        problem = f"Only {count} of its {len(saved)} tensors have a place."
    raise ValueError(f"The adapter {name} does not fit its base model, a {type(base).__name__}. {problem:.300}")


def copy_named_adapter(model: Any, folder: Path) -> None:
    """PEFT saves an adapter that is not called "default" in a folder of that name, where no loader looks."""
    if isinstance(model, PeftModel) and model.active_adapter != "default":
        for path in (folder / str(model.active_adapter)).glob("adapter_*"):
            shutil.copy(path, folder)


def add_reference_adapter(model: Any) -> None:
    """A frozen copy of the active adapter, under the name that TRL gives to that of "default"."""
    active = model.active_adapter
    if "ref" not in model.peft_config:
        model.add_adapter("ref", model.peft_config[active])
    for name, parameter in model.named_parameters():
        if f".{active}." in f"{name}.":
            twin = model.get_parameter(f"{name}.".replace(f".{active}.", ".ref.")[:-1])
            twin.requires_grad_(False).data.copy_(parameter.data)

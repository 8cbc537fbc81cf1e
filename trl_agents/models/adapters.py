"""Loading and saving PEFT adapters together with the base model that they were trained on."""

import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, get_base_model_state_dict, get_peft_model_state_dict, load_peft_weights

from trl_agents._utils.files import hub_options
from trl_agents.models.loading import load_model, load_tokenizer
from trl_agents.models.weight_samples import checksum_of, samples_in_files

# A base model that is not stored anywhere else is saved with its adapter, in a folder of this name.
BASE_FOLDER = "base_model"
_MISSING = "Found missing adapter keys"


def load_adapter(
    name: str, agent_file: Mapping[str, Any], options: Mapping[str, Any], is_trainable: bool = False
) -> Any:
    """Load an adapter on its base model, and raise if the weights do not fit. PEFT itself would only warn.

    Args:
        agent_file: The `agent_config.json` that was saved with the adapter, or an empty dict.
        options: Keyword arguments for `from_pretrained`.
    """
    hub_kwargs = hub_options(options)
    base_name, base_options = _find_base(name, agent_file, options)
    architecture = agent_file.get("architecture")
    saved = load_peft_weights(name, device="cpu", **hub_kwargs)
    tokens = len(load_tokenizer(name, options))
    # An adapter that was saved by other code may target only the text model of a vision-language checkpoint.
    candidates = [architecture] if architecture else [None, "AutoModelForCausalLM"]
    for candidate in candidates:
        base = load_model(base_name, base_options, candidate)
        if tokens > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(tokens)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _MISSING)
            try:
                model = PeftModel.from_pretrained(base, name, is_trainable=is_trainable, **hub_kwargs)
            except UserWarning as missing:
                problem = str(missing)
                continue
        has_embeddings = any(".base_layer." in key or "embed" in key or "lm_head" in key for key in saved)
        count = len(get_peft_model_state_dict(model, save_embedding_layers=has_embeddings))
        if count >= len(saved):
            return model
        problem = f"Only {count} of its {len(saved)} tensors have a place."
    raise ValueError(f"The adapter {name} does not fit its base model, a {type(base).__name__}. {problem:.300}")


def _find_base(name: str, agent_file: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name of an adapter's base model, and the options to load it with."""
    base_options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    if agent_file.get("has_own_base"):
        folder = Path(name, options.get("subfolder", ""))
        if not folder.is_dir():
            return name, {**options, "subfolder": BASE_FOLDER}
        # A run's checkpoints share the base model in the run's folder.
        for base in (folder / BASE_FOLDER, folder.resolve().parent / BASE_FOLDER):
            if base.is_dir():
                return str(base), base_options
        raise FileNotFoundError(f"The adapter {name} needs the folder {BASE_FOLDER}/ of its run. Copy that into it.")
    config = PeftConfig.from_pretrained(name, **hub_options(options))
    base_name = str(config.base_model_name_or_path)
    trained_on = agent_file.get("run", {}).get("base_weights")
    if trained_on and Path(base_name).is_dir() and checksum_of(samples_in_files(base_name, {})) != trained_on:
        raise ValueError(
            f"{base_name} holds other weights than when the adapter {name} was trained on it. Put those back, or "
            "name their folder as `base_model_name_or_path` in adapter_config.json."
        )
    if config.revision:
        base_options["revision"] = config.revision
    return base_name, base_options


def name_the_base(model: PeftModel, own_base: Path | None = None, revision: str | None = None) -> None:
    """Make `adapter_config.json` name the weights that the adapter is trained on, from any working directory."""
    name = model.config.name_or_path
    for config in model.peft_config.values():
        if own_base:
            config.base_model_name_or_path = str(own_base)
            config.revision = None
            if isinstance(getattr(config, "init_lora_weights", None), str):
                # Initialisations such as PiSSA have modified the base model, and would do so again on loading.
                config.init_lora_weights = True
        elif Path(name).is_dir():
            config.base_model_name_or_path = str(Path(name).resolve())
        else:
            config.revision = config.revision or revision


def save_base(model: PeftModel, tokenizer: Any, folder: Path) -> None:
    """Save an adapter's base model. Its weights must not be sharded."""
    model.get_base_model().save_pretrained(folder, state_dict=get_base_model_state_dict(model))
    tokenizer.save_pretrained(folder)


@contextmanager
def skip_peft_model_card(model: Any) -> Iterator[None]:
    """Stop PEFT from writing or rewriting README.md when it saves the model."""
    vars(model)["create_or_update_model_card"] = lambda folder: None
    try:
        yield
    finally:
        del vars(model)["create_or_update_model_card"]


def copy_named_adapter(model: Any, folder: Path) -> None:
    """Copy an adapter that is not named "default" into `folder`. PEFT saves it in a subfolder that loaders ignore."""
    if isinstance(model, PeftModel) and model.active_adapter != "default":
        for path in (folder / str(model.active_adapter)).glob("adapter_*"):
            shutil.copy(path, folder)


def add_reference_adapter(model: Any) -> None:
    """Add a frozen copy of the active adapter as "ref", the name that TRL gives to its copy of "default"."""
    active = model.active_adapter
    if "ref" not in model.peft_config:
        model.add_adapter("ref", model.peft_config[active])
    for name, parameter in model.named_parameters():
        if f".{active}." in f"{name}.":
            frozen_copy = model.get_parameter(f"{name}.".replace(f".{active}.", ".ref.")[:-1])
            frozen_copy.requires_grad_(False).data.copy_(parameter.data)

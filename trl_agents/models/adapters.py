"""PEFT adapters: loading one on the base model that it was trained on, and one that has a name of its own."""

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

# A base model that exists in no other files is saved with its adapter, in a folder of this name.
BASE_FOLDER = "base_model"
_MISSING = "Found missing adapter keys"


def load_adapter(
    name: str, agent_file: Mapping[str, Any], options: Mapping[str, Any], is_trainable: bool = False
) -> Any:
    """Load an adapter on its base model. PEFT only warns of weights that do not fit.

    Args:
        agent_file: The `agent_config.json` that was saved with it, or an empty dict.
        options: For `from_pretrained`.
    """
    where = hub_options(options)
    base_name, base_options = _find_base(name, agent_file, options)
    architecture = agent_file.get("architecture")
    saved = load_peft_weights(name, device="cpu", **where)
    tokens = len(load_tokenizer(name, options))
    # An adapter that others saved may be for just the text model of a checkpoint that also sees pictures.
    for candidate in [architecture] if architecture else [None, "AutoModelForCausalLM"]:
        base = load_model(base_name, base_options, candidate)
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
        # A run's checkpoints share the one in the run's folder.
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
    return base_name, base_options | ({"revision": config.revision} if config.revision else {})


def name_the_base(model: PeftModel, own_base: Path | None = None, revision: str | None = None) -> None:
    """Make `adapter_config.json` name the weights that the adapter is trained on, from any working directory."""
    name = model.config.name_or_path
    for config in model.peft_config.values():
        if own_base:
            config.base_model_name_or_path = str(own_base)
            config.revision = None
            if isinstance(getattr(config, "init_lora_weights", None), str):
                # PiSSA and its like have changed the base model, and would do so again on loading.
                config.init_lora_weights = True
        elif Path(name).is_dir():
            config.base_model_name_or_path = str(Path(name).resolve())
        else:
            config.revision = config.revision or revision


def save_base(model: PeftModel, tokenizer: Any, folder: Path) -> None:
    """Save an adapter's base model, whose weights must be in one piece."""
    model.get_base_model().save_pretrained(folder, state_dict=get_base_model_state_dict(model))
    tokenizer.save_pretrained(folder)


@contextmanager
def without_pefts_card(model: Any) -> Iterator[None]:
    """On saving, PEFT would write a README.md of its own, or rewrite the one that is there."""
    vars(model)["create_or_update_model_card"] = lambda folder: None
    try:
        yield
    finally:
        del vars(model)["create_or_update_model_card"]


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

"""Which weights a run starts from, and whether any files hold them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from peft import PeftModel, get_base_model_state_dict

from trl_agents.models.weight_samples import checksum_of, samples_in_files, samples_in_memory, were_loaded_from


@dataclass(frozen=True)
class StartingWeights:
    """Identifies the starting weights. It is computed once, when the trainer is created.

    Attributes:
        checksum: The checksum of the model's weights, or of an adapter's base model.
        are_in_files: Whether the files at the model's `name_or_path` hold these weights.
    """

    checksum: str
    are_in_files: bool

    @classmethod
    def of(
        cls,
        model: Any,
        options: Mapping[str, Any],
        was_loaded_by_name: bool,
        gathered_model: Callable[[], AbstractContextManager],
    ) -> "StartingWeights":
        """Identify the weights of `model`, which was loaded with `options`. All ranks must call this."""
        name = model.config.name_or_path
        in_files = samples_in_files(name, options) if name else []
        # Quantized weights cannot be trained, nor compared with their files.
        if was_loaded_by_name or getattr(model, "is_quantized", False):
            return cls(checksum_of(in_files), are_in_files=True)
        with gathered_model():
            weights = get_base_model_state_dict(model) if isinstance(model, PeftModel) else model.state_dict()
            in_memory = samples_in_memory(weights.values())
        are_in_files = were_loaded_from(in_memory, in_files)
        return cls(checksum_of(in_files if are_in_files else in_memory), are_in_files)

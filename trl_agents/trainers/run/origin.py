"""The model that a run starts from: what an earlier trainer recorded of it, and which weights it has."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import PeftModel, get_base_model_state_dict
from transformers.utils import cached_file

from trl_agents._utils.files import hub_options
from trl_agents._utils.hashing import checksum
from trl_agents.models.weight_samples import checksum_of, samples_in_files, samples_in_memory, were_loaded_from
from trl_agents.policy.settings import find_agent_file

# Beside a saved model: the `task_key` of each task that it or its predecessors have trained on.
TRAINED_TASKS_FILE = "trained_tasks.json"
_ATTRIBUTE = "_trl_agents_origin"


@dataclass(frozen=True)
class Origin:
    """What a model brings along, whether it comes as a folder or as an object. Empty if no trainer of ours made it."""

    agent_file: Mapping[str, Any] = field(default_factory=dict)
    trained_tasks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: Any, options: Mapping[str, Any]) -> "Origin":
        if not isinstance(model, str):
            return getattr(model, _ATTRIBUTE, cls())
        agent_file = find_agent_file(model, options)
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = agent_file and cached_file(model, TRAINED_TASKS_FILE, **hub_options(options), **lenient)
        return cls(agent_file, read_trained_tasks(Path(path)) if path else frozenset())

    def attach_to(self, model: Any) -> None:
        setattr(model, _ATTRIBUTE, self)

    def checksum(self) -> str:
        """The same for earlier runs that differ only in their seed, and in what follows from that."""
        saved = self.agent_file
        by_seed = {"seed", "data_seed", "base_weights", *saved.get("chosen", ())}
        if saved["run"]["method"] == "Imitation":
            by_seed.add("train_dataset")
        settings = {name: value for name, value in (saved["run"] | saved["settings"]).items() if name not in by_seed}
        return checksum([json.dumps([saved.get("start_model"), saved["rollouts"], settings], sort_keys=True)])


@dataclass(frozen=True)
class StartingWeights:
    """Which weights a run starts from.

    Attributes:
        checksum: Of the model's weights, or of an adapter's base model.
        are_in_files: The files that the model is named after hold these weights.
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
        """`options` are those that the model was loaded with. All ranks must call this."""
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


def read_trained_tasks(path: Path) -> frozenset[str]:
    return frozenset(json.loads(path.read_bytes()))

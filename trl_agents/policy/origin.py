"""What an earlier trainer recorded of a model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl_agents._utils.files import hub_options
from trl_agents._utils.hashing import checksum
from trl_agents.policy.settings import AGENT_FILE, find_agent_file
from trl_agents.storage.format import TRAINED_TASKS_FILE

_ATTRIBUTE = "_trl_agents_origin"


@dataclass(frozen=True)
class Origin:
    """The training record of a model, given as a folder or an object. It is empty for a model trained elsewhere.

    Attributes:
        trained_tasks: The `task_key` of each recorded task that the model or its predecessors were trained on.
    """

    agent_file: Mapping[str, Any] = field(default_factory=dict)
    trained_tasks: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: Any, options: Mapping[str, Any]) -> "Origin":
        from transformers.utils import cached_file

        if not isinstance(model, str):
            folder = getattr(model, "name_or_path", None)
            if hasattr(model, _ATTRIBUTE) or not (folder and Path(folder, AGENT_FILE).is_file()):
                return getattr(model, _ATTRIBUTE, cls())
            model = str(folder)
        agent_file = find_agent_file(model, options)
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = cached_file(model, TRAINED_TASKS_FILE, **hub_options(options), **lenient) if agent_file else None
        return cls(agent_file, read_trained_tasks(Path(path)) if path else frozenset())

    def attach_to(self, model: Any) -> None:
        """Store the record on the base model. An adapter forwards the attribute, and merging keeps it."""
        setattr(model.get_base_model() if hasattr(model, "get_base_model") else model, _ATTRIBUTE, self)

    def checksum(self) -> str:
        """Return a hash that is equal for earlier runs that differ only in their seed and what depends on it."""
        saved = self.agent_file
        by_seed = {"seed", "data_seed", "base_weights", *saved.get("chosen", ())}
        if saved["run"]["method"] == "Imitation":
            by_seed.add("train_dataset")
        settings = {name: value for name, value in (saved["run"] | saved["settings"]).items() if name not in by_seed}
        return checksum([json.dumps([saved.get("start_model"), saved["rollouts"], settings], sort_keys=True)])


def read_trained_tasks(path: Path) -> frozenset[str]:
    try:
        return frozenset(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}). It must be a JSON list of checksums.") from None

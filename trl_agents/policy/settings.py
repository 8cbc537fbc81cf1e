"""The settings under which a model acts. They are saved beside its weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from trl_agents.checks import check_choice, check_count, check_range

AGENT_FILE = "agent_config.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ActingSettings:
    """The trainers' config fields of the same names, with the same defaults."""

    action_mode: str = "generate"
    history_length: int = 2
    max_episode_steps: int = 50
    max_prompt_length: int = 2048
    max_completion_length: int = 512
    eval_temperature: float = 0.4
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("action_mode", self.action_mode, ("generate", "choose"))
        check_count("history_length", self.history_length, least=0)
        for name in ("max_episode_steps", "max_prompt_length", "max_completion_length"):
            check_count(name, getattr(self, name))
        check_range("eval_temperature", self.eval_temperature)

    @classmethod
    def load(cls, model: str | Path, **hub_options: Any) -> Self:
        """Those saved with a model, in a folder or on the Hub. A model that has none gets the defaults."""
        from transformers.utils import cached_file

        path = cached_file(str(model), AGENT_FILE, _raise_exceptions_for_missing_entries=False, **hub_options)
        if path is None:
            return cls()
        content = read_agent_file(Path(path))
        try:
            return cls().updated(content)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def updated(self, values: Mapping[str, Any]) -> Self:
        """With those of the values that are settings and are not None."""
        return replace(self, **{f.name: values[f.name] for f in fields(self) if values.get(f.name) is not None})


def read_agent_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is missing or damaged.") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}; this release reads up to {FORMAT_VERSION}. Upgrade.")
    return content

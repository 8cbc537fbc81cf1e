"""What a checkpoint records of its run, and the comparison with it when the run is resumed."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from trl_agents.models.adapters import BASE_FOLDER
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.options import declaration_of
from trl_agents.trainers.safe_settings import safe_setting


@dataclass(frozen=True)
class Identity:
    """The sections of `agent_config.json` that identify a run.

    Attributes:
        run: Values that a resumed run must match.
        settings: Values that a resumed run may change, with a warning.
        details: A fingerprint of each argument that is code.
    """

    run: Mapping[str, Any]
    settings: Mapping[str, Any]
    details: Mapping[str, str]

    def changes_since(
        self, checkpoint: Path, saved: Mapping[str, Any], args: AgentConfig, base_name: str
    ) -> list[str]:
        """Describe what differs from the `saved` agent file. Raise if it belongs to a different run."""
        for name, (old, new) in _differences(_saved_run(saved), {**self.run, "base_name": base_name}).items():
            problem = f"`{name}` is {new!r}, but {checkpoint} was trained with {old!r}, so it is another run's."
            if name == "base_weights":
                saved_base = f", which are in {checkpoint.parent / BASE_FOLDER}" if saved["has_own_base"] else ""
                problem = f"`model` has other weights than those that {checkpoint} is an adapter for{saved_base}."
            raise ValueError(
                f"{problem} Keep to the checkpoint's, or choose another `output_dir`. A new run can start from the "
                "checkpoint as its `model`."
            )
        old_settings = saved_settings(saved)
        if "credit_options" in old_settings:
            # Release 0.1.0 saved them in full.
            old_settings["credit_options"] = safe_setting("credit_options", old_settings["credit_options"])
        ignored = settings_with(args, "ignore")
        changes = {
            name: f"`{name}` was {old!r} and is now {new!r}"
            for name, (old, new) in _differences(old_settings, self.settings).items()
            if name not in ignored
        }
        for name, (old, new) in _differences(saved.get("details", {}), self.details).items():
            has_same_name = old.partition(" ")[0] == new.partition(" ")[0]
            how = "has other code or options" if has_same_name else f"was {old or None} and is now {new or None}"
            changes.setdefault(name, f"`{name}` {how}")
        return list(changes.values())


def settings_with(args: AgentConfig, *on_resume: str) -> dict[str, Any]:
    """Return the redacted values of the settings whose role has one of these `on_resume` values."""
    names = [setting.name for setting in fields(args) if declaration_of(setting).role.on_resume in on_resume]
    return {name: safe_setting(name, getattr(args, name)) for name in names}


def saved_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that an agent file records, by config name. Release 0.1.0 has some among `details`."""
    inherited = {name: value for name, value in saved.get("details", {}).items() if not _is_fingerprint(value)}
    return {**inherited, **saved.get("chosen", {}), **saved.get("settings", {}), **saved.get("run", {})}


def _is_fingerprint(value: object) -> bool:
    return isinstance(value, str) and (value == "" or value.endswith(")"))


def _saved_run(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved `run` section in the current format. 0.1.0 wrote the base model's name into `peft_config`."""
    run = dict(saved.get("run", {}))
    named = re.fullmatch(r"(\w+)\(base=([^,]*)(?:, (.*))?\)", run.get("peft_config") or "")
    if named:
        run["peft_config"] = f"{named[1]}({named[3] or ''})"
        run["base_name"] = named[2]
    return run


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value of each entry that is in both mappings and differs."""
    as_saved = json.loads(json.dumps(new, default=lambda number: number.item()))
    return {name: (old[name], value) for name, value in as_saved.items() if name in old and old[name] != value}

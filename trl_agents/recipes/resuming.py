"""Settings that a resumed recipe takes from its checkpoint rather than from the preset or the GPU plan."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from trl_agents.credit.lookup import BUILT_IN
from trl_agents.policy.settings import AGENT_FILE, read_agent_file
from trl_agents.trainers.options import declaration_of, declared_fallbacks
from trl_agents.trainers.run.identity import saved_settings
from trl_agents.trainers.safe_settings import has_placeholder

# A run sets exactly one of these two, so the checkpoint's choice is kept even if the preset has the other.
_UPDATE_SIZE_SETTINGS = ("updates_per_rollout", "samples_per_update")


def trained_weights(checkpoint: Path, kind: str) -> dict[str, Any]:
    """Return the checkpoint's flags for which weights are trained. `kind` is the preset's name."""
    adapter = checkpoint / "adapter_config.json"
    if not adapter.exists():
        return {"use_peft": False} if kind == "gpu" else {}
    flags = {"lora_target_modules": json.loads(adapter.read_bytes()).get("target_modules")}
    if kind == "gpu":
        flags["use_peft"] = True
        flags["dtype"] = read_agent_file(checkpoint / AGENT_FILE).get("dtype", "float32")
    return flags


def kept_settings(checkpoint: Path, classes: Sequence[type], preset: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's settings that affect learning and differ from the preset."""
    saved = read_agent_file(checkpoint / AGENT_FILE)
    settings = saved_settings(saved)
    if settings.get("credit_method") not in BUILT_IN:
        # Code that only a file names is never run.
        settings.pop("credit_method", None)
    of_the_suite = _keywords(saved.get("run", {}).get("environment"))
    kept = {}
    for config_class in classes:
        # A setting that the checkpoint's release did not have takes its declared fallback.
        settings = declared_fallbacks(config_class) | settings
        for setting in fields(config_class):
            name = setting.name
            current = preset.get(name, setting.default)
            if declaration_of(setting).role.on_resume in ("refuse", "tell"):
                value = settings.get(name, current)
                is_kept = (name in preset or name in _UPDATE_SIZE_SETTINGS) and not has_placeholder(value)
            else:
                value = of_the_suite.get(name, current)
                is_kept = type(value) is type(current)
            if is_kept and value != current:
                kept[name] = value
    return kept


def _keywords(suite_code: str | None) -> dict[str, Any]:
    """Parse the keywords in a suite's `repr`, such as "WebShop.demo(reward='score')". Recipe flags match them."""
    keywords = [node for node in ast.walk(ast.parse(suite_code or "")) if isinstance(node, ast.keyword)]
    return {str(node.arg): node.value.value for node in keywords if isinstance(node.value, ast.Constant)}

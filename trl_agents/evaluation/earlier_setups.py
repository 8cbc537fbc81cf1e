"""Reads evaluation setups from version 0.1.0, which stored a factory's and an endpoint's options as plain text."""

import re
from collections.abc import Mapping
from typing import Any

from trl_agents._utils.hashing import checksum, concealed
from trl_agents._utils.references import name_of
from trl_agents.envs.mix import Mix, Source

_BUILT_IN = ("ALFWorld(", "ALFWorld.demo(", "BabyAI(", "TextWorld(", "WebShop(", "WebShop.demo(")
_LABELS_OF_OPTIONS = ("options", "data_dir")


def is_earlier(setup: Mapping[str, Any]) -> bool:
    return "held_values" not in setup


def without_private_text(setup: Mapping[str, Any]) -> dict[str, Any]:
    """Return a 0.1.0 setup with its plain text replaced by checksums, as in a current setup."""
    description = str(setup.get("environment"))
    name = description if description.startswith(_BUILT_IN) else re.split(r"[^\w.]", description.lstrip("<["))[0]
    private = {key: concealed(setup[key]) for key in ("endpoint", "request_options") if key in setup}
    labels = {
        key: concealed(value) if key in _LABELS_OF_OPTIONS else value for key, value in setup.get("labels", {}).items()
    }
    return {**setup, **private, "labels": labels, "environment": name, "environment_checksum": checksum([description])}


def as_recorded_earlier(setup: Mapping[str, Any], source: Source, found: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a current `setup` that can be compared with the 0.1.0 setup that was `found`."""
    comparable = {name: value for name, value in setup.items() if name not in ("environment", "tools_code")}
    # The command line hashes these labels itself, but a Python caller does not.
    comparable["labels"] = {
        key: concealed(value) if key in _LABELS_OF_OPTIONS and value != found["labels"].get(key) else value
        for key, value in setup["labels"].items()
    }
    return comparable | {"environment_checksum": checksum([_description(source)])}


def _description(source: Source) -> str:
    if isinstance(source, Mix):
        return ", ".join(f"{name}: {_description(factory)}" for name, factory in source.factories.items())
    if hasattr(source, "func"):
        options = [f"{name}={value!r}" for name, value in getattr(source, "keywords", {}).items()]
        return f"{name_of(source.func)}({', '.join(option for option in options if ' at 0x' not in option)})"
    return name_of(source) if hasattr(source, "__name__") or " at 0x" in repr(source) else repr(source)

"""Adapters for environments that were written for other libraries."""

import sys
from typing import Any

from trl_agents.envs.adapters.gymnasium import GymnasiumAdapter
from trl_agents.envs.adapters.openenv import OpenEnvAdapter
from trl_agents.envs.adapters.textarena import TextArenaAdapter
from trl_agents.envs.adapters.tools import ToolAdapter
from trl_agents.envs.harness import Harness
from trl_agents.envs.protocol import ContractError, Environment

__all__ = ["GymnasiumAdapter", "OpenEnvAdapter", "TextArenaAdapter", "ToolAdapter", "adapt", "is_tool_class"]

_OPENENV_CLASSES = (
    ("openenv.core.env_server.interfaces", "Environment"),
    ("openenv.core.env_client", "EnvClient"),
    ("openenv.core.sync_client", "SyncEnvClient"),
)


def adapt(made: Any) -> Environment:
    """Wrap what a factory returned in the adapter that it needs, if any, with that adapter's defaults."""
    if isinstance(made, list | tuple):
        try:
            return ToolAdapter(made)
        except (TypeError, ValueError) as error:
            raise ContractError(f"`environment_factory` returned a list that cannot be used. {error}") from None
    if _is_instance(made, "gymnasium", "Env") or _is_instance(made, "gem.core", "Env"):
        return GymnasiumAdapter(made)
    if _is_instance(made, "textarena.core", "Env"):
        return TextArenaAdapter(made)
    if any(_is_instance(made, *name) for name in _OPENENV_CLASSES):
        return OpenEnvAdapter(made)
    if isinstance(made, Harness):
        raise ContractError("`environment_factory` returned a Harness. Pass the Harness itself.")
    if not callable(getattr(made, "reset", None)):
        # Its repr could show the factory's arguments.
        kind = "None" if made is None else f"a {type(made).__name__}"
        raise ContractError(f"`environment_factory` returned {kind}, which lacks `reset`.")
    return ToolAdapter(made) if is_tool_class(made) else made


def is_tool_class(environment: Any) -> bool:
    """Return whether a class or instance is a TRL tool class. A `step` annotated `-> str` is just a tool."""
    step = getattr(environment, "step", None)
    return not callable(step) or getattr(step, "__annotations__", {}).get("return") in (str, "str")


def _is_instance(value: object, module: str, name: str) -> bool:
    """Check `isinstance` without importing the module. If it is not imported yet, no instance can exist."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))

"""Environments: the protocol, adapters for other kinds, and the built-in suites. Needs no torch."""

from typing import TYPE_CHECKING

from trl_agents._utils.lazy import lazy_exports
from trl_agents.envs.adapters import GymnasiumAdapter, OpenEnvAdapter, TextArenaAdapter, ToolAdapter
from trl_agents.envs.checkup import check_environment
from trl_agents.envs.harness import Harness
from trl_agents.envs.protocol import Environment
from trl_agents.envs.suite import Suite

if TYPE_CHECKING:
    from trl_agents.envs.alfworld import ALFWorld
    from trl_agents.envs.babyai import BabyAI
    from trl_agents.envs.textworld import TextWorld
    from trl_agents.envs.webshop import WebShop

__all__ = [
    "ALFWorld",
    "BabyAI",
    "Environment",
    "GymnasiumAdapter",
    "Harness",
    "OpenEnvAdapter",
    "Suite",
    "TextArenaAdapter",
    "TextWorld",
    "ToolAdapter",
    "WebShop",
    "check_environment",
]

# A worker process imports this package, and should load no more than its own environment needs.
__getattr__, __dir__ = lazy_exports(
    globals(), {"ALFWorld": "alfworld", "BabyAI": "babyai", "TextWorld": "textworld", "WebShop": "webshop"}
)

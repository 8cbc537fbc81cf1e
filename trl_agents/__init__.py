"""Train LLM agents on long, sparse-reward tasks with Hugging Face TRL."""

import importlib
from typing import TYPE_CHECKING, Any

from trl_agents.episodes import ParsedAction, Situation, TimeStep

if TYPE_CHECKING:
    from trl_agents.trainers.ricol_config import RICOLConfig
    from trl_agents.trainers.ricol_trainer import RICOLTrainer
    from trl_agents.trainers.shadow_config import ShadowConfig
    from trl_agents.trainers.shadow_trainer import ShadowTrainer

__version__ = "0.1.0"
__all__ = ["ParsedAction", "RICOLConfig", "RICOLTrainer", "ShadowConfig", "ShadowTrainer", "Situation", "TimeStep"]

# These pull in torch and TRL, which takes seconds that environments and credit do not need.
_LAZY = {
    "RICOLConfig": "trl_agents.trainers.ricol_config",
    "RICOLTrainer": "trl_agents.trainers.ricol_trainer",
    "ShadowConfig": "trl_agents.trainers.shadow_config",
    "ShadowTrainer": "trl_agents.trainers.shadow_trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})

"""A very small model, and prompts that it can read, to try an idea on the real benchmarks in minutes on a CPU."""

from typing import TYPE_CHECKING

from trl_agents._utils.lazy import lazy_exports
from trl_agents.pocket.alfworld import alfworld_prompt
from trl_agents.pocket.webshop import webshop_prompt

if TYPE_CHECKING:
    from trl_agents.pocket.model import pocket_model

__all__ = ["alfworld_prompt", "pocket_model", "webshop_prompt"]

__getattr__, __dir__ = lazy_exports(globals(), {"pocket_model": "model"})

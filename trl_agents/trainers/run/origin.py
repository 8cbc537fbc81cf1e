"""What a model brings along from an earlier trainer, whether it comes as a folder or as an object."""

from collections.abc import Mapping
from typing import Any

from trl_agents.policy.settings import find_agent_file

_ATTRIBUTE = "_trl_agents_origin"


def origin_of(model: Any, model_init_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The content of its `agent_config.json`. It is empty for a model that none of our trainers has trained."""
    return find_agent_file(model, model_init_kwargs) if isinstance(model, str) else getattr(model, _ATTRIBUTE, {})


def remember_origin(model: Any, content: Mapping[str, Any]) -> None:
    setattr(model, _ATTRIBUTE, content)

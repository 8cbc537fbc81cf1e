"""The trainer's arguments that are functions or objects, as opposed to settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trl_agents._utils.references import name_of
from trl_agents.envs.mix import Factories, Functions, Source, as_source
from trl_agents.objectives.base import Objective
from trl_agents.policy.parsing import ActionParser
from trl_agents.policy.prompts import PromptBuilder
from trl_agents.policy.settings import CUSTOM_PARTS
from trl_agents.trainers.task_sampling import TaskSampler


@dataclass(frozen=True)
class Parts:
    """Holds these arguments of `AgentTrainer`. `environments` comes from `environment_factory`, or else `tools`."""

    environments: Source
    tools: Sequence[Callable] | None
    reward_funcs: Any
    reward_processing_classes: Any
    objectives: Sequence[Objective]
    task_sampler: TaskSampler | None
    prompt_builder: PromptBuilder | None
    action_parser: ActionParser | None
    state_key: Callable[[str], str] | None

    @property
    def further_tools(self) -> Sequence[Callable]:
        """The `tools` that are given beside an `environment_factory`."""
        is_all = isinstance(self.environments, Functions) and list(self.environments.tools) == list(self.tools or ())
        return () if is_all else Functions(self.tools or ()).tools

    @property
    def for_the_agent(self) -> dict[str, str]:
        """The names of the custom functions that must be passed again when an `Agent` is loaded."""
        return {name: name_of(getattr(self, name)) for name in CUSTOM_PARTS if getattr(self, name)}


def checked_environments(environment_factory: Factories | None, tools: Any, has_rewards: bool) -> Source:
    if not isinstance(tools, list | tuple | None):
        raise TypeError(f"`tools` is a {type(tools).__name__}. Pass a list of functions.")
    environments = as_source((tools or None) if environment_factory is None else environment_factory)
    if isinstance(environments, Functions) and not has_rewards:
        raise ValueError(
            "No reward source provided. Pass `reward_funcs`, or an `environment_factory` that gives rewards."
        )
    return environments

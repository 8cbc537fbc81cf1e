"""RICOL: the policy conditioned on a critic's hindsight feedback becomes the target for the policy without it."""

from typing import Any

from trl_agents.objectives.base import Objective
from trl_agents.objectives.hindsight import Hindsight, check_critic
from trl_agents.reflection.requests import Critic
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.ricol_config import RICOLConfig
from trl_agents.trainers.run.record import Method

_TITLE = "Fine-tuning LLM Agents with Retrospective In-Context Online Learning"
_CITATION = f"""@misc{{chen_ricol,
    title        = {{{{{_TITLE}}}}},
    author       = {{Wen-Tse Chen and Jiayu Chen and Fahim Tajwar and Hao Zhu and Xintong Duan and
                    Ruslan Salakhutdinov and Jeff Schneider}},
}}"""


class RICOLTrainer(AgentTrainer):
    """Trains an agent with RICOL. It takes the arguments of `AgentTrainer`, with a `RICOLConfig` as `args`, and:

    Args:
        critic: A function from a list of `CriticRequest` to a list of feedback strings, with None for no feedback.
        environment_factory: If it has a `with_expert()` method, as the suites do, that method's result is used.
    """

    config_class = RICOLConfig
    method = Method("RICOL", {"title": _TITLE, "citation": _CITATION})

    def __init__(self, model: Any, *args: Any, critic: Critic, **kwargs: Any) -> None:
        check_critic(critic, model, kwargs.get("prompt_builder"))
        self._first_critic = critic
        super().__init__(model, *args, **kwargs)

    def own_objectives(self, args: RICOLConfig) -> list[Objective]:
        return [Hindsight(args, self._first_critic)]

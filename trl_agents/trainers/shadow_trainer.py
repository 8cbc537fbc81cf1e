"""SHADOW: a clipped policy gradient whose advantages compare states that look alike and behave alike."""

from collections.abc import Sequence
from typing import Any

from trl_agents.credit.noise import Noise
from trl_agents.episodes import Episode
from trl_agents.objectives.base import Objective
from trl_agents.objectives.hindsight import Hindsight, check_critic
from trl_agents.objectives.policy_gradient import GroupPolicyGradient
from trl_agents.reflection.requests import Critic
from trl_agents.trainers.agent_trainer import AgentTrainer
from trl_agents.trainers.hindsight_config import HINDSIGHT_OPTIONS
from trl_agents.trainers.inherited_options import refuse_unused_options
from trl_agents.trainers.run.record import Method
from trl_agents.trainers.shadow_config import ShadowConfig

_TITLE = "SHADOW: Dynamic-Aware Credit Assignment Against Long-Horizon Tasks"
_CITATION = f"""@inproceedings{{liu2026shadow,
    title        = {{{{{_TITLE}}}}},
    author       = {{Yuze Liu and Chaochao Lu and Chao Yang}},
    booktitle    = {{Proceedings of the AAAI Conference on Artificial Intelligence}},
    year         = 2026,
}}"""


class ShadowTrainer(AgentTrainer):
    """Trains an agent with SHADOW, or with any other `credit_method` that compares the episodes of a group.

    It takes the arguments of `AgentTrainer`, with a `ShadowConfig` as `args`, and:

    Args:
        critic: As in `RICOLTrainer`. If given, its hindsight loss is added to the policy gradient in each update.
    """

    config_class = ShadowConfig
    method = Method("SHADOW", {"title": _TITLE, "citation": _CITATION})

    def __init__(self, model: Any, *args: Any, critic: Critic | None = None, **kwargs: Any) -> None:
        if critic is not None:
            check_critic(critic, model, kwargs.get("prompt_builder"))
        self._first_critic = critic
        super().__init__(model, *args, **kwargs)

    def revise_choices(self, episodes: Sequence[Episode]) -> None:
        if self.args.state_matching == "exact" and not self.args.is_given("state_matching") and Noise(episodes):
            self.args.fill_unset(state_matching="learned")
            self.notices.tell(
                "The same task and actions gave different texts, as with a clock or a request id. So states are now "
                "compared without that noise: state_matching='learned'."
            )

    def own_objectives(self, args: ShadowConfig) -> list[Objective]:
        if self._first_critic is None:
            refuse_unused_options(args, HINDSIGHT_OPTIONS, "It needs the trainer's `critic`.")
            return [GroupPolicyGradient(args)]
        return [GroupPolicyGradient(args), Hindsight(args, self._first_critic, alone=False)]

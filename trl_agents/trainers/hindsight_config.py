"""The settings that the trainers with a critic share."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_choice, check_count
from trl_agents.reflection.requests import SCOPES
from trl_agents.reflection.target import check_target
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.inherited_options import refuse_unused_options
from trl_agents.trainers.options import option

HINDSIGHT_OPTIONS = (
    "target",
    "alpha",
    "teacher",
    "max_feedback_length",
    "critic_scope",
    "max_critic_steps",
    "hindsight_weight",
)
_DEFAULT_ALPHA = {"product": 3.0, "ratio": 1.4}


@dataclass
class HindsightConfig(AgentConfig):
    target: str = option(
        "product",
        "How the critic's feedback becomes the target policy. 'product' is Eq. 1 of the RICOL paper. 'ratio' leaves "
        "the policy unchanged by uninformative feedback.",
    )
    alpha: float | None = option(
        None,
        "Strength of the trust region: a larger value keeps the target closer to the current policy. If unset, 3 for "
        "`target='product'` and 1.4 for 'ratio'.",
    )
    teacher: str = option(
        "policy",
        "The model that reads the feedback: 'policy' is the current policy, as in the paper, and 'start' is the "
        "frozen starting model.",
    )
    max_feedback_length: int = option(
        512, "Maximum number of feedback tokens that the policy reads. Longer feedback keeps its end."
    )
    critic_scope: str = option(
        "all",
        "The steps that are sent to the critic: 'all', only those of 'failed_episodes', or only those of "
        "'failed_groups'.",
    )
    max_critic_steps: int | None = option(
        None,
        "Maximum number of steps per rollout that are sent to the critic, sampled at random. If unset, there is no "
        "limit.",
    )

    def check(self) -> None:
        super().check()
        check_choice("target", self.target, _DEFAULT_ALPHA)
        check_target(self.target, self.trust_region)
        check_count("max_feedback_length", self.max_feedback_length)
        check_choice("teacher", self.teacher, ("policy", "start"))
        check_choice("critic_scope", self.critic_scope, SCOPES)
        if self.max_critic_steps is not None:
            check_count("max_critic_steps", self.max_critic_steps)
        if self.is_given("action_mode") and self.action_mode != "choose":
            refuse_unused_options(self, ("target", "alpha"), 'Only "choose" has a target over the actions.')

    @property
    def trust_region(self) -> float:
        """`alpha`, or the target's own default."""
        return _DEFAULT_ALPHA[self.target] if self.alpha is None else self.alpha

"""The settings that the trainers with a critic share."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_choice, check_count
from trl_agents.reflection.requests import SCOPES
from trl_agents.reflection.target import check_target
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.inherited_options import refuse_unused_options
from trl_agents.trainers.options import option

HINDSIGHT_OPTIONS = (
    *("target", "alpha", "teacher", "max_feedback_length", "critic_scope", "max_critic_steps", "hindsight_weight"),
)
_DEFAULT_ALPHA = {"product": 3.0, "ratio": 1.4}


@dataclass
class HindsightConfig(AgentConfig):
    target: str = option("product", "'product' is the paper's Eq. 1. 'ratio' does not move on feedback that is idle.")
    alpha: float | None = option(None, "The trust region: larger is more cautious. 3 for 'product', 1.4 for 'ratio'.")
    teacher: str = option(
        "policy", "Who reads the feedback: the 'policy', as in the paper, or the frozen 'start' model."
    )
    max_feedback_length: int = option(512, "Most tokens of a feedback that the policy reads. The end is kept.")
    critic_scope: str = option(
        "all", "Which steps the critic is asked about: 'all', those of 'failed_episodes' or of 'failed_groups'."
    )
    max_critic_steps: int | None = option(None, "Most steps of a rollout that it is asked about, drawn at random.")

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

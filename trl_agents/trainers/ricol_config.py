"""The settings of `RICOLTrainer`."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_choice, check_count
from trl_agents.reflection.target import check_target
from trl_agents.trainers.agent_config import AgentConfig, option
from trl_agents.trainers.inherited_options import POLICY_GRADIENT_OPTIONS, refuse_unused_options

_DEFAULT_ALPHA = {"product": 3.0, "ratio": 1.4}


@dataclass
class RICOLConfig(AgentConfig):
    """Settings of `RICOLTrainer`: those of `GRPOConfig` that apply to it, and RICOL's own."""

    target: str = option("product", "'product' is the paper's Eq. 1. 'ratio' does not move on feedback that is idle.")
    alpha: float | None = option(None, "The trust region: larger is more cautious. 3 for 'product', 1.4 for 'ratio'.")
    teacher: str = option(
        "policy", "Who reads the feedback: the 'policy', as in the paper, or the frozen 'start' model."
    )
    max_feedback_length: int = option(512, "Most tokens of a feedback that the policy reads. The end is kept.")

    # Inherited, with another default.
    action_mode: str = option("choose", "Only 'choose': the target is a distribution over the admissible actions.")
    num_generations: int = option(1, "Episodes for each task of a rollout.")

    def check(self) -> None:
        super().check()
        check_choice("action_mode", self.action_mode, ("choose",))
        check_choice("target", self.target, _DEFAULT_ALPHA)
        check_target(self.target, self.trust_region)
        check_count("max_feedback_length", self.max_feedback_length)
        check_choice("teacher", self.teacher, ("policy", "start"))
        refuse_unused_options(
            self,
            (*POLICY_GRADIENT_OPTIONS, "max_completion_length"),
            "The loss is the KL to the target alone, and `alpha` bounds how far that moves.",
        )

    @property
    def needs_reference(self) -> bool:
        return self.teacher == "start"

    @property
    def trust_region(self) -> float:
        """`alpha`, or the target's own default."""
        return _DEFAULT_ALPHA[self.target] if self.alpha is None else self.alpha

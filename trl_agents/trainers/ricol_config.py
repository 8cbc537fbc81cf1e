"""The settings of `RICOLTrainer`."""

from dataclasses import dataclass, fields

from trl_agents.checks import check_choice, check_count
from trl_agents.reflection.target import check_target
from trl_agents.trainers.agent_config import AgentConfig, option

_DEFAULT_ALPHA = {"product": 3.0, "ratio": 1.4}
# They belong to a policy gradient, or to written replies. RICOL has neither.
_UNUSED = (
    "beta",
    "delta",
    "entropy_coef",
    "epsilon",
    "epsilon_high",
    "max_completion_length",
    "scale_rewards",
    "use_bias_correction_kl",
)


@dataclass
class RICOLConfig(AgentConfig):
    """Settings of `RICOLTrainer`: those of `GRPOConfig` that apply to it, and RICOL's own."""

    target: str = option("product", "'product' is the paper's Eq. 1. 'ratio' does not move on feedback that is idle.")
    alpha: float | None = option(None, "The trust region: larger is more cautious. 3 for 'product', 1.4 for 'ratio'.")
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
        for field in fields(self):
            if field.name in _UNUSED and getattr(self, field.name) != field.default:
                raise ValueError(
                    f"RICOLConfig does not support `{field.name}`, which is set to {getattr(self, field.name)!r}. "
                    "Leave it unset. The loss is the KL to the target alone, and `alpha` bounds how far that moves."
                )

    @property
    def trust_region(self) -> float:
        """`alpha`, or the target's own default."""
        return _DEFAULT_ALPHA[self.target] if self.alpha is None else self.alpha

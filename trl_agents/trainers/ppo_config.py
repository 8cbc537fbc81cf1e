"""The settings of `PPOTrainer`."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_count, check_range
from trl_agents.trainers.inherited_options import refuse_unused_options
from trl_agents.trainers.options import BUILDS_A_PART, DEFINES_THE_RUN, Unset, chosen_option, option
from trl_agents.trainers.policy_gradient_config import PolicyGradientConfig


@dataclass
class PPOConfig(PolicyGradientConfig):
    """Settings of `PPOTrainer`: those of `GRPOConfig` that apply to episodes, and the critic's. Each has its help."""

    gamma: float = option(0.95, "The discount from one step to the next.")
    gae_lambda: float = option(0.95, "Lambda of GAE: 0 judges a step by the next value, 1 by the episode's end.")
    vf_coef: float = option(0.5, "The weight of the value loss in the gradient of the shared model.", BUILDS_A_PART)
    cliprange_value: float = option(0.5, "How far a rollout can move a value, in units of the largest return.")
    separate_value_model: bool = option(
        False, "A copy of the starting model gives the values, as in the papers.", BUILDS_A_PART
    )
    value_warmup_rollouts: int = option(2, "In so many rollouts at the start, only the critic is trained.")
    value_learning_rate: float | None = option(
        None,
        "Of the head, or of a separate model. If unset: by the head's width, or 10 times `learning_rate`.",
        BUILDS_A_PART,
    )

    # Inherited, with another default.
    tasks_per_rollout: int | Unset = chosen_option(
        128, "Tasks in one rollout, over all ranks. If unset, 64 on a CPU.", DEFINES_THE_RUN
    )
    num_generations: int = option(1, "Episodes for each task of a rollout.")

    def check(self) -> None:
        super().check()
        for name in ("gamma", "gae_lambda"):
            check_range(name, getattr(self, name), high=1)
        for name in ("vf_coef", "cliprange_value"):
            check_range(name, getattr(self, name))
        check_count("value_warmup_rollouts", self.value_warmup_rollouts, least=0)
        if self.value_learning_rate is not None:
            check_range("value_learning_rate", self.value_learning_rate, low=1e-12)
        refuse_unused_options(self, ["scale_rewards"], "Advantages are always whitened over the rollout.")

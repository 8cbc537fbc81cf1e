"""The settings of `PPOTrainer`."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_count, check_range
from trl_agents.trainers.inherited_options import refuse_unused_options
from trl_agents.trainers.options import BUILDS_A_PART, DEFINES_THE_RUN, Unset, chosen_option, option
from trl_agents.trainers.policy_gradient_config import PolicyGradientConfig


@dataclass
class PPOConfig(PolicyGradientConfig):
    """Settings of `PPOTrainer`: the options of `GRPOConfig` that apply to episodes, and the value model's."""

    gamma: float = option(0.95, "Discount factor per episode step.")
    gae_lambda: float = option(
        0.95,
        "Lambda of generalized advantage estimation (GAE). 0 bootstraps from the next step's value, and 1 uses the "
        "full return.",
    )
    vf_coef: float = option(
        0.5,
        "Weight of the value loss in the gradient of the model that the policy and the value head share.",
        BUILDS_A_PART,
    )
    cliprange_value: float = option(
        0.5, "Clip range for how far one rollout can move a value estimate, in units of the largest return."
    )
    separate_value_model: bool = option(
        False,
        "Use a separate copy of the starting model as the value model, as in the papers. By default, a value head is "
        "added to the policy.",
        BUILDS_A_PART,
    )
    value_warmup_rollouts: int = option(2, "Number of initial rollouts in which only the value model is trained.")
    value_learning_rate: float | None = option(
        None,
        "Learning rate of the value head or the separate value model. If unset, it is chosen from the head's width, "
        "or is 10 times `learning_rate` for a separate model.",
        BUILDS_A_PART,
    )

    # Inherited, with another default.
    tasks_per_rollout: int | Unset = chosen_option(
        128, "Number of tasks in one rollout, across all ranks. If unset, 128, or 64 on a CPU.", DEFINES_THE_RUN
    )
    num_generations: int = option(1, "Number of episodes played for each task in a rollout.")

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

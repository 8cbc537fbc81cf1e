"""The settings that the policy-gradient trainers share."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_range
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.options import INCIDENTAL, Unset, chosen_option, option


@dataclass
class PolicyGradientConfig(AgentConfig):
    format_penalty: float = option(0.1, "Penalty subtracted from the advantage of a step whose reply is malformed.")
    probability_floor: float | Unset = chosen_option(
        0.0,
        "In 'choose' mode, the loss pushes each action's probability up to this fraction of the uniform probability "
        "(less with more than 4 actions). 0 turns it off. If unset, 0.52 with the adaptive entropy bonus, or less if "
        "the starting policy explores little, and otherwise 0.",
    )

    # Inherited, and chosen by the trainer if unset.
    num_train_epochs: float | Unset = chosen_option(
        3.0, "Number of passes over the tasks. If unset, enough for 60 rollouts, and at least 3.", INCIDENTAL
    )
    temperature: float | Unset = chosen_option(
        1.0,
        "Sampling temperature in training. If unset, 1, or in 'choose' mode the lowest temperature of at least 1 at "
        "which the starting model explores.",
    )
    use_adaptive_entropy: bool | None = chosen_option(
        False,
        "Adapt the weight of the entropy bonus to hold the entropy at `entropy_target`. If unset, it is on, unless "
        "`temperature` or `entropy_coef` is set without `entropy_target`.",
    )
    entropy_target: float | Unset = chosen_option(
        0.2,
        "The entropy that the adaptive bonus aims for. If unset, 70 percent of the starting policy's entropy, and at "
        "most 0.2 per token when the model writes its replies.",
    )
    entropy_coef: float | Unset = chosen_option(
        0.0,
        "Weight of the entropy bonus, or its initial weight if it is adaptive. If unset, 0, or 0.1 with the adaptive "
        "bonus in 'choose' mode, for returns that differ by 1.",
    )
    entropy_coef_delta: float | Unset = chosen_option(
        0.005,
        "Step size by which the adaptive entropy bonus changes its weight. If unset, 0.005, or 0.02 in 'choose' mode, "
        "for returns that differ by 1. The default grows with the scale of the rewards.",
        INCIDENTAL,
    )
    entropy_coef_max: float | Unset = chosen_option(
        1.0,
        "Maximum weight of the adaptive entropy bonus. If unset, 1, growing with the scale of the rewards.",
        INCIDENTAL,
    )

    @property
    def holds_entropy(self) -> bool:
        """Whether the adaptive entropy bonus is on. Setting the exploration by hand turns it off by default."""
        if self.is_given("use_adaptive_entropy"):
            return bool(self.use_adaptive_entropy)
        explores_by_hand = self.is_given("temperature") or self.is_given("entropy_coef")
        return self.is_given("entropy_target") or not explores_by_hand

    def check(self) -> None:
        super().check()
        check_range("format_penalty", self.format_penalty)
        check_range("probability_floor", self.value_of("probability_floor"), high=1)
        if self.probability_floor and self.is_given("probability_floor") and self.action_mode != "choose":
            raise ValueError(
                f'`probability_floor` is set to {self.probability_floor!r}, but needs `action_mode="choose"`.'
            )
        for name in ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max"):
            check_range(name, self.value_of(name))
            if self.departs_from_default(name) and not self.holds_entropy:
                raise ValueError(f"`{name}` is set to {getattr(self, name)!r}, but needs `use_adaptive_entropy=True`.")

"""The settings that the trainers with a policy gradient share."""

from dataclasses import dataclass

from trl_agents._utils.checks import check_range
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.options import INCIDENTAL, Unset, chosen_option, option


@dataclass
class PolicyGradientConfig(AgentConfig):
    format_penalty: float = option(0.1, "Taken off the advantage of a step whose reply is malformed.")
    probability_floor: float | Unset = chosen_option(
        0.0,
        "In 'choose', each action is pushed up to this share of a uniform choice's probability, or less among more "
        "than 4 actions. If unset, it comes with the entropy controller.",
    )

    # Inherited, and chosen by the trainer if unset.
    num_train_epochs: float | Unset = chosen_option(
        3.0, "Passes over the tasks. If unset, enough for 60 rollouts, at least 3.", INCIDENTAL
    )
    temperature: float | Unset = chosen_option(
        1.0, "If unset, 'choose' gets the lowest from 1 on at which the model explores."
    )
    use_adaptive_entropy: bool | None = chosen_option(
        False, "Hold the entropy at `entropy_target`. If unset, on unless `temperature` or `entropy_coef` is set."
    )
    entropy_target: float | Unset = chosen_option(0.2, "If unset, a share of the entropy that the model starts with.")
    entropy_coef: float | Unset = chosen_option(
        0.0, "The weight of the entropy bonus, or the one that the controller starts at."
    )
    entropy_coef_delta: float | Unset = chosen_option(
        0.005, "The controller's step. If unset, it grows with the rewards.", INCIDENTAL
    )
    entropy_coef_max: float | Unset = chosen_option(
        1.0, "The controller's limit. If unset, it grows with the rewards.", INCIDENTAL
    )

    @property
    def holds_entropy(self) -> bool:
        """Whether the entropy controller is on. Someone who sets the exploration by hand has to ask for it."""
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

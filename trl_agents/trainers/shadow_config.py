"""The settings of `ShadowTrainer`."""

import json
from dataclasses import dataclass
from typing import Any

from trl_agents._utils.checks import check_range
from trl_agents.credit.lookup import find_method, make_settings
from trl_agents.credit.protocol import CreditSettings
from trl_agents.trainers.agent_config import AgentConfig, option
from trl_agents.trainers.unset import is_unset, unset

# If unset, these have the credit method's own default.
_BY_METHOD = ("gamma", "step_advantage_weight", "scale_rewards")


@dataclass
class ShadowConfig(AgentConfig):
    """Settings of `ShadowTrainer`: those of `GRPOConfig` that apply to episodes, and SHADOW's own."""

    credit_method: str = option(
        "shadow", "'shadow', 'gigpo', 'grpo', 'rloo', 'hgpo', 'graphgpo', 'crbc', a function or 'module:function'."
    )
    credit_options: dict[str, Any] | str | None = option(None, "The method's own settings. As a flag, in JSON.")
    gamma: float = option(unset(0.95), "The discount. If unset, 0.98 for 'crbc'.")
    gae_lambda: float = option(0.5, "Lambda of GAE: 0 judges a step by the next state, 1 by the episode's end.")
    dca_weight: float = option(6.0, "K, the extra weight of states with the same history. 0 turns DCA off.")
    separate_states: bool = option(True, "Keep look-alike states apart when they behave differently (DIS).")
    step_advantage_weight: float = option(unset(1.0), "The weight of the step term. If unset, 5 for 'crbc'.")
    format_penalty: float = option(0.1, "Taken off the advantage of a step whose reply is malformed.")
    probability_floor: float = option(
        unset(0.0),
        "In 'choose', each action is pushed up to this share of a uniform choice's probability, or less among more "
        "than 4 actions. If unset, it comes with the entropy controller.",
    )

    # Inherited, and chosen by the trainer if unset.
    scale_rewards: str = option(
        unset("none"), "'group' divides advantages by their deviation. If unset, 'hgpo' and 'graphgpo' do."
    )
    tasks_per_rollout: int = option(unset(16), "Tasks in one rollout, over all ranks. If unset, 8 on a CPU.")
    num_generations: int = option(
        unset(8), "Episodes for each task of a rollout. If unset, more in 'choose' on a CPU."
    )
    num_train_epochs: float = option(
        unset(3.0), "Passes over the tasks. If unset, enough for 60 rollouts, at least 3."
    )
    temperature: float = option(
        unset(1.0), "If unset, 'choose' gets the lowest from 1 on at which the model explores."
    )
    use_adaptive_entropy: bool | None = option(
        None, "Hold the entropy at `entropy_target`. If unset, on unless `temperature` or `entropy_coef` is set."
    )
    entropy_target: float = option(unset(0.2), "If unset, a share of the entropy that the model starts with.")
    entropy_coef: float = option(
        unset(0.0), "The weight of the entropy bonus, or the one that the controller starts at."
    )
    entropy_coef_delta: float = option(unset(0.005), "The controller's step. If unset, it grows with the rewards.")
    entropy_coef_max: float = option(unset(1.0), "The controller's limit. If unset, it grows with the rewards.")

    def __post_init__(self) -> None:
        super().__post_init__()
        settings = self.credit_settings()
        vars(self).update({name: getattr(settings, name) for name in _BY_METHOD})

    @property
    def holds_entropy(self) -> bool:
        """Whether the entropy controller is on. Someone who sets the exploration by hand has to ask for it."""
        if not self.left_unset("use_adaptive_entropy"):
            return bool(self.use_adaptive_entropy)
        return not self.left_unset("entropy_target") or all(map(self.left_unset, ("temperature", "entropy_coef")))

    def open_defaults(self) -> dict[str, Any]:
        defaults = {name: value for name, value in super().open_defaults().items() if name not in _BY_METHOD}
        return defaults | {"use_adaptive_entropy": False}

    def check(self) -> None:
        super().check()
        check_range("probability_floor", self.probability_floor, high=1)
        if self.probability_floor and not self.left_unset("probability_floor") and self.action_mode != "choose":
            raise ValueError(
                f'`probability_floor` is set to {self.probability_floor!r}, but needs `action_mode="choose"`.'
            )
        for name in ("entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max"):
            check_range(name, getattr(self, name))
            given = getattr(self, name) != getattr(ShadowConfig, name) and not self.left_unset(name)
            if given and not self.holds_entropy:
                raise ValueError(f"`{name}` is set to {getattr(self, name)!r}, but needs `use_adaptive_entropy=True`.")
        self.credit_method = find_method(self.credit_method, "credit_method")
        if isinstance(self.credit_options, str):
            self.credit_options = json.loads(self.credit_options)
        if not isinstance(self.credit_options, dict | None):
            raise ValueError(f"`credit_options` is {self.credit_options!r:.80}. Use a dict.")
        self.credit_settings()
        if self.num_generations < 2:
            raise ValueError("`num_generations` is 1, but credit comes from comparing episodes. Use at least 2.")

    def credit_settings(self) -> CreditSettings:
        names = ("gae_lambda", "dca_weight", "separate_states", "format_penalty", *_BY_METHOD)
        given = {name: value for name in names if not is_unset(value := getattr(self, name))}
        return make_settings(self.credit_method, options=self.credit_options, **given)

"""The settings of `ShadowTrainer`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from trl_agents._utils.checks import check_count, check_range
from trl_agents.credit.lookup import find_method, make_settings
from trl_agents.credit.protocol import CreditSettings
from trl_agents.trainers.hindsight_config import HindsightConfig
from trl_agents.trainers.inherited_options import refuse_unused_options
from trl_agents.trainers.options import DEFINES_THE_RUN, Role, Unset, chosen_option, option
from trl_agents.trainers.policy_gradient_config import PolicyGradientConfig
from trl_agents.trainers.safe_settings import HIDDEN, refuse_placeholder

# If unset, these have the credit method's own default.
_BY_METHOD = ("gamma", "step_advantage_weight", "scale_rewards")
# The one for tokens is OPID's (arXiv 2606.26790).
_HINDSIGHT_WEIGHTS = {"choose": 1.0, "generate": 0.001, "tool": 0.001}


@dataclass
class ShadowConfig(PolicyGradientConfig, HindsightConfig):
    """Settings of `ShadowTrainer`: those of `GRPOConfig` that apply to episodes, and its own. Each has its help."""

    credit_method: str = option(
        "shadow",
        "'shadow', 'shadow_plus', 'gigpo', 'grpo', 'rloo', 'hgpo', 'graphgpo', 'crbc', a function or "
        "'module:function'.",
        Role("refuse", is_fixed=True),
    )
    credit_options: dict[str, Any] | str | None = option(None, "The method's own settings. As a flag, in JSON.")
    gamma: float | Unset = option(None, "The discount. If unset, 0.95, or 0.98 for 'crbc'.")
    gae_lambda: float = option(0.5, "Lambda of GAE: 0 judges a step by the next state, 1 by the episode's end.")
    dca_weight: float = option(
        6.0, "K in the paper: the extra weight of states that were reached by the same history. 0 turns it off."
    )
    separate_states: bool = option(True, "Keep look-alike states apart when they behave differently (DIS).")
    state_matching: str | Unset = chosen_option(
        "exact",
        "'exact' compares observations as they are, as in the paper. 'learned' leaves out their noise, such as clocks "
        "and ids. If unset, 'learned' from the first rollout that shows noise.",
    )
    step_advantage_weight: float | Unset = option(None, "The weight of the step term. If unset, 1, or 5 for 'crbc'.")
    information_bonus: float | Unset = chosen_option(
        0.0,
        "A fading bonus for steps whose outcome tells about the task, as a multiple of the mean size of the "
        "advantages. If unset, 'choose' gets 1.5 with the entropy controller.",
    )
    dynamic_sampling: bool = option(False, "Play a new task in the place of a group whose returns are all equal.")
    max_sampling_rounds: int = option(10, "With dynamic sampling, the most tasks that are tried for one group.")
    hindsight_weight: float | None = option(
        None, "With a critic, the weight of its loss. If unset, 1 in 'choose' and 0.001 in 'generate'."
    )

    # Inherited, with another default or chosen by the trainer if unset.
    target: str = option("ratio", "With a critic: 'ratio' does not move on idle feedback. 'product' is RICOL's Eq. 1.")
    scale_rewards: str | Unset = option(
        None, "'group' divides advantages by their deviation. If unset, 'hgpo' and 'graphgpo' do."
    )
    tasks_per_rollout: int | Unset = chosen_option(
        16, "Tasks in one rollout, over all ranks. If unset, 8 on a CPU.", DEFINES_THE_RUN
    )
    num_generations: int | Unset = chosen_option(
        8, "Episodes for each task of a rollout. If unset, more in 'choose' on a CPU."
    )

    @property
    def weight_of_hindsight(self) -> float:
        """`hindsight_weight`, or the action mode's own default."""
        if self.hindsight_weight is None:
            return _HINDSIGHT_WEIGHTS[self.value_of("action_mode")]
        return self.hindsight_weight

    def fallbacks(self) -> dict[str, Any]:
        of_method = make_settings(self.credit_method, options=self.credit_options)
        return super().fallbacks() | {name: getattr(of_method, name) for name in _BY_METHOD}

    def exported_settings(self) -> dict[str, Any]:
        settings = super().exported_settings() | {"credit_method": str(self.credit_method)}
        if isinstance(getattr(self.credit_method, "function", None), partial):
            # Its name alone would bring the function back without the arguments.
            settings["credit_method"] = f"{HIDDEN} arguments of {self.credit_method}>"
        return settings

    def check(self) -> None:
        refuse_placeholder("credit_method", self.credit_method)
        self.credit_method = find_method(self.credit_method, "credit_method")
        if isinstance(self.credit_options, str):
            with suppress(ValueError):
                self.credit_options = json.loads(self.credit_options)
        if not isinstance(self.credit_options, dict | None):
            raise ValueError("`credit_options` is neither a dict nor the JSON of one.")
        super().check()
        self.credit_settings()
        check_range("hindsight_weight", self.weight_of_hindsight)
        check_range("information_bonus", self.value_of("information_bonus"))
        check_count("max_sampling_rounds", self.max_sampling_rounds)
        if not self.dynamic_sampling:
            refuse_unused_options(self, ["max_sampling_rounds"], "It needs `dynamic_sampling=True`.")
        if self.num_generations == 1:
            raise ValueError("`num_generations` is 1, but credit comes from comparing episodes. Use at least 2.")

    def credit_settings(self) -> CreditSettings:
        """Return what the credit method is called with."""
        names = ("gae_lambda", "dca_weight", "separate_states", "format_penalty", "state_matching", *_BY_METHOD)
        given = {name: getattr(self, name) for name in names}
        return make_settings(self.credit_method, options=self.credit_options, **given)

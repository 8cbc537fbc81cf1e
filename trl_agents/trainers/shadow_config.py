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
# The weight for token-level modes is from OPID (arXiv 2606.26790).
_HINDSIGHT_WEIGHTS = {"choose": 1.0, "generate": 0.001, "tool": 0.001}


@dataclass
class ShadowConfig(PolicyGradientConfig, HindsightConfig):
    """Settings of `ShadowTrainer`: the options of `GRPOConfig` that apply to episodes, and SHADOW's own."""

    credit_method: str = option(
        "shadow",
        "The credit assignment method that turns rewards into advantages: 'shadow', 'shadow_plus', 'gigpo', 'grpo', "
        "'rloo', 'hgpo', 'graphgpo', 'crbc', a function or 'module:function'.",
        Role("refuse", is_fixed=True),
    )
    credit_options: dict[str, Any] | str | None = option(
        None, "Options specific to `credit_method`, as a dict, or as JSON on the command line."
    )
    gamma: float | Unset = option(None, "Discount factor per episode step. If unset, 0.95, or 0.98 for 'crbc'.")
    gae_lambda: float = option(
        0.5,
        "Lambda of generalized advantage estimation (GAE). 0 bootstraps from the next state's value, and 1 uses the "
        "full return.",
    )
    dca_weight: float = option(
        6.0, "Extra weight given to states that were reached by the same history (K in the paper). 0 turns it off."
    )
    separate_states: bool = option(
        True, "Treat states that look alike as different when they behave differently (DIS in the paper)."
    )
    state_matching: str | Unset = chosen_option(
        "exact",
        "How observations are matched to find equal states. 'exact' compares them verbatim, as in the paper. "
        "'learned' ignores noise such as timestamps and ids. If unset, 'exact' until a rollout shows noise, then "
        "'learned'.",
    )
    step_advantage_weight: float | Unset = option(
        None, "Weight of the step-level term of the advantage. If unset, 1, or 5 for 'crbc'."
    )
    information_bonus: float | Unset = chosen_option(
        0.0,
        "A decaying bonus for steps whose outcome reveals information about the task, as a multiple of the mean "
        "absolute advantage. If unset, 1.5 in 'choose' mode with the adaptive entropy bonus (8 for a model with under "
        "200M parameters and no `label_actions`), and otherwise 0.",
    )
    dynamic_sampling: bool = option(
        False,
        "Replace each group whose returns are all equal by playing a new task. Replaced groups are not saved. Episode "
        "metrics describe the first tasks drawn, but `environment_steps` counts all.",
    )
    max_sampling_rounds: int = option(10, "With `dynamic_sampling`, the maximum number of tasks tried for one group.")
    hindsight_weight: float | None = option(
        None,
        "With a critic, the weight of the hindsight loss. If unset, 1 in 'choose' mode and 0.001 in the other modes.",
    )

    # Inherited, with another default or chosen by the trainer if unset.
    target: str = option(
        "ratio",
        "With a critic, how its feedback becomes the target policy. 'ratio' leaves the policy unchanged by "
        "uninformative feedback. 'product' is Eq. 1 of the RICOL paper.",
    )
    scale_rewards: str | Unset = option(
        None,
        "'group' divides advantages by their standard deviation, and 'none' leaves them unscaled. If unset, 'group' "
        "for 'hgpo' and 'graphgpo', and otherwise 'none'.",
    )
    tasks_per_rollout: int | Unset = chosen_option(
        16, "Number of tasks in one rollout, across all ranks. If unset, 16, or 8 on a CPU.", DEFINES_THE_RUN
    )
    num_generations: int | Unset = chosen_option(
        8,
        "Number of episodes played for each task in a rollout (the group size). If unset, 8, or up to 64 in 'choose' "
        "mode on a CPU.",
    )

    @property
    def weight_of_hindsight(self) -> float:
        """`hindsight_weight`, or the action mode's own default."""
        if self.hindsight_weight is None:
            return _HINDSIGHT_WEIGHTS[self.value_of("action_mode")]
        return self.hindsight_weight

    def fallbacks(self) -> dict[str, Any]:
        method_settings = make_settings(self.credit_method, options=self.credit_options)
        return super().fallbacks() | {name: getattr(method_settings, name) for name in _BY_METHOD}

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
        """Return the settings that are passed to the credit method."""
        names = ("gae_lambda", "dca_weight", "separate_states", "format_penalty", "state_matching", *_BY_METHOD)
        given = {name: getattr(self, name) for name in names}
        return make_settings(self.credit_method, options=self.credit_options, **given)

"""The settings of `ShadowTrainer`."""

from dataclasses import dataclass

from trl_agents.checks import check_choice
from trl_agents.credit.methods import METHODS, CreditSettings
from trl_agents.trainers.agent_config import AgentConfig, option


@dataclass
class ShadowConfig(AgentConfig):
    """Settings of `ShadowTrainer`: those of `GRPOConfig` that apply to episodes, and SHADOW's own."""

    credit_method: str = option("shadow", "'shadow', 'gigpo', 'grpo' or 'rloo'.")
    gamma: float = option(0.95, "The discount.")
    gae_lambda: float = option(0.5, "Lambda of GAE: 0 judges a step by the next state, 1 by the episode's end.")
    dca_weight: float = option(6.0, "K, the extra weight of states with the same history. 0 turns DCA off.")
    separate_states: bool = option(True, "Keep look-alike states apart when they behave differently (DIS).")
    step_advantage_weight: float = option(1.0, "The weight of the step term beside the episode term.")
    format_penalty: float = option(0.1, "Taken off the advantage of a step whose reply is malformed.")

    def check(self) -> None:
        super().check()
        check_choice("credit_method", self.credit_method, METHODS)
        self.credit_settings()
        if self.num_generations < 2:
            raise ValueError("`num_generations` is 1, but credit comes from comparing episodes. Use at least 2.")

    def credit_settings(self) -> CreditSettings:
        return CreditSettings(
            method=self.credit_method,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            dca_weight=self.dca_weight,
            separate_states=self.separate_states,
            scale_rewards=self.scale_rewards,
            step_advantage_weight=self.step_advantage_weight,
            format_penalty=self.format_penalty,
        )

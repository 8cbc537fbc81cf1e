"""The settings of `ImitationTrainer`."""

from dataclasses import dataclass

from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.inherited_options import POLICY_GRADIENT_OPTIONS, refuse_unused_options
from trl_agents.trainers.options import DEFINES_THE_RUN, option


@dataclass
class ImitationConfig(AgentConfig):
    """Settings of `ImitationTrainer`: the options of `GRPOConfig` that apply to it, and its own."""

    reply_template: str = option(
        "<think>I choose {action}.</think><action>{action}</action>",
        "In 'generate' mode, the reply to train on when a step has an action but no reply. It must contain {action}.",
    )

    # Inherited, with a different default or a more specific meaning.
    tasks_per_rollout: int = option(
        16,
        "Number of demonstrations in one batch, or of tasks in one rollout for the expert to label.",
        DEFINES_THE_RUN,
    )
    num_generations: int = option(
        1, "Number of episodes played for each task when the expert labels the policy's states."
    )

    def check(self) -> None:
        super().check()
        if not isinstance(self.reply_template, str) or "{action}" not in self.reply_template:
            raise ValueError(f"`reply_template` is {self.reply_template!r}. Use a text with {{action}} in it.")
        refuse_unused_options(self, POLICY_GRADIENT_OPTIONS, "The loss is the cross-entropy alone.")

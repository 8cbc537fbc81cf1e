"""The settings of `RICOLTrainer`."""

from dataclasses import dataclass

from trl_agents.trainers.hindsight_config import HindsightConfig
from trl_agents.trainers.inherited_options import POLICY_GRADIENT_OPTIONS, refuse_unused_options
from trl_agents.trainers.options import DEFINES_THE_RUN, option

_CLIPPING = ("epsilon", "epsilon_high", "delta")


@dataclass
class RICOLConfig(HindsightConfig):
    """Settings of `RICOLTrainer`: the options of `GRPOConfig` that apply to it, and RICOL's own."""

    # Inherited, with another default.
    action_mode: str = option(
        "choose",
        "How the model acts. 'choose', as in the paper: it picks one of the admissible actions. In 'generate' it "
        "writes its reply, and the feedback gives each token an advantage.",
        DEFINES_THE_RUN,
    )
    num_generations: int = option(1, "Number of episodes played for each task in a rollout.")

    def check(self) -> None:
        super().check()
        if self.action_mode == "choose":
            reason = "The loss is the KL to the target alone, and `alpha` bounds how far that moves."
            refuse_unused_options(self, (*POLICY_GRADIENT_OPTIONS, "max_completion_length"), reason)
        else:
            reason = "The loss is the clipped gradient of the feedback's advantages alone."
            refuse_unused_options(self, set(POLICY_GRADIENT_OPTIONS) - set(_CLIPPING), reason)

"""A critic that repeats what the environment's expert would do."""

import random
from collections.abc import Sequence

from trl_agents._utils.checks import check_choice, check_range
from trl_agents.reflection.requests import CriticRequest
from trl_agents.reflection.verdicts import STYLES, naming, verdict


class ScriptedCritic:
    """Gives the environment expert's advice as feedback, with a chosen error rate (section 4.2 of the paper).

    Args:
        accuracy: The probability that a feedback is right. Chance is 0.5 for "verdict", and one over the number of
            actions for "name".
        style: "name" names the better action. "verdict" says only whether to maintain or change the one taken.
    """

    uses_expert = True
    last_problem = (
        "the environment named no admissible `expert_action`. Set it in each TimeStep, or use a model as the critic"
    )

    def __init__(self, accuracy: float = 1.0, style: str = "name") -> None:
        check_range("accuracy", accuracy, 0, 1)
        check_choice("style", style, STYLES)
        self.accuracy = accuracy
        self.style = style

    def __call__(self, requests: Sequence[CriticRequest]) -> list[str | None]:
        return [self._feedback(request) for request in requests]

    def _feedback(self, request: CriticRequest) -> str | None:
        step = request.steps[0]
        rng = random.Random(request.seed)
        if step.expert_action is None or step.expert_action not in step.actions:
            return None
        truthful = rng.random() < self.accuracy
        if self.style == "verdict":
            return verdict(step.action, maintain=(step.action == step.expert_action) == truthful)
        others = [action for action in step.actions if action != step.expert_action]
        return naming(step.expert_action if truthful or not others else rng.choice(others))

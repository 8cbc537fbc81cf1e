"""RICOL's premise: that feedback in the prompt moves the policy towards what the feedback advises."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trl_agents.episodes import Step
from trl_agents.reflection.records import Reflection
from trl_agents.reflection.verdicts import naming, verdict


@dataclass(frozen=True)
class Uptake:
    """The mean probability of the advised actions, over so many `steps`, without and with the feedback."""

    steps: int
    without: float
    with_feedback: float

    @property
    def gain(self) -> float:
        """The share of the probability on other actions that the feedback moves to the advised ones."""
        return (self.with_feedback - self.without) / (1 - self.without)


def measure_uptake(steps: Sequence[Step], reflections: Sequence[Reflection | None]) -> Uptake | None:
    """Over the steps at which the advice is against the reader's own leaning. None if there are none."""
    pairs = []
    for step, reflection in zip(steps, reflections, strict=True):
        if reflection and (advised := advised_actions(reflection.feedback, step)):
            places = [step.actions.index(action) for action in advised]
            before, after = (
                sum(probs[i] for i in places) for probs in (reflection.reader_probs, reflection.feedback_probs)
            )
            pairs += [(before, after)] * (before < 0.5)
    return Uptake(len(pairs), *map(fmean, zip(*pairs, strict=True))) if pairs else None


def advised_actions(feedback: str, step: Step) -> list[str]:
    """By the built-in critics' closing sentence, or else the one other action that is mentioned, or the expert's."""
    others = [action for action in step.actions if action != step.action]
    by_sentence = {naming(action): [action] for action in step.actions}
    by_sentence |= {verdict(step.action, False): others, verdict(step.action, True): [step.action]}
    if advised := next((some for sentence, some in by_sentence.items() if feedback.endswith(sentence)), None):
        return advised
    # Longest first, so that "go right" is not taken for "go" as well.
    pattern = "|".join(map(re.escape, sorted(step.actions, key=len, reverse=True)))
    found = {text.lower() for text in re.findall(rf"(?<!\w)(?:{pattern})(?!\w)", feedback, re.IGNORECASE)}
    mentioned = [action for action in others if action.lower() in found]
    if len(mentioned) == 1:
        return mentioned
    return [step.expert_action] if step.expert_action in step.actions else []

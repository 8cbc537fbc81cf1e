"""Measures RICOL's premise, that feedback in the prompt moves the policy towards the advised action."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trl_agents.episodes import Step
from trl_agents.reflection.records import Reflection
from trl_agents.reflection.verdicts import naming, verdict


@dataclass(frozen=True)
class Uptake:
    """The mean probability of the advised actions without and with the feedback. `steps` counts the steps averaged."""

    steps: int
    without: float
    with_feedback: float

    @property
    def gain(self) -> float:
        """The share of the probability on other actions that the feedback moves to the advised ones."""
        return (self.with_feedback - self.without) / (1 - self.without)


def measure_uptake(steps: Sequence[Step], reflections: Sequence[Reflection | None]) -> Uptake | None:
    """Measure the uptake at steps where the advised actions had a probability below 0.5. Return None if none did."""
    without = []
    with_feedback = []
    for step, reflection in zip(steps, reflections, strict=True):
        if not reflection:
            continue
        advised = advised_actions(reflection.feedback, step)
        if not advised:
            continue
        indices = [step.actions.index(action) for action in advised]
        before = sum(reflection.reader_probs[i] for i in indices)
        after = sum(reflection.feedback_probs[i] for i in indices)
        if before < 0.5:
            without.append(before)
            with_feedback.append(after)
    if not without:
        return None
    return Uptake(steps=len(without), without=fmean(without), with_feedback=fmean(with_feedback))


def advised_actions(feedback: str, step: Step) -> list[str]:
    """Return the actions that the feedback advises.

    They come from a built-in critic's closing sentence. Failing that, the advice is the only other action that the
    feedback mentions, or else the expert's action.
    """
    others = [action for action in step.actions if action != step.action]
    by_sentence = {naming(action): [action] for action in step.actions}
    by_sentence |= {verdict(step.action, False): others, verdict(step.action, True): [step.action]}
    advised = next((actions for sentence, actions in by_sentence.items() if feedback.endswith(sentence)), None)
    if advised:
        return advised
    # Longer actions are tried first, so that "go right" does not also match "go".
    pattern = "|".join(map(re.escape, sorted(step.actions, key=len, reverse=True)))
    found = {text.lower() for text in re.findall(rf"(?<!\w)(?:{pattern})(?!\w)", feedback, re.IGNORECASE)}
    mentioned = [action for action in others if action.lower() in found]
    if len(mentioned) == 1:
        return mentioned
    return [step.expert_action] if step.expert_action in step.actions else []

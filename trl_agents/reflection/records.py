"""The columns and metrics that RICOL records about a rollout's feedback."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pyarrow as pa

from trl_agents.episodes import Step
from trl_agents.reflection.verdicts import agrees_with_expert


@dataclass(frozen=True)
class Reflection:
    """A step's feedback, and its effect on the teacher, which is the model that reads it.

    Attributes:
        feedback_probs, target, reader_probs: In "choose", over the actions: the teacher's probabilities with the
            feedback in its prompt (pi'), the target, and the teacher's without the feedback.
        token_advantages: In "generate", what the feedback adds to each sampled token's log-probability.
    """

    feedback: str
    feedback_probs: tuple[float, ...] = ()
    target: tuple[float, ...] = ()
    reader_probs: tuple[float, ...] = ()
    token_advantages: tuple[float, ...] = ()

    def for_the_loss(self) -> dict[str, Any]:
        return {"target": self.target} if self.target else {"advantage": self.token_advantages}


def reflection_columns(
    steps: Sequence[Step], reflections: Sequence[Reflection | None], uses_expert: bool, by_token: bool
) -> dict[str, pa.Array]:
    """Return the feedback columns of the saved rollout. They are null where a step had no usable feedback."""
    floats = pa.list_(pa.float64())
    names = ["token_advantages"] if by_token else ["feedback_probs", "target"]
    columns = {"feedback": pa.array([r.feedback if r else None for r in reflections], pa.string())}
    if not by_token:
        columns["action_probs"] = pa.array([_probs(step) for step in steps], floats)
    for name in names:
        columns[name] = pa.array([getattr(r, name) if r else None for r in reflections], floats)
    columns["critic_uses_expert"] = pa.array([uses_expert] * len(steps), pa.bool_())
    return columns


def reflection_metrics(steps: Sequence[Step], reflections: Sequence[Reflection | None]) -> dict[str, float]:
    """Return the feedback metrics, averaged over the steps with feedback. A metric without data is omitted."""
    pairs = [(step, reflection) for step, reflection in zip(steps, reflections, strict=True) if reflection]
    chosen = [(step, reflection) for step, reflection in pairs if reflection.target]
    expert = [(r, s.actions.index(s.expert_action)) for s, r in chosen if s.expert_action in s.actions]
    judged = (agrees_with_expert(reflection.feedback, step) for step, reflection in pairs)
    figures: dict[str, Sequence[float]] = {
        "skipped_rate": [reflection is None for reflection in reflections],
        "accuracy": [right for right in judged if right is not None],
        "policy_shift": [
            _total_variation(reflection.reader_probs, reflection.feedback_probs) for _, reflection in chosen
        ],
        "target_shift": [_total_variation(_probs(step), reflection.target) for step, reflection in chosen],
        "token_shift": [abs(shift) for _, reflection in pairs for shift in reflection.token_advantages],
        "expert_prob_without": [reflection.reader_probs[i] for reflection, i in expert],
        "expert_prob_with": [reflection.feedback_probs[i] for reflection, i in expert],
    }
    return {f"feedback/{name}": fmean(values) for name, values in figures.items() if values}


def _probs(step: Step) -> list[float]:
    return [math.exp(logp) for logp in step.decision.response.logps] if step.decision.response else []


def _total_variation(p: Sequence[float], q: Sequence[float]) -> float:
    """Return the probability mass that has to move to turn `p` into `q`."""
    return sum(abs(a - b) for a, b in zip(p, q, strict=True)) / 2

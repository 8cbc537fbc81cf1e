"""What RICOL stores and logs about a rollout's feedback."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import pyarrow as pa

from trl_agents.episodes import Step
from trl_agents.reflection.verdicts import agrees_with_expert


@dataclass(frozen=True)
class Reflection:
    """A step's feedback, and over its actions: its reader with that in the prompt (pi'), the target, and the reader
    without it."""

    feedback: str
    feedback_probs: tuple[float, ...]
    target: tuple[float, ...]
    reader_probs: tuple[float, ...]


def reflection_columns(
    steps: Sequence[Step], reflections: Sequence[Reflection | None], uses_expert: bool
) -> dict[str, pa.Array]:
    """The rollout's columns. They are null where a step had no usable feedback."""
    floats = pa.list_(pa.float64())
    return {
        "feedback": pa.array([r and r.feedback for r in reflections], pa.string()),
        "action_probs": pa.array([_probs(step) for step in steps], floats),
        "feedback_probs": pa.array([r and r.feedback_probs for r in reflections], floats),
        "target": pa.array([r and r.target for r in reflections], floats),
        "critic_uses_expert": pa.array([uses_expert] * len(steps), pa.bool_()),
    }


def reflection_metrics(steps: Sequence[Step], reflections: Sequence[Reflection | None]) -> dict[str, float]:
    """Means over the steps with feedback. A figure that no step has is left out."""
    pairs = [(step, reflection) for step, reflection in zip(steps, reflections, strict=True) if reflection]
    expert = [(s, r, s.actions.index(s.expert_action)) for s, r in pairs if s.expert_action in s.actions]
    judged = (agrees_with_expert(reflection.feedback, step) for step, reflection in pairs)
    figures: dict[str, Sequence[float]] = {
        "skipped_rate": [reflection is None for reflection in reflections],
        "accuracy": [right for right in judged if right is not None],
        "policy_shift": [_distance(reflection.reader_probs, reflection.feedback_probs) for _, reflection in pairs],
        "target_shift": [_distance(_probs(step), reflection.target) for step, reflection in pairs],
        "expert_prob_without": [reflection.reader_probs[i] for _, reflection, i in expert],
        "expert_prob_with": [reflection.feedback_probs[i] for _, reflection, i in expert],
    }
    return {f"feedback/{name}": fmean(values) for name, values in figures.items() if values}


def _probs(step: Step) -> list[float]:
    return [math.exp(logp) for logp in step.decision.response.logps] if step.decision.response else []


def _distance(p: Sequence[float], q: Sequence[float]) -> float:
    """Total variation: how much probability changed hands."""
    return sum(abs(a - b) for a, b in zip(p, q, strict=True)) / 2

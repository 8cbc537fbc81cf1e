"""Objectives: each makes samples from a rollout, and gives a loss on them. A trainer sums a weighted list of them."""

from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch
from trl_agents.objectives.batching import Sample

__all__ = ["Objective", "Rollout", "RolloutData", "Sample", "ScoredBatch"]

"""Objectives build samples from a rollout and compute a loss on them. A trainer sums their weighted losses."""

from trl_agents.objectives.base import Objective, Rollout, RolloutData, ScoredBatch
from trl_agents.objectives.batching import Sample

__all__ = ["Objective", "Rollout", "RolloutData", "Sample", "ScoredBatch"]

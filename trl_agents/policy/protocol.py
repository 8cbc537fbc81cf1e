"""The policy interface that the rollout loop uses, and a random policy."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from trl_agents.episodes import Decision, Situation

# One decision for each situation, from that situation's own seed.
Policy = Callable[[Sequence[Situation], Sequence[int]], list[Decision]]


class StreamingPolicy(ABC):
    """A policy that takes situations at any time, and answers each as soon as it can."""

    @abstractmethod
    def add(self, key: Hashable, situation: Situation, seed: int) -> None:
        """Ask for a decision."""

    @abstractmethod
    def advance(self) -> dict[Any, Decision]:
        """Do some of the work, and return the decisions that were made, by their keys."""

    def __call__(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
        for key, (situation, seed) in enumerate(zip(situations, seeds, strict=True)):
            self.add(key, situation, seed)
        decisions: dict[int, Decision] = {}
        while len(decisions) < len(situations):
            decisions |= self.advance()
        return [decisions[key] for key in range(len(situations))]


def random_policy(situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
    """Pick uniformly among the admissible actions: the baseline that a result should be read against."""
    return [
        Decision(random.Random(seed).choice(situation.actions or ("",)))
        for situation, seed in zip(situations, seeds, strict=True)
    ]

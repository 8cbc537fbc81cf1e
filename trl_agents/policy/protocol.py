"""What the loop asks of a policy, and the simplest policy that does it."""

import random
from collections.abc import Callable, Sequence

from trl_agents.episodes import Decision, Situation

# One decision for each situation, from that situation's own seed.
Policy = Callable[[Sequence[Situation], Sequence[int]], list[Decision]]


def random_policy(situations: Sequence[Situation], seeds: Sequence[int]) -> list[Decision]:
    """Pick uniformly among the admissible actions: the baseline that a result should be read against."""
    return [
        Decision(random.Random(seed).choice(situation.actions or ("",)))
        for situation, seed in zip(situations, seeds, strict=True)
    ]

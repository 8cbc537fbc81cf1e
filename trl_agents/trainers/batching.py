"""From a rollout's samples to updates, and from an update to each rank's micro-batches."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from trl_agents.episodes import Draw, Query
from trl_agents.policy.prefix_tree import pack


@dataclass(frozen=True)
class Sample:
    """One step to train on. A trainer adds what its loss needs.

    Attributes:
        units: What the step counts for in the mean that is the loss: its tokens in "generate", 1 in "choose".
    """

    draw: Draw
    units: int


@dataclass(frozen=True)
class MicroBatch:
    """The work of one forward pass.

    Attributes:
        queries: The distinct queries.
        samples: For each query, the samples that share it.
        weight: What the summed loss is multiplied by. It is the same all through an update, and 0 for filler.
    """

    queries: Sequence[Query]
    samples: Sequence[Sequence[Sample]]
    weight: float


def cut_into_updates(samples: Sequence[Sample], count: int, seed: int) -> list[list[Sample]]:
    """Shuffle the samples into `count` updates of even size, or fewer so that none is empty.

    Samples with the same prompt stay side by side, so that the prompt is computed about once in the whole pass.
    """
    by_prompt = defaultdict(list)
    for sample in samples:
        by_prompt[sample.draw.query.prompt].append(sample)
    clusters = list(by_prompt.values())
    random.Random(seed).shuffle(clusters)
    shuffled = [sample for cluster in clusters for sample in cluster]
    count = min(count, len(shuffled))
    return [shuffled[start:end] for start, end in pairwise(len(shuffled) * i // count for i in range(count + 1))]


def micro_batches(
    update: Iterable[Sample], max_queries: int, max_tokens: int, share_prefixes: bool, rank: int, ranks: int
) -> list[MicroBatch]:
    """One rank's share of an update. Every rank gets the same number of passes, since they wait for each other."""
    by_query: dict[Query, list[Sample]] = defaultdict(list)
    for sample in update:
        by_query[sample.draw.query].append(sample)
    # Gradients are averaged over the ranks, so each rank's sum is scaled up by their number.
    weight = ranks / sum(sample.units for samples in by_query.values() for sample in samples)
    batches = [
        MicroBatch(queries, [by_query[query] for query in queries], weight)
        for queries in pack(by_query, min(max_queries, -(-len(by_query) // ranks)), max_tokens, share_prefixes)
    ]
    filler = replace(batches[0], queries=batches[0].queries[:1], samples=batches[0].samples[:1], weight=0.0)
    return [*batches, *[filler] * (-len(batches) % ranks)][rank::ranks]

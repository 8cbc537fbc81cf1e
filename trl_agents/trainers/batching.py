"""From a rollout's samples to updates, and from an update to each rank's micro-batches."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from trl_agents.episodes import Draw, Query
from trl_agents.policy.prefix_tree import PrefixTree, in_prefix_order, pack, padded_size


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
    shares = [
        list(pack(share, max_queries, max_tokens, share_prefixes))
        for share in _even_shares(by_query, ranks, share_prefixes)
    ]
    passes, own = max(map(len, shares)), shares[rank]
    # Halving a pass costs one more copy of a prefix, where filler costs a whole prompt.
    while own and len(own) < passes and len(largest := max(own, key=len)) > 1:
        at, half = own.index(largest), len(largest) // 2
        own[at : at + 1] = largest[:half], largest[half:]
    batches = [MicroBatch(queries, [by_query[query] for query in queries], weight) for queries in own]
    cheapest = min(by_query, key=lambda query: len(query.prompt))
    return batches + [MicroBatch([cheapest], [by_query[cheapest]], 0.0)] * (passes - len(batches))


def _even_shares(queries: Iterable[Query], ranks: int, share_prefixes: bool) -> list[list[Query]]:
    """Runs of like queries, one for each rank, that have about the same number of tokens to compute."""
    ordered = in_prefix_order(queries)
    if ranks == 1:
        return [ordered]
    tree, ends = PrefixTree(), [0]
    for query in ordered:
        tree.add_query(query)
        ends.append(len(tree) if share_prefixes else ends[-1] + padded_size([query]))
    shares: list[list[Query]] = [[] for _ in range(ranks)]
    for query, (start, end) in zip(ordered, pairwise(ends), strict=True):
        shares[min((start + end) * ranks // (2 * ends[-1]), ranks - 1)].append(query)
    return shares

"""Splits a rollout's samples into updates, and an update into each rank's micro-batches."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from typing import Any

from trl_agents.episodes import Query, Response
from trl_agents.models.prefix_tree import Packing, PrefixTree, padded_size

_RUNS_PER_UPDATE = 16


@dataclass(frozen=True)
class Sample:
    """One step to train on. `Rollout.sample` makes one.

    Attributes:
        response: The prompt and the reply, in token ids.
        units: The step's count in the loss's denominator: its number of tokens in "generate", 1 in "choose".
        values: The inputs of the objective's loss, by name.
        idle: Whether it is known to add no gradient. If so, it counts in the denominator but is not computed.
        objective: The index of its objective in the trainer's list.
        reference: The reference model's token log-probabilities of each reply, if they were precomputed.
    """

    response: Response
    units: int
    values: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    idle: bool = False
    objective: int = 0
    reference: tuple[tuple[float, ...], ...] | None = None


@dataclass(frozen=True)
class MicroBatch:
    """The inputs of one forward pass.

    Attributes:
        queries: The prompts and replies to score.
        samples: For each query, the samples that share it.
        weight: The loss multiplier: the number of ranks, since their gradients are averaged, or 0 for a filler batch.
    """

    queries: Sequence[Query]
    samples: Sequence[Sequence[Sample]]
    weight: float


def cut_into_updates(samples: Sequence[Sample], count: int, seed: int) -> list[list[Sample]]:
    """Shuffle the samples into `count` updates of even size, or fewer so that none is empty.

    The shuffle moves short runs of similar prompts, nearly always from one task. A forward pass then has many shared
    prefixes, and an update still covers many tasks.
    """
    by_prompt = defaultdict(list)
    for sample in samples:
        by_prompt[sample.response.query.prompt].append(sample)
    length = max(len(by_prompt) // (count * _RUNS_PER_UPDATE), 1)
    run_of = {prompt: place // length for place, prompt in enumerate(sorted(by_prompt))}
    by_run: dict[int, list[Sample]] = defaultdict(list)
    for prompt, same_prompt in by_prompt.items():
        by_run[run_of[prompt]] += same_prompt
    runs = list(by_run.values())
    random.Random(seed).shuffle(runs)
    shuffled = [sample for run in runs for sample in run]
    count = min(count, len(shuffled))
    return [shuffled[start:end] for start, end in pairwise(len(shuffled) * i // count for i in range(count + 1))]


def micro_batches(update: Sequence[Sample], packing: Packing, rank: int = 0, ranks: int = 1) -> list[MicroBatch]:
    """Return one rank's micro-batches for an update. All ranks get the same number, since passes are collective."""
    computed: Sequence[Sample] = [sample for sample in update if not (sample.idle and packing.merge_equal)]
    if not computed:
        computed = update[:1]
    by_query: dict[Query, list[Sample]] = defaultdict(list)
    for sample in computed:
        by_query[sample.response.query].append(sample)
    one_by_one = {query: iter(samples) for query, samples in by_query.items()}

    def samples_of(query: Query) -> list[Sample]:
        return by_query[query] if packing.merge_equal else [next(one_by_one[query])]

    shares = [
        [[(query, samples_of(query)) for query in queries] for queries in packing.cut(share)]
        for share in _even_shares(packing.ordered(sample.response.query for sample in computed), ranks, packing)
    ]
    passes = max(map(len, shares))
    own = shares[rank]
    # Splitting a batch costs one more copy of a prefix, while a filler batch costs a whole prompt.
    while len(own) < passes and any(len(pairs) > 1 for pairs in own):
        largest = max(own, key=len)
        at = own.index(largest)
        half = len(largest) // 2
        own[at : at + 1] = largest[:half], largest[half:]
    batches = [MicroBatch([q for q, _ in pairs], [s for _, s in pairs], ranks) for pairs in own]
    cheapest = min(by_query, key=lambda query: len(query.prompt))
    return batches + [MicroBatch([cheapest], [by_query[cheapest]], 0.0)] * (passes - len(batches))


def _even_shares(ordered: list[Query], ranks: int, packing: Packing) -> list[list[Query]]:
    """Split the sorted queries into one contiguous shard per rank, each with about as many tokens to compute."""
    if ranks == 1:
        return [ordered]
    tree = PrefixTree()
    ends = [0]
    for query in ordered:
        tree.add_query(query)
        ends.append(len(tree) if packing.share_prefixes else ends[-1] + padded_size([query]))
    shares: list[list[Query]] = [[] for _ in range(ranks)]
    for query, (start, end) in zip(ordered, pairwise(ends), strict=True):
        shares[min((start + end) * ranks // (2 * ends[-1]), ranks - 1)].append(query)
    return shares

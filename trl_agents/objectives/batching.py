"""From a rollout's samples to updates, and from an update to each rank's micro-batches."""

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
        units: What the step counts for in the mean that is the loss: its tokens in "generate", 1 in "choose".
        values: What the objective's loss needs, by name.
        idle: It is known to add no gradient, so it counts in that mean but is not computed.
        objective: The place of its objective in the trainer's list.
        reference: The starting model's token log-probabilities of each reply, where they are worked out ahead.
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
    """The work of one forward pass.

    Attributes:
        queries: What to score.
        samples: For each query, the samples that share it.
        weight: The number of ranks, since their gradients are averaged, or 0 for filler.
    """

    queries: Sequence[Query]
    samples: Sequence[Sequence[Sample]]
    weight: float


def cut_into_updates(samples: Sequence[Sample], count: int, seed: int) -> list[list[Sample]]:
    """Shuffle the samples into `count` updates of even size, or fewer so that none is empty.

    What is shuffled are short runs of like prompts, nearly always of one task. So a forward pass finds much to share,
    and an update still draws on many tasks.
    """
    by_prompt = defaultdict(list)
    for sample in samples:
        by_prompt[sample.response.query.prompt].append(sample)
    length = max(len(by_prompt) // (count * _RUNS_PER_UPDATE), 1)
    run_of = {prompt: place // length for place, prompt in enumerate(sorted(by_prompt))}
    by_run: dict[int, list[Sample]] = defaultdict(list)
    for prompt, equals in by_prompt.items():
        by_run[run_of[prompt]] += equals
    runs = list(by_run.values())
    random.Random(seed).shuffle(runs)
    shuffled = [sample for run in runs for sample in run]
    count = min(count, len(shuffled))
    return [shuffled[start:end] for start, end in pairwise(len(shuffled) * i // count for i in range(count + 1))]


def micro_batches(update: Sequence[Sample], packing: Packing, rank: int = 0, ranks: int = 1) -> list[MicroBatch]:
    """One rank's share of an update. Every rank gets the same number of passes, since they wait for each other."""
    computed = [sample for sample in update if not (sample.idle and packing.merge_equal)] or update[:1]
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
    # Halving a pass costs one more copy of a prefix, where filler costs a whole prompt.
    while len(own) < passes and any(len(pairs) > 1 for pairs in own):
        largest = max(own, key=len)
        at = own.index(largest)
        half = len(largest) // 2
        own[at : at + 1] = largest[:half], largest[half:]
    batches = [MicroBatch([q for q, _ in pairs], [s for _, s in pairs], ranks) for pairs in own]
    cheapest = min(by_query, key=lambda query: len(query.prompt))
    return batches + [MicroBatch([cheapest], [by_query[cheapest]], 0.0)] * (passes - len(batches))


def _even_shares(ordered: list[Query], ranks: int, packing: Packing) -> list[list[Query]]:
    """Runs of like queries, one for each rank, that have about the same number of tokens to compute."""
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

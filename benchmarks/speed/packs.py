"""Preparing a pack on the host, and sharing prefixes where there is little to share."""

import random
import time
import tracemalloc
from functools import partial

import numpy as np
import torch

from benchmarks.gpu_check.parts import random_model, small_config
from trl_agents.episodes import Query
from trl_agents.models.prefix_cache import ABSENT, PrefixCache
from trl_agents.models.prefix_tree import PrefixTree
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import ReplyLimits
from trl_agents.models.scoring import tree_inputs
from trl_agents.policy.backends.transformers import TransformersBackend

CPU = torch.device("cpu")


def queries_of(count, shared, own, reply, replies=1, spread=0.0):
    rng = random.Random(0)

    def tokens(length):
        return tuple(rng.choices(range(2, 500), k=round(length * rng.uniform(1 - spread, 1))))

    stem = tokens(shared)
    found = (Query(stem + tokens(own), tuple(tokens(reply) for _ in range(replies))) for _ in range(count))
    return sorted(found, key=lambda query: query.prompt)


def best_times(works, repeats):
    """They take turns, so that a slow spell of the machine hits all of them."""
    times = [[] for _ in works]
    for _ in range(repeats):
        for work, own in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            own.append(time.perf_counter() - start)
    return list(map(min, times))


def prepare(queries, cached):
    """Up to FlexAttention's table of blocks."""
    tree = PrefixTree()
    kept = np.unique([node for query in queries for node in tree.add_query(query)]).tolist()
    slots = np.full(len(tree), ABSENT)
    if cached:
        cache = PrefixCache(10**6)
        cache._tree.add(queries[0].prompt[:cached])
        slots = cache.find(tree, kept)
    return tree_inputs(tree, slots, kept, torch.bfloat16, CPU)[0]["attention_mask"].layout_.block_mask


def pack_preparation(options):
    """the host's work for a pack of 8,192 tokens: 26 prompts that share 392 tokens, each with 300 of its own"""
    queries = queries_of(26, 392, 200, 101)
    for label, cached in (("while playing, with the shared part cached", 392), ("in an update", 0)):
        (seconds,) = best_times([partial(prepare, queries, cached)], 9)
        print(f"  {label}: {seconds * 1e3:.1f} ms")
    for count in (26, 53, 108):
        tracemalloc.start()
        prepare(queries_of(count, 392, 200, 101), 392)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {392 + 300 * count:,} tokens: peak {peak / 1e6:.1f} MB")


WORKLOADS = {
    "one prompt of 10,000 tokens": queries_of(1, 0, 10_000, 20),
    "2 prompts of 10,000 that share 50": queries_of(2, 50, 9950, 20),
    "one prompt of 10,000, with 3 actions": queries_of(1, 50, 9950, 4, replies=3),
    "8 prompts of 1,000 that share 50": queries_of(8, 50, 950, 20),
    "32 prompts of 200 that share nothing": queries_of(32, 0, 200, 20),
    "32 prompts of 100 to 200 that share 50": queries_of(32, 50, 150, 20, spread=0.5),
    "16 prompts of 600 that share 400": queries_of(16, 400, 200, 100),
}


def sharing_never_loses(options):
    """the time with shared prefixes over the time without, on a tiny model, where attention counts most"""
    model = random_model(small_config(2, 128, 512)).eval()

    def update(runner, queries):
        for batch in runner.packing(8).cut(queries):
            sum(one.logps.sum() for one in runner.score(model, batch)).backward()

    def scoring(runner, queries):
        TransformersBackend(model, runner).score(queries)

    def sampling(runner, queries):
        with TransformersBackend(model, runner).sampler(ReplyLimits(1.0, 20, lambda _: False)) as sampler:
            for seed, query in enumerate(queries):
                sampler.add(seed, query.prompt, seed)
            ended = 0
            while ended < len(queries):
                ended += len(sampler.advance())

    runners = [ModelRunner(share_prefixes=shared) for shared in (True, False)]
    runners[0].examine(model)
    for label, queries in WORKLOADS.items():
        ratios = {
            work.__name__: np.divide(*best_times([partial(work, runner, queries) for runner in runners], 15))
            for work in (update, scoring, sampling)
        }
        print(f"  {label}: {', '.join(f'{name} {ratio:.2f}' for name, ratio in ratios.items())}", flush=True)

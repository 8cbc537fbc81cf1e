import random
from collections import Counter

import pytest

from trl_agents.episodes import Query, Response
from trl_agents.models.prefix_tree import Packing, PrefixTree
from trl_agents.objectives.batching import Sample, cut_into_updates, micro_batches


def tokens(batch):
    tree = PrefixTree()
    for query in batch.queries:
        tree.add_query(query)
    return len(tree)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("count", [1, 5, 400])
def test_ranks_get_equal_passes_every_sample_once_and_about_equal_tokens(ranks, count):
    rng = random.Random(count)
    # The prompts of some tasks are ten times as long as those of others.
    prompts = [
        (task,) * 30 + tuple(rng.choices(range(99), k=20 + 25 * task)) for task in rng.choices(range(8), k=count)
    ]
    samples = [Sample(Response(Query(prompt, ((1, 2),)), 0, (0.0, 0.0)), 2) for prompt in prompts]
    shares = [micro_batches(samples, Packing(8, 1024), rank, ranks) for rank in range(ranks)]
    assert len(set(map(len, shares))) == 1
    counted = [s for share in shares for batch in share if batch.weight for some in batch.samples for s in some]
    assert sorted(map(id, counted)) == sorted(map(id, samples))
    totals = [sum(map(tokens, share)) for share in shares]
    assert count < 400 or max(totals) < 1.2 * min(totals)


def test_an_update_mixes_tasks_and_keeps_runs_of_one_together():
    rng = random.Random(0)
    prompts = [(task, *rng.choices(range(99), k=5)) for task in range(16) for _ in range(400)]
    samples = [Sample(Response(Query(prompt, ((1,),)), 0, (0.0,)), 1) for prompt in prompts]
    updates = cut_into_updates(samples, 25, seed=0)
    assert sorted(id(sample) for update in updates for sample in update) == sorted(map(id, samples))
    for update in updates:
        tasks = Counter(sample.response.query.prompt[0] for sample in update)
        assert len(tasks) >= 6 and min(tasks.values()) >= 16

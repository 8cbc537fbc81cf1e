import pytest
import torch

from tests.tiny import tiny_model
from trl_agents.episodes import Query
from trl_agents.policy.prefix_cache import PrefixCache
from trl_agents.policy.prefix_tree import PrefixTree, pack
from trl_agents.policy.scoring import can_share_prefixes, score

QUERIES = [
    Query((1, 2, 3, 4), ((5, 9), (5, 6, 7, 9), (9,))),
    Query((1, 2, 3, 4, 5), ((6, 9), (8, 9))),
    Query((1, 2, 8), ((5, 9),)),
    Query((7,), ((1, 2, 3),)),
]


def one_by_one(model, query, reply, temperature):
    logits = model(torch.tensor([query.prompt + reply])).logits[0, len(query.prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(reply)), distribution.entropy()


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_scores_and_gradients_equal_those_of_separate_passes(kind, attention, share_prefixes):
    model = tiny_model(kind, attention)
    ours = expected = 0
    for query, scores in zip(QUERIES, score(model, QUERIES, share_prefixes, 0.7, with_entropy=True), strict=True):
        ours = ours + scores.logps.sum() + scores.entropies.sum()
        for i, reply in enumerate(query.replies):
            logps, entropies = one_by_one(model, query, reply, 0.7)
            torch.testing.assert_close(scores.logps[i, : len(reply)], logps)
            torch.testing.assert_close(scores.entropies[i, : len(reply)], entropies)
            expected = expected + logps.sum() + entropies.sum()
    gradients = [torch.autograd.grad(total, list(model.parameters())) for total in (ours, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("capacity", [4, 12, 100])
def test_a_cache_of_any_size_changes_no_score(capacity):
    model, cache = tiny_model(), PrefixCache(capacity)
    with torch.no_grad():
        for batch in [*([query] for query in QUERIES), QUERIES[1:3], QUERIES[::-1], QUERIES[:1]]:
            for cached, plain in zip(score(model, batch, True, cache=cache), score(model, batch, False), strict=True):
                torch.testing.assert_close(cached.logps, plain.logps)


def test_a_shared_or_cached_token_is_fed_once():
    model, cache, fed = tiny_model(), PrefixCache(100), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].tolist()))
    with torch.no_grad():
        score(model, QUERIES[:2], True, cache=cache)
        score(model, QUERIES[2:3], True, cache=cache)
    assert fed == [[[1, 2, 3, 4, 5, 6, 7, 8]], [[8, 5]]]


def test_packs_hold_each_distinct_query_once_within_their_limits():
    queries = [Query((1, 2, i % 5, i % 7), ((3, 4),)) for i in range(70)] + [Query(tuple(range(50)), ((1,),))]
    packs = list(pack(queries, max_queries=6, max_tokens=14, share_prefixes=True))
    assert sorted(query.prompt for members in packs for query in members) == sorted({q.prompt for q in queries})
    for members in packs:
        tree = PrefixTree()
        for query in members:
            tree.add_query(query)
        assert len(members) == 1 or (len(members) <= 6 and len(tree) <= 14)
    assert len(packs) < 12
    assert max(map(len, pack(queries, max_queries=6, max_tokens=14, share_prefixes=False))) == 2


def test_models_that_cannot_take_a_tree_are_found_out(caplog):
    assert can_share_prefixes(tiny_model()) and can_share_prefixes(tiny_model("qwen2"))
    assert not caplog.text
    assert not can_share_prefixes(tiny_model("mistral", sliding_window=512))
    assert "whole sequence" in caplog.text

    deaf = tiny_model()
    deaf.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True)
    assert not can_share_prefixes(deaf)
    assert "moves the log-probabilities" in caplog.text

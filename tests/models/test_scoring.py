import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from tests.tiny import tiny_model
from trl_agents.episodes import Query
from trl_agents.models import head
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import Packing, PrefixTree
from trl_agents.models.probe import probe
from trl_agents.models.scoring import score
from trl_agents.models.tree_attention import TreeMask, _Layout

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
    packs = list(Packing(6, 14).cut(queries))
    assert sorted(query.prompt for members in packs for query in members) == sorted({q.prompt for q in queries})
    for members in packs:
        tree = PrefixTree()
        for query in members:
            tree.add_query(query)
        assert len(members) == 1 or (len(members) <= 6 and len(tree) <= 14)
    assert len(packs) < 12
    assert max(map(len, Packing(6, 14, share_prefixes=False).cut(queries))) == 2


def test_models_that_cannot_take_a_tree_are_found_out(caplog):
    assert probe(tiny_model()) == probe(tiny_model("qwen2")) == (True, True)
    assert not caplog.text
    assert probe(tiny_model("mistral", sliding_window=512)) == (False, False)
    assert "whole sequence" in caplog.text

    deaf = tiny_model()
    deaf.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True)
    assert not probe(deaf).share_prefixes
    assert "moves the log-probabilities" in caplog.text


def branching_queries():
    """Enough tokens for several blocks of attention, in branches that cannot see each other."""
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.choices(range(256), k=count))

    stems = [tokens(90) for _ in range(3)]
    return sorted((Query(stem + tokens(70), (tokens(9), tokens(4))) for stem in stems * 3), key=lambda q: q.prompt)


def loss_and_gradients(model, share_prefixes, **options):
    results = score(model, branching_queries(), share_prefixes, 0.7, with_entropy=True, **options)
    loss = sum(scores.action_logps(9.0)[0] + scores.entropies.mean() for scores in results)
    model.zero_grad()
    loss.backward()
    return loss, [parameter.grad.clone() for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_large_pack_with_chunked_logits_gives_the_plain_loss_and_gradients(
    monkeypatch, kind, attention, lora, checkpointing
):
    monkeypatch.setattr(head, "MAX_LOGITS", 258 * 16)
    model = tiny_model(kind, attention).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
    with patch.object(_Layout, "in_blocks", autospec=True, side_effect=_Layout.in_blocks) as in_blocks:
        packed = loss_and_gradients(model, True, chunk_head=True)
    assert in_blocks.call_count == (attention == "sdpa") * 2 * (1 + checkpointing)
    torch.testing.assert_close(packed, loss_and_gradients(model, False), atol=1e-4, rtol=1e-4)


def test_no_more_than_a_chunk_of_logits_is_kept_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(head, "MAX_LOGITS", 258 * 16)
    model, rows = tiny_model(), []

    def note(saved):
        rows.extend([len(saved)] * (saved.shape[1:] == (258,) and not saved.is_leaf and saved.is_contiguous()))
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        score(model, branching_queries(), True, chunk_head=True)
    assert 0 < sum(rows) <= 16


def test_flex_attention_gets_the_same_mask():
    """Its forward pass, uncompiled, is as much as runs on a CPU."""
    tree = PrefixTree.of(query.prompt for query in branching_queries())
    mask = TreeMask.of(torch.from_numpy(tree.ancestors())[100:], torch.float32)
    query, (key, value) = torch.randn(1, 4, len(tree) - 100, 16), torch.randn(2, 1, 2, len(tree), 16)
    expected = scaled_dot_product_attention(query, key, value, mask.clone(), scale=0.3, enable_gqa=True)
    for attend in (mask.layout_.in_blocks, partial(mask.layout_.with_flex, flex_attention)):
        torch.testing.assert_close(attend(query, key, value, scale=0.3, enable_gqa=True), expected)
    assert mask.layout_._block_mask.sparsity() > 50


def test_a_model_that_scales_its_logits_shares_prefixes_but_keeps_its_own_output_layer():
    assert probe(tiny_model("granite", logits_scaling=1.001)) == (True, False)

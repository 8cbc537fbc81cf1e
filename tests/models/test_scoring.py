import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tiny import tiny_model
from trl_agents.episodes import Query
from trl_agents.models import head
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.prefix_tree import Packing, PrefixTree
from trl_agents.models.probe import probe
from trl_agents.models.scoring import score
from trl_agents.models.tree_attention import _Layout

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
    assert probe(tiny_model("lfm2", layer_types=["conv", "full_attention"])) == (False, False)
    assert "take no mask" in caplog.text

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


def random_tree(seed):
    """Long chains, short twigs, and sequences that come back to an earlier branch."""
    rng, sequences = random.Random(seed), [()]
    for _ in range(rng.randint(3, 25)):
        stem = rng.choice(sequences)
        tail = rng.choices(range(3), k=rng.choice([1, 5, 40, 300]))
        sequences.append((*stem[: rng.choice([len(stem), rng.randint(0, len(stem))])], *tail))
    tree = PrefixTree.of(sequences)
    visible = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for sequence in sequences:
        path = torch.tensor(tree.match(sequence), dtype=torch.long)
        assert [tree.tokens[node] for node in path] == list(sequence)
        visible[path[:, None], path] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
    assert len(tree) == len({one[:n] for one in sequences for n in range(1, len(one) + 1)})
    return tree, visible


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", range(12))
def test_blocks_chains_and_flex_attention_see_exactly_a_tokens_ancestors(seed):
    """Flex attention's forward pass, uncompiled, is as much as runs on a CPU. It does not read its table of blocks."""
    (tree, visible), cached = random_tree(seed), seed % 3 * 4
    layout, visible = _Layout(*tree.spans(), len(tree) - cached, torch.float32, torch.device("cpu")), visible[cached:]
    assert torch.equal(layout.dense[0, 0] == 0, visible)
    query, (key, value) = torch.randn(1, 4, len(visible), 16), torch.randn(2, 1, 2, len(tree), 16)
    expected = scaled_dot_product_attention(query, key, value, visible, scale=0.3, enable_gqa=True)
    for attend in (layout.in_blocks, partial(layout.with_flex, flex_attention)):
        torch.testing.assert_close(attend(query, key, value, scale=0.3, enable_gqa=True), expected)

    table = layout.block_mask
    for row, rows in enumerate(visible.split(128)):
        partly = table.kv_indices[0, 0, row, : table.kv_num_blocks[0, 0, row]].tolist()
        fully = table.full_kv_indices[0, 0, row, : table.full_kv_num_blocks[0, 0, row]].tolist()
        for column, block in enumerate(rows.split(128, dim=1)):
            assert block.all() if column in fully else column in partly or not block.any()


def test_flex_attention_skips_most_blocks():
    tree = PrefixTree.of(query.prompt for query in branching_queries())
    assert _Layout(*tree.spans(), len(tree), torch.float32, torch.device("cpu")).block_mask.sparsity() > 50


@pytest.mark.parametrize("checkpointing", [False, True])
def test_no_tensor_of_a_long_pack_has_a_number_for_each_pair_of_tokens(checkpointing):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if type(result) is torch.Tensor:
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    model, stem = tiny_model().train(), (1,) * 1000
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    queries = [Query(stem + (branch,) * 1000, ((5, 6), (7, 8))) for branch in (2, 3)]
    with Largest() as largest:
        sum(one.logps.sum() for one in score(model, queries, True)).backward()
    assert largest.size < 3000**2 / 4


def test_prompts_that_share_nothing_are_scored_as_rows():
    model, shapes = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    for stem in (1, 40):
        score(model, [Query((1,) * stem + (branch,) * 40, ((5,),)) for branch in (2, 3, 4)], True)
    assert shapes == [(3, 41), (1, 160)]


def test_a_model_that_scales_its_logits_shares_prefixes_but_keeps_its_own_output_layer():
    assert probe(tiny_model("granite", logits_scaling=1.001)) == (True, False)

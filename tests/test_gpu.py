"""The checks that need a GPU. `make test-gpu` runs these, and those of test_vllm.py."""

import json
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models.test_decoding import LIMITS, PROMPTS, drain
from tests.models.test_scoring import branching_queries
from tests.ranks.launching import PROJECT, launch
from tests.ranks.test_ranks import alone, compare_with_one_process  # noqa: F401
from tests.tiny import PLAIN_SGD, make_trainer, tiny_model, weights
from trl_agents._utils.hardware import has_bf16
from trl_agents.models.cuda_graphs import CUDAGraphs
from trl_agents.models.decoding import ContinuousSampler
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.probe import can_refill, probe
from trl_agents.models.scoring import score
from trl_agents.models.shapes import config_of
from trl_agents.models.tree_attention import _FLEX_FAILURES, _flex_works, _Layout

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpu():
    assert torch.cuda.is_available(), "these checks need a GPU"


@pytest.mark.parametrize("mode", ["choose", "generate"])
def test_packing_gives_the_plain_update(tmp_path, mode):
    changes = []
    for shared in (True, False):
        settings = dict(use_cpu=False, bf16=False, per_device_train_batch_size=64, beta=0.5, entropy_coef=0.1)
        trainer = make_trainer(
            tmp_path / str(shared), action_mode=mode, share_prefixes=shared, **settings, **PLAIN_SGD
        )
        before = weights(trainer.model).cpu()
        trainer.train()
        changes.append(weights(trainer.model).cpu() - before)
        assert trainer.player.runner.shortcuts.share_prefixes == shared
    assert (changes[0] - changes[1]).norm() < 1e-2 * changes[1].norm()


@pytest.mark.parametrize("kind", ["multi_gpu", "zero2", "zero3", "zero3_offload"])
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_two_gpus_make_the_update_of_one(tmp_path, saved_model, alone, kind):  # noqa: F811
    compare_with_one_process(tmp_path, saved_model, alone, kind)


@pytest.mark.parametrize("config", ["single_gpu", "zero3"])
def test_the_small_babyai_recipe_learns_in_bf16(tmp_path, config):
    launch(
        config, PROJECT / "recipes/shadow_babyai.py", "--preset", "cpu", "--output_dir", "out", ranks=1, cwd=tmp_path
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["success_after"] > results["success_before"] + 0.3


@pytest.mark.parametrize("half", [False, True])
def test_steps_are_replayed_from_cuda_graphs(caplog, half):
    """On the last GPU, which is not the current one if there are several."""
    model = tiny_model(hidden_size=256).cuda(torch.cuda.device_count() - 1)
    with torch.autocast("cuda", enabled=half):
        sampler = ContinuousSampler(model, LIMITS, 4, PrefixCache(1000), 1000, CUDAGraphs(model.device))
        replies = drain(sampler, PROMPTS)
        with torch.no_grad():
            scores = score(model, [reply.query for reply in replies], False, LIMITS.temperature)
    assert sampler._replays and "not used" not in caplog.text
    for reply, plain in zip(replies, scores, strict=True):
        assert reply.logps == pytest.approx(plain.logps[0].tolist(), abs=0.3 if half else 1e-2)


def test_a_graph_that_recorded_nothing_is_refused():
    with pytest.raises(RuntimeError, match="no kernel"):
        CUDAGraphs(torch.device("cuda", 0))(lambda: torch.zeros(1))


def test_the_start_up_checks_raise_no_false_alarm_in_half_precision():
    config = config_of("Qwen/Qwen2.5-0.5B-Instruct")
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if has_bf16() else torch.float16).eval()
    assert probe(model) == (True, True) and can_refill(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_packs_go_through_flex_attention(dtype):
    assert _flex_works(torch.device("cuda", 0), dtype, 4, 64)
    model = tiny_model(hidden_size=256).to("cuda", dtype)
    with patch.object(_Layout, "with_flex", autospec=True, side_effect=_Layout.with_flex) as flex:
        packed = score(model, branching_queries(), True, chunk_head=True)
        sum(one.logps.sum() for one in packed).backward()
        with torch.no_grad():
            cache = PrefixCache(10_000)
            score(model, branching_queries()[::2], True, cache=cache)
            packed += score(model, branching_queries(), True, cache=cache)
    assert flex.call_count == 3 * model.config.num_hidden_layers and not _FLEX_FAILURES
    for ours, plain in zip(packed, score(model, branching_queries(), False) * 2, strict=True):
        torch.testing.assert_close(ours.logps, plain.logps, rtol=0, atol=1e-2 if dtype == torch.float32 else 0.5)

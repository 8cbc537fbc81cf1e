"""The checks that need a GPU. `make test-gpu` runs these, and those of test_vllm.py."""

import json
from unittest.mock import patch

import pytest
import torch

from tests.models.test_scoring import branching_queries
from tests.ranks.launching import PROJECT, launch
from tests.ranks.test_ranks import alone, compare_with_one_process  # noqa: F401
from tests.tiny import PLAIN_SGD, make_trainer, tiny_model, weights
from trl_agents.models.scoring import score
from trl_agents.models.tree_attention import _flex_works, _Layout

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
        assert trainer.runner.shortcuts.share_prefixes == shared
    assert (changes[0] - changes[1]).norm() < 1e-2 * changes[1].norm()


@pytest.mark.parametrize("kind", ["multi_gpu", "zero2", "zero3", "zero3_offload"])
def test_two_gpus_make_the_update_of_one(tmp_path, saved_model, alone, kind):  # noqa: F811
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    compare_with_one_process(tmp_path, saved_model, alone, kind)


@pytest.mark.parametrize("config", ["single_gpu", "zero3"])
def test_the_small_babyai_recipe_learns_in_bf16(tmp_path, config):
    launch(
        config, PROJECT / "recipes/shadow_babyai.py", "--preset", "cpu", "--output_dir", "out", ranks=1, cwd=tmp_path
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["success_after"] > results["success_before"] + 0.3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_packs_go_through_flex_attention(dtype):
    assert _flex_works(torch.device("cuda", 0), dtype, 64)
    model = tiny_model(hidden_size=256).to("cuda", dtype)
    with patch.object(_Layout, "with_flex", autospec=True, side_effect=_Layout.with_flex) as flex:
        packed = score(model, branching_queries(), True, chunk_head=True)
    assert flex.call_count == model.config.num_hidden_layers
    for ours, plain in zip(packed, score(model, branching_queries(), False), strict=True):
        torch.testing.assert_close(ours.logps, plain.logps, rtol=0, atol=1e-2 if dtype == torch.float32 else 0.5)

"""Decoding with a copy of the weights, in oneDNN's layout or in autocast's precision."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.test_decoding import LIMITS, PROMPTS, assert_plain, drain
from tests.tiny import tiny_model
from trl_agents.models import packed_weights
from trl_agents.models.decoding import ContinuousSampler
from trl_agents.models.packed_weights import PackedWeights
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.sampling import ReplyLimits
from trl_agents.models.scoring import score

pytestmark = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs x86")


@pytest.mark.parametrize("lora", [False, True])
def test_replies_are_the_plain_ones_and_follow_the_weights(monkeypatch, lora):
    products, product = [], packed_weights._product
    monkeypatch.setattr(packed_weights, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(packed_weights, "_product", lambda *factors: products.append(1) or product(*factors))
    model = tiny_model("qwen2")
    if lora:
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        for weight in model.parameters():
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
        products.clear()
        assert_plain(model, drain(ContinuousSampler(model, LIMITS, 3, PrefixCache(1000), 1000), PROMPTS))
        assert products
        assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("length", "is_packed"), [(60, False), (300, True)])
def test_a_long_prompt_is_computed_with_the_copy(monkeypatch, length, is_packed):
    rows, product = set(), packed_weights._product
    monkeypatch.setattr(packed_weights, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(packed_weights, "_product", lambda *args: rows.add(args[-1].shape[1]) or product(*args))
    model, prompts = tiny_model("qwen2"), [tuple(3 + i % 40 for i in range(length)), *PROMPTS]
    assert_plain(model, drain(ContinuousSampler(model, LIMITS, 1, PrefixCache(1000), 1000), prompts), prompts)
    assert (length - 1 in rows) == is_packed


def test_prompts_of_any_length_make_few_shapes(monkeypatch):
    layer, shapes, product = nn.Linear(400, 400), set(), torch.ops.mkldnn._linear_pointwise.default
    monkeypatch.setattr(
        torch.ops.mkldnn._linear_pointwise, "default", lambda *args: shapes.add(args[0].shape[-2]) or product(*args)
    )
    inputs = [torch.randn(1, length, 400) for length in range(200, 300)]
    with torch.no_grad():
        expected = list(map(layer, inputs))
        with PackedWeights(layer).in_use():
            torch.testing.assert_close(list(map(layer, inputs)), expected)
    assert shapes == {224, 256, 288, 320}


def test_only_large_bare_layers_in_fp32_are_copied_and_only_so_many(monkeypatch):
    small, half, hooked, *large = nn.Linear(8, 8), *(nn.Linear(400, 400) for _ in range(5))
    hooked.forward = hooked.forward
    model = nn.Sequential(small, half.bfloat16(), hooked, *large)
    assert list(PackedWeights(model).copies) == large
    with torch.autocast("cpu"):
        assert not PackedWeights(model).copies
    monkeypatch.setattr(packed_weights, "MOST_BYTES", 2.5 * 4 * 400 * 400)
    assert list(PackedWeights(model).copies) == large[:2]


def test_a_step_that_fails_leaves_the_model_as_it_was():
    layer = nn.Linear(400, 400)
    with pytest.raises(RuntimeError), PackedWeights(layer).in_use():
        layer(torch.zeros(2, 3))
    layer(torch.ones(400)).sum().backward()
    assert layer.weight.grad.eq(1).all()


def test_frozen_weights_are_cast_once_under_autocast():
    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].data_ptr() in weights:
                casts.append(args[0].shape)
            return function(*args, **kwargs or {})

    model = get_peft_model(tiny_model("qwen2"), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    weights = {weight.data_ptr() for weight in model.parameters()}
    casts = []
    with torch.autocast("cpu"), torch.no_grad():
        sampler = ContinuousSampler(model, ReplyLimits(1.0, 3, lambda _: False), 1, PrefixCache(1000), 1000)
        sampler.add(0, (9,) * 300, 0)
        sampler.advance()
        with Casts():
            sampler.advance()
        (reply,) = sampler.advance().values()
        (plain,) = score(model, [reply.query], share_prefixes=False)
    assert not casts
    assert reply.logps == pytest.approx(plain.logps[0].tolist(), abs=0.05)

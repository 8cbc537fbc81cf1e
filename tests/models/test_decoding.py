"""The sampler whose batch is refilled, against the plain one."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.baseline import sample_with_generate
from tests.tiny import tiny_model
from trl_agents.models.decoding import ContinuousSampler, _Rows
from trl_agents.models.prefix_cache import PrefixCache
from trl_agents.models.runner import ModelRunner
from trl_agents.models.sampling import BatchSampler, ReplyLimits, draw_tokens, sample_replies

PROMPTS = [(1, 2, 3), (4,), (1, 2, 3), (5, 6, 7, 8, 9), (1, 2, 3, 4, 5), (1, 2), (5, 6, 7, 7), (9,) * 300, (1, 2, 4)]
LIMITS = ReplyLimits(0.8, 40, lambda tokens: tokens[-1] % 13 == 0)


def drain(sampler, prompts, every=0):
    """With `every`, a prompt is added after each so many steps."""
    replies = {}
    for seed, prompt in enumerate(prompts):
        sampler.add(seed, prompt, seed)
        for _ in range(every):
            replies |= sampler.advance()
    while len(replies) < len(prompts):
        replies |= sampler.advance()
    return [replies[seed] for seed in range(len(prompts))]


def assert_plain(model, replies, prompts=PROMPTS, tolerance=1e-4):
    expected = sample_replies(model, prompts, range(len(prompts)), **LIMITS.keywords)
    assert len({len(reply.logps) for reply in expected}) > 3
    for reply, plain in zip(replies, expected, strict=True):
        assert reply.query == plain.query and reply.logps == pytest.approx(plain.logps, abs=tolerance)


@pytest.mark.parametrize(("batch_size", "capacity", "every"), [(64, 1000, 0), (3, 1, 0), (1, 20, 0), (4, 1000, 3)])
@pytest.mark.parametrize("kind", ["llama", "eager", "lora"])
def test_replies_are_the_plain_ones_whenever_they_join_and_leave(kind, batch_size, capacity, every):
    model = tiny_model("qwen2", "eager") if kind == "eager" else tiny_model()
    if kind == "lora":
        model = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    assert_plain(model, drain(ContinuousSampler(model, LIMITS, batch_size, PrefixCache(capacity), 6), PROMPTS, every))


@pytest.mark.parametrize(("batch_size", "every"), [(64, 0), (7, 0), (64, 1)])
def test_replies_to_one_prompt_are_computed_once_until_they_differ(batch_size, every):
    model = tiny_model(initializer_range=1.0)
    prompts = [(1, 2, 3), (4, 5)] * 12
    rows = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0]))):
        replies = drain(ContinuousSampler(model, LIMITS, batch_size, PrefixCache(1000), 1000), prompts, every)
    assert_plain(model, replies, prompts, tolerance=1e-3)
    if batch_size >= len(prompts) and not every:
        written = [(one.query.prompt, one.query.replies[0]) for one in replies]
        beginnings = {(prompt, reply[:length]) for prompt, reply in written for length in range(len(reply))}
        # One pass is over the prompts.
        assert sum(rows) - 1 == len(beginnings) < sum(len(reply) for _, reply in written) - len(prompts)


def test_so_are_those_of_transformers_generate():
    model = tiny_model()
    model.generation_config.repetition_penalty = 5.0
    assert_plain(model, sample_with_generate(model, PROMPTS, range(len(PROMPTS)), LIMITS))


def test_a_step_can_be_recorded_once_and_replayed():
    """As in a CUDA graph, only the recorded operations run again. Recording fails if a step reads a tensor's value."""
    model, recorded = tiny_model(num_hidden_layers=1), []

    def capture(step):
        recorded.append(make_fx(lambda: step())())
        return recorded[-1]

    replies = drain(ContinuousSampler(model, LIMITS, 4, PrefixCache(1000), 1000, capture), PROMPTS)
    assert_plain(model, replies)
    assert 1 < len(recorded) <= 7 < max(len(reply.logps) for reply in replies)


def test_a_step_that_cannot_be_recorded_runs_as_it_is(caplog):
    def capture(step):
        raise RuntimeError("not while capturing")

    model = tiny_model()
    assert_plain(model, drain(ContinuousSampler(model, LIMITS, 4, PrefixCache(1000), 1000, capture), PROMPTS))
    assert caplog.text.count("CUDA graphs are not used") == 1


@pytest.mark.parametrize("rows", [1, 32])
def test_a_step_sends_one_tensor_and_reads_one_whatever_the_batch(rows):
    class Waits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
            if (waits and function is not torch.ops.aten.index.Tensor) or "lift_fresh" in str(function):
                calls.append(str(function))
            return function(*args, **kwargs or {})

    sampler = ContinuousSampler(tiny_model(), ReplyLimits(1.0, 9, lambda _: False), 64, PrefixCache(1000), 1000)
    for seed in range(rows):
        sampler.add(seed, (1, 2, seed), seed)
    sampler.advance()
    calls, tolist = [], torch.Tensor.tolist
    with Waits(), patch.object(torch.Tensor, "tolist", lambda one: calls.append("tolist") or tolist(one)):
        sampler.advance()
    assert calls == ["aten.lift_fresh.default", "tolist"]


def test_a_prefix_is_computed_once_over_all_turns():
    model, fed = tiny_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].tolist()))
    sampler = ContinuousSampler(model, ReplyLimits(1.0, 1, lambda _: True), 8, PrefixCache(100), 100)
    for prompts in ([(1, 2, 3, 4), (1, 2, 5, 6)], [(1, 2, 3, 7, 8)]):
        drain(sampler, prompts)
    assert fed == [[[1, 2, 3, 5]], [[4], [6]], [[7]], [[8]]]


def test_a_model_that_goes_wrong_in_it_gets_the_plain_sampler(caplog):
    def sampler():
        runner, model = ModelRunner(), tiny_model()
        return runner.sampler(model, LIMITS, 8, runner.new_cache(model))

    assert isinstance(sampler(), ContinuousSampler) and not caplog.text
    with patch.object(_Rows, "update", lambda self, *_, **__: (self.keys, self.values)):
        assert isinstance(sampler(), BatchSampler) and "do not join a running batch" in caplog.text


@pytest.mark.parametrize("varied", ["seeds", "counts"])
def test_tokens_follow_their_distribution(varied):
    logits = torch.randn(23, generator=torch.Generator().manual_seed(0))
    logits[7] = -torch.inf
    steps, fixed = torch.arange(40_000), torch.zeros(40_000, dtype=torch.long)
    streams = (steps, fixed) if varied == "seeds" else (fixed + 2**62, steps)
    tokens = draw_tokens(logits.expand(40_000, 23), *streams, temperature=0.7)[:, 0].long()
    probs, counts = (logits.double() / 0.7).softmax(0), Counter(tokens.tolist())
    possible = [token for token in range(23) if token != 7]
    assert not counts[7] and chisquare([counts[t] for t in possible], 40_000 * probs[possible]).pvalue > 0.001
    assert float((tokens[1:] == tokens[:-1]).double().mean()) == pytest.approx(float(probs @ probs), abs=0.01)

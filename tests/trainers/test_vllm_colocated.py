"""The weights that a colocated vLLM gets, and the replies that are taken from it, with a stand-in for its engine."""

import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.tiny import (
    PLAIN_SGD,
    assert_same_change,
    make_trainer,
    saved_rows,
    short_prompt,
    tiny_model,
    tiny_tokenizer,
    weight_change,
    weights,
)
from tests.vllm_engine_stand_in import colocated
from tests.vllm_run import adapter_changes, share_that_arrived, train_at_the_presets_rate
from tests.vllm_stand_in import tiny_llm
from trl_agents import Agent
from trl_agents.policy.backends.vllm import VLLMBackend
from trl_agents.policy.backends.vllm_weights import round_stochastically
from trl_agents.policy.settings import ActingSettings

VLLM = dict(action_mode="generate", use_vllm=True)


def test_small_updates_of_an_adapter_reach_a_sampler_in_bf16(tmp_path):
    # Wide enough for the mean over the weights to be exact to about 1%, with weights of a real model's size.
    base = tiny_model(hidden_size=256, intermediate_size=512, num_hidden_layers=1, initializer_range=0.02).bfloat16()
    before = {name: weight.clone() for name, weight in base.named_parameters()}
    llm = tiny_llm(torch.bfloat16)
    llm.weights = {name: weight.clone() for name, weight in before.items()}
    lora = LoraConfig(r=64, lora_alpha=64, target_modules="all-linear", task_type="CAUSAL_LM")
    with colocated(llm):
        trainer = make_trainer(tmp_path, {"model": base, "peft_config": lora}, **VLLM)
        train_at_the_presets_rate(trainer.model)
        trained = weights(trainer.model)
        with trainer.player.vllm.loaded():
            pass
    changes = adapter_changes(trainer.model)
    nearest = {name: (before[name] + change).bfloat16() for name, change in changes.items()}
    assert 0.95 < share_that_arrived(changes, before, llm.weights) < 1.05
    assert share_that_arrived(changes, before, nearest) < 0.5
    assert torch.equal(weights(trainer.model), trained)
    assert all(torch.equal(llm.weights[name], before[name]) for name in before.keys() - changes.keys())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [0.0, 1.0, -1.0, 0.02])
@pytest.mark.parametrize("direction", [1, -1])
def test_rounding_keeps_the_mean_and_picks_a_neighbour(dtype, start, direction, monkeypatch):
    monkeypatch.setattr("trl_agents.policy.backends.vllm_weights._ROUNDING_CHUNK_SIZE", 30_000)
    first = torch.tensor(start, dtype=dtype)
    second = first.nextafter(torch.tensor(direction * torch.inf, dtype=dtype))
    exact = torch.full((400, 100), float(first) + (float(second) - float(first)) / 8)
    rounded = round_stochastically(exact, dtype, seed=0)
    assert ((rounded == first) | (rounded == second)).all()
    assert float((rounded == second).float().mean()) == pytest.approx(1 / 8, abs=0.01)
    assert torch.equal(rounded, round_stochastically(exact, dtype, seed=0))


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_vllm_gets_the_weights_that_a_float32_policy_computes_with(autocast):
    """Under autocast those are the nearest bf16 numbers, and otherwise the float32 ones."""
    model = tiny_model().bfloat16().float()
    before = {name: weight.clone() for name, weight in model.named_parameters() if weight.ndim > 1}
    changes = {name: weight / 1024 for name, weight in before.items()}
    for name, change in changes.items():
        model.get_parameter(name).data += change
    with colocated(tiny_llm(torch.bfloat16)) as llm:
        VLLMBackend.start(model, tiny_tokenizer(), ActingSettings(), autocast, max_num_seqs=1)
    assert share_that_arrived(changes, before, llm.weights) == pytest.approx(0 if autocast else 1, abs=0.1)


@pytest.mark.parametrize(
    "options",
    [dict(use_dora=True), dict(modules_to_save=["lm_head"]), dict(target_modules=["embed_tokens", "q_proj"])],
    ids=str,
)
def test_vllm_gets_what_peft_would_merge(options):
    model = get_peft_model(tiny_model(), LoraConfig(**options), adapter_name="mine")
    model.add_adapter("ref", LoraConfig(**options))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    with colocated(tiny_llm()) as llm:
        Agent(model, tiny_tokenizer(), use_vllm=True).acting()
    torch.testing.assert_close(llm.weights, dict(model.merge_and_unload().named_parameters()))


def test_a_run_with_a_sleeping_vllm_is_the_run_with_the_trainers_own_sampler(tmp_path):
    threads = set()

    def builder(situation):
        threads.add(threading.current_thread())
        return short_prompt(situation)

    settings = PLAIN_SGD | dict(action_mode="generate", max_rollouts=2, entropy_coef=0.1, max_prompt_length=48)
    settings |= dict(tasks_per_rollout=1, max_completion_length=3, updates_per_rollout=1)
    options = {"prompt_builder": builder}
    expected = weight_change(make_trainer(tmp_path / "own", options, **settings))
    with colocated(tiny_llm()) as llm:
        trainer = make_trainer(tmp_path / "vllm", options, use_vllm=True, vllm_enable_sleep_mode=True, **settings)
        assert_same_change(weight_change(trainer), expected)
    rows = saved_rows(tmp_path / "vllm")
    assert rows.to_dict() == saved_rows(tmp_path / "own").to_dict() and set(rows["prompt_shortened"]) == {True, False}
    assert llm.asleep and threads == {threading.current_thread()}


def test_the_engine_writes_no_token_after_the_action_and_detokenizes_none(tmp_path):
    reply = "<think>Not <action>this</action></think><action>go right</aCtion>"
    tokens = tiny_tokenizer().encode(reply + " and more")
    asked = []

    def write(prompt, settings):
        asked.append(settings)
        return tokens, [-1.0] * len(tokens)

    with colocated(tiny_llm()) as llm:
        llm.write = write
        make_trainer(tmp_path, {"action_parser": None}, max_completion_length=100, **VLLM).train()
    assert set(saved_rows(tmp_path)["completion"]) == {reply}
    assert llm.tokens_written == len(asked) * len(reply) and not llm.running
    assert not any(settings.detokenize for settings in asked)

"""What the trainer does around vLLM, with TRL's own `VLLMGeneration` and a stand-in for the server."""

import math

import pytest
import torch
from peft import LoraConfig

from tests.ranks.launching import launch
from tests.tiny import assert_same_change, saved_rows, tiny_tokenizer, weight_change
from tests.vllm_stand_in import Client, served_trainer, uneven_run
from trl_agents import ParsedAction


@pytest.mark.parametrize("lora", [False, True])
def test_weights_reach_the_server_once_a_rollout(tmp_path, caplog, lora):
    options = {"peft_config": LoraConfig(lora_alpha=256, task_type="CAUSAL_LM") if lora else None}
    trainer = served_trainer(tmp_path, options, max_rollouts=3, entropy_coef=1.0, learning_rate=0.5)
    trainer.train()
    client = trainer.vllm_generation.vllm_client
    gaps = [line["sampling/logp_gap/max"] for line in trainer.state.log_history if "success_rate" in line]
    assert client.syncs == 3 < len(client.requests) and max(gaps) < 1e-3 and "differ" not in caplog.text
    trainer.evaluate()
    first, last = client.requests[0], client.requests[-1]
    assert (first["temperature"], last["temperature"], first["n"]) == (0.8, 0.4, 1) and "</action>" in first["stop"]


def test_weights_that_do_not_arrive_bring_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Client, "update_named_params", lambda *_: None)
    served_trainer(tmp_path, max_rollouts=3, entropy_coef=1.0, learning_rate=0.5).train()
    assert caplog.text.count("differ from the trainer's") == 1


def penalised_trainer(folder, **settings):
    """The stand-in gives a group equal replies, which leaves only the format penalty to learn from."""
    sloppy = {"action_parser": lambda reply, actions: ParsedAction(actions[1], well_formed=False)}
    return served_trainer(folder, sloppy, updates_per_rollout=1, format_penalty=5.0, tasks_per_rollout=3, **settings)


@pytest.fixture(scope="module")
def exact_change(tmp_path_factory):
    return weight_change(penalised_trainer(tmp_path_factory.mktemp("exact")))


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({}, math.exp(0.25)),
        ({"vllm_importance_sampling_clip_max": 1.1}, 1.1),
        ({"vllm_importance_sampling_mode": "sequence_truncate"}, 3.0),
        ({"vllm_importance_sampling_mode": "sequence_mask"}, 0.0),
        ({"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_min": 1.3}, 0.0),
        ({"vllm_importance_sampling_correction": False}, 1.0),
    ],
)
def test_the_policy_gradient_is_scaled_by_the_importance_weight(tmp_path, exact_change, settings, weight):
    expected, trainer = exact_change, penalised_trainer(tmp_path, **settings)
    trainer.vllm_generation.vllm_client.log_shift = 0.25
    change, logged = weight_change(trainer), trainer.state.log_history[0]
    assert expected.norm() > 1e-3 and (change - weight * expected).norm() < 1e-3 * expected.norm()
    assert logged["sampling/masked_rate"] == (weight == 0) and logged["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize(
    ("shift", "settings", "weight", "rescored"),
    [
        (0.015, {}, math.exp(0.015), 0),
        (0.05, {}, math.exp(0.05), 1),
        (0.015, {"epsilon": 0.01}, math.exp(0.015), 1),
        (0.015, {"vllm_importance_sampling_clip_max": 1.005}, 1.005, 1),
        (0.015, {"vllm_importance_sampling_correction": False}, 1.0, 1),
    ],
)
def test_rescoring_is_skipped_only_where_the_update_stays_the_same(
    tmp_path, monkeypatch, exact_change, shift, settings, weight, rescored
):
    monkeypatch.setattr("trl_agents.trainers.vllm_correction._MEASURED_STEPS", 4)
    trainer = penalised_trainer(tmp_path, **settings)
    trainer.vllm_generation.vllm_client.log_shift = shift
    assert (weight_change(trainer) - weight * exact_change).norm() < 1e-3 * exact_change.norm()
    logged = trainer.state.log_history[0]
    assert logged["sampling/rescored_rate"] == rescored
    assert logged["sampling/logp_gap/mean"] == pytest.approx(shift, abs=1e-4)


def test_a_step_without_vllms_log_probabilities_is_always_rescored(tmp_path, monkeypatch, exact_change):
    monkeypatch.setattr("trl_agents.trainers.vllm_correction._MEASURED_STEPS", 4)
    trainer = penalised_trainer(tmp_path)
    trainer.vllm_generation.vllm_client.log_shift = math.nan
    assert_same_change(weight_change(trainer), exact_change)


def test_a_reply_is_cut_at_the_end_of_its_action(tmp_path, monkeypatch):
    ids = tiny_tokenizer().encode("<think></think><action>go</aCtion> and more")

    def generate(self, prompts, **_):
        count = len(prompts)
        return {"prompt_ids": prompts, "completion_ids": [ids] * count, "logprobs": [[[None]] * len(ids)] * count}

    monkeypatch.setattr(Client, "generate", generate)
    served_trainer(tmp_path, {"action_parser": None}).train()
    assert set(saved_rows(tmp_path)["completion"]) == {"<think></think><action>go</aCtion>"}


@pytest.mark.slow
def test_ranks_with_uneven_episodes_share_a_server_under_zero3(tmp_path, saved_model):
    launch("zero3", "-m", "tests.vllm_stand_in", tmp_path / "two", saved_model)
    for kind in ("full", "lora"):
        theirs, their_length = torch.load(tmp_path / "two" / kind / "result.pt")
        ours, length = uneven_run(tmp_path / "one" / kind, saved_model, kind)
        assert_same_change(theirs, ours)
        assert their_length == length
        assert saved_rows(tmp_path / "two" / kind).to_dict() == saved_rows(tmp_path / "one" / kind).to_dict()


@pytest.mark.slow
def test_a_server_that_fails_ends_all_ranks_with_its_message(tmp_path, saved_model):
    code, output = launch(
        "multi_gpu", "-m", "tests.vllm_stand_in", tmp_path, saved_model, "failing", check=False, timeout=200
    )
    assert code and "vLLM failed with ConnectionError: the server is gone" in output

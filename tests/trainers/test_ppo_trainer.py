import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.credit.random_groups import random_group
from tests.tiny import (
    PLAIN_SGD,
    SHORT,
    assert_same_change,
    make_imitation_trainer,
    make_ppo_trainer,
    saved_rows,
    tiny_model,
    weight_change,
    weights,
)
from tests.worlds import Lock
from trl_agents import episodes_from_rollouts
from trl_agents.objectives.value import gae
from trl_agents.report import view


def literal_gae(rewards, values, gamma, lam):
    values = [*values, 0.0]
    deltas = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
    return [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]


def test_gae_is_its_definition_and_stops_at_each_episodes_end():
    for seed in range(20):
        episodes = episodes_from_rollouts(random_group(seed))
        values = [np.random.default_rng(seed + i).normal(size=len(e.steps)) for i, e in enumerate(episodes)]
        expected = [
            literal_gae([s.reward for s in e.steps], v, 0.9, 0.7) for e, v in zip(episodes, values, strict=True)
        ]
        np.testing.assert_allclose(gae(episodes, np.concatenate(values), 0.9, 0.7), np.concatenate(expected))


def test_the_stored_advantages_are_whitened_gae_on_the_stored_values(tmp_path):
    make_ppo_trainer(tmp_path, max_rollouts=3).train()
    rows = saved_rows(tmp_path).filter(lambda row: row["rollout"] == 2)
    expected = gae(episodes_from_rollouts(rows), np.array(rows["value"]), 0.95, 0.95)
    assert np.std(rows["value"]) > 1e-3
    np.testing.assert_allclose(rows["advantage"], (expected - expected.mean()) / expected.std(), atol=1e-5)
    assert '"label":"PPO"' in view(tmp_path).html


@pytest.mark.parametrize("kind", ["head", "lora", "separate"])
@pytest.mark.parametrize("mode", ["choose", "generate"])
def test_updates_do_not_depend_on_micro_batches_or_packing(tmp_path, mode, kind):
    variants = [dict(per_device_train_batch_size=1, share_prefixes=False), dict(gradient_checkpointing=True)]
    changes, values = [], []
    for i, variant in enumerate(variants):
        options = SHORT | {
            "peft_config": LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM") if kind == "lora" else None,
            "value_model": tiny_model() if kind == "separate" else None,
        }
        settings = PLAIN_SGD | variant | dict(action_mode=mode, max_rollouts=2, value_learning_rate=1e-3, beta=0.1)
        settings |= dict(tasks_per_rollout=3, max_episode_steps=3, updates_per_rollout=2)
        changes.append(weight_change(make_ppo_trainer(tmp_path / str(i), options, **settings)))
        values.append(saved_rows(tmp_path / str(i))["value"])
    assert_same_change(*changes)
    assert any(values[0]) and list(values[0]) == pytest.approx(list(values[1]), abs=1e-4)


def test_a_larger_return_changes_the_unit_and_no_value(tmp_path):
    trainer = make_ppo_trainer(tmp_path)
    trainer.train()
    function, features = trainer.objectives[1]._value_function, torch.randn(3, 32)
    before = function.fit_scale(np.zeros(1)) * function._head(features)
    assert before.any() and function.fit_scale(np.array([0.5, -50.0])) == 50
    torch.testing.assert_close(50 * function._head(features), before)


def test_the_value_loss_reaches_a_shared_model_but_not_in_the_warm_up(tmp_path, caplog):
    def change(name, **settings):
        return weight_change(
            make_ppo_trainer(tmp_path / name, SHORT, layers=1, max_rollouts=2, **PLAIN_SGD | settings)
        )

    assert not change("warming", value_warmup_rollouts=2).any() and any(saved_rows(tmp_path / "warming")["value"])
    assert "the policy will not be trained" in caplog.text
    assert (change("with", vf_coef=1.0) - change("without", vf_coef=0.0)).norm() > 1e-3


@pytest.mark.parametrize("separate", [False, True])
def test_a_run_resumes_exactly_and_its_policy_loads_alone(tmp_path, saved_model, separate):
    def train(name, resume=None, **settings):
        settings |= dict(max_rollouts=3, tasks_per_rollout=4, save_strategy="steps", lr_scheduler_type="constant")
        options = SHORT | {"model": saved_model}
        trainer = make_ppo_trainer(tmp_path / name, options, separate_value_model=separate, **settings)
        trainer.train(resume)
        return weights(trainer.model)

    train("parts", max_steps=6)
    assert torch.equal(train("parts", True), whole := train("whole"))
    assert saved_rows(tmp_path / "parts").to_dict() == saved_rows(tmp_path / "whole").to_dict()
    model, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-12", output_loading_info=True)
    assert torch.equal(weights(model), whole) and not any(problems.values())


@pytest.mark.parametrize("separate", [False, True])
def test_it_learns_a_lock_and_the_values_follow(tmp_path, separate):
    tasks = Dataset.from_dict({"code": ["aab", "bab", "abb", "bba"]})
    options = dict(environment_factory=Lock, train_dataset=tasks, eval_dataset=tasks)
    options |= dict(prompt_builder=lambda seen: seen.observation)
    settings = dict(tasks_per_rollout=32, max_rollouts=20, temperature=1.0, learning_rate=1e-3, logging_steps=4)
    settings |= dict(separate_value_model=separate, layers=1)
    trainer = make_ppo_trainer(tmp_path, options, value_learning_rate=1e-3 if separate else None, **settings)
    trainer.train()
    lines = trainer.state.log_history
    assert lines[0]["success_rate"] < 0.4 and trainer.evaluate()["eval_success_rate"] == 1
    assert lines[-3]["value/mean"] > 0.7 and any("value/explained_variance" in line for line in lines)


@pytest.mark.parametrize("kind", ["reward model", "its folder", "adapter"])
def test_a_value_model_starts_from_the_weights_that_it_is_given(tmp_path, saved_model, kind):
    if kind == "adapter":
        warm = make_imitation_trainer(tmp_path / "warm", None, {"model": saved_model, "peft_config": LoraConfig()})
        warm.train()
        warm.save_model()
        expected = warm.model.merge_and_unload().base_model
        trainer = make_ppo_trainer(tmp_path / "run", {"model": tmp_path / "warm"}, separate_value_model=True)
    else:
        scorer = AutoModelForSequenceClassification.from_pretrained(saved_model, num_labels=1)
        scorer.save_pretrained(tmp_path / "scorer")
        expected = scorer.base_model
        trainer = make_ppo_trainer(
            tmp_path / "run", {"value_model": tmp_path / "scorer" if "folder" in kind else scorer}
        )
    start = weights(expected)
    body = trainer.objectives[1]._value_function._model.base_model
    assert torch.allclose(weights(body), start, atol=1e-6)
    trainer.train()
    assert not torch.equal(weights(body), start)

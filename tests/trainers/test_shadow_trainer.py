import json
import random
from dataclasses import replace

import pytest
import torch
from datasets import Dataset, load_dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from tests.tiny import (
    PLAIN_SGD,
    SHORT,
    assert_same_change,
    make_quick_trainer,
    make_trainer,
    saved_rows,
    weight_change,
    weights,
)
from tests.worlds import Corridor, Lock, corridor_tasks
from trl_agents import ShadowConfig, ShadowTrainer
from trl_agents.credit import assign_credit
from trl_agents.credit.lookup import METHODS


def test_it_is_a_grpo_trainer_that_learns(tmp_path):
    tasks = Dataset.from_dict({"code": ["aba", "bab"]})
    options = dict(
        environment_factory=Lock, train_dataset=tasks, eval_dataset=tasks, prompt_builder=lambda s: s.observation
    )
    trainer = make_trainer(
        tmp_path, options, max_rollouts=20, num_generations=16, learning_rate=3e-3, temperature=3.0, eval_temperature=0
    )
    assert isinstance(trainer, GRPOTrainer)
    assert trainer.evaluate()["eval_success_rate"] == 0
    trainer.train()
    assert trainer.evaluate()["eval_success_rate"] == 1


@pytest.mark.parametrize("method", METHODS)
def test_saved_rollouts_open_as_a_dataset_and_reproduce_their_credit(tmp_path, method):
    settings = dict(gamma=0.8, gae_lambda=0.3, dca_weight=2, scale_rewards="group", format_penalty=0.5)
    run = dict(action_mode="generate", credit_method=method, max_rollouts=2, updates_per_rollout=1)
    make_trainer(tmp_path, SHORT, **run, **settings).train()
    rows = load_dataset("parquet", data_dir=str(tmp_path / "rollouts"), split="train", cache_dir=str(tmp_path / "c"))
    assert set(zip(rows["rollout"], rows["group"], strict=True)) == {(0, 0), (0, 1), (1, 2), (1, 3)}
    assert not all(rows["well_formed"]) and len(set(rows["advantage"])) > 3
    assert all(row["observation"] in row["prompt"] and row["task_id"].startswith("task-") for row in rows)
    assert assign_credit(rows, method, **settings).to_list() == rows.to_list()


def test_the_logs_describe_the_rollout(tmp_path):
    trainer = make_trainer(tmp_path, num_generations=8)
    trainer.train()
    line, rows = trainer.state.log_history[0], saved_rows(tmp_path)
    ends = [row for row in rows if row["terminated"] or row["truncated"]]
    assert len(ends) == 16
    assert line["success_rate"] == line["ended/success"] == sum(row["success"] for row in ends) / 16 > 0
    assert line["episode_length"] == len(rows) / 16
    assert line["score"] == pytest.approx(sum(row["score"] for row in ends) / 16)
    assert line["credit/lookalike_pairs"] > line["credit/separated_pairs"] == line["malformed_rate"] == 0
    assert all(line[f"time/{phase}"] > 0 for phase in ("acting", "environments", "credit", "saving", "update"))


def test_the_seed_decides_the_run(tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        make_quick_trainer(tmp_path / name, seed=seed).train()
    a, b, c = (saved_rows(tmp_path / name).to_list() for name in "abc")
    assert a == b != c


def test_a_stochastic_environment_is_warned_of_once(tmp_path, caplog):
    rng = random.Random(0)

    class Slippery(Corridor):
        def step(self, action):
            return replace(super().step(action), reward=rng.random())

    make_quick_trainer(tmp_path, {"environment_factory": Slippery}, max_rollouts=3).train()
    assert caplog.text.count("assumes a deterministic environment") == 1


def test_evaluation_plays_each_task_and_leaves_training_as_it_was(tmp_path):
    tasks = {"near": corridor_tasks([1]), "far": corridor_tasks([9, 9])}
    settings = PLAIN_SGD | dict(max_rollouts=2, eval_temperature=30.0, num_generations_eval=5)
    watched = make_trainer(tmp_path / "a", {"eval_dataset": tasks}, eval_strategy="steps", eval_steps=1, **settings)
    assert_same_change(weight_change(watched), weight_change(make_trainer(tmp_path / "b", **settings)))
    metrics = watched.evaluate()
    assert metrics["eval_far_success_rate"] == 0 < metrics["eval_near_success_rate"]
    assert watched.evaluate("near")["eval_episode_length"] == metrics["eval_near_episode_length"]


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_given_by_path_is_trained_and_saved_for_from_pretrained(tmp_path, saved_model, lora):
    peft_config = LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None
    options = {"model": saved_model, "processing_class": None, "peft_config": peft_config}
    trainer = make_trainer(tmp_path, options, learning_rate=1e-2, beta=0.1)
    ids = torch.tensor([[1, 2, 3]])
    before = trainer.model(ids).logits
    trainer.train()
    trainer.save_model()
    loaded = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(ids).logits, trainer.model(ids).logits)
    assert not torch.allclose(loaded(ids).logits, before)
    assert json.loads((tmp_path / "agent_config.json").read_text())["action_mode"] == "choose"


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainable_layers_leaves_the_rest_alone(tmp_path, checkpointing):
    trainer = make_trainer(tmp_path, trainable_layers=1, learning_rate=1e-2, gradient_checkpointing=checkpointing)
    before = {name: parameter.clone() for name, parameter in trainer.model.named_parameters()}
    trainer.train()
    changed = {name for name, parameter in trainer.model.named_parameters() if not parameter.equal(before[name])}
    assert changed == {name for name in before if ".layers.1." in name}


def test_bf16_autocast_trains(tmp_path):
    trainer = make_trainer(tmp_path, bf16=True, learning_rate=1e-3, beta=0.1)
    assert 0 < weight_change(trainer).norm() < float("inf")
    assert trainer.player.runner.shortcuts.share_prefixes


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path):
    settings = dict(max_rollouts=3, samples_per_update=9, learning_rate=1e-3, save_strategy="steps", save_steps=1)
    whole = make_trainer(tmp_path, **settings)
    whole.train()
    rows = saved_rows(tmp_path).to_list()
    first = min(tmp_path.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    resumed = make_trainer(tmp_path, **settings)
    resumed.train(resume_from_checkpoint=first)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=1e-7)
    assert saved_rows(tmp_path).to_list() == rows
    finished = make_trainer(tmp_path, **settings)
    assert finished.train(resume_from_checkpoint=True).global_step == whole.state.global_step
    assert torch.equal(weights(finished.model), weights(resumed.model))
    with pytest.raises(ValueError, match="`tasks_per_rollout` is 1"):
        make_trainer(tmp_path, tasks_per_rollout=1, **settings).train(resume_from_checkpoint=first)


def test_a_new_run_does_not_touch_an_earlier_one(tmp_path):
    make_trainer(tmp_path).train()
    with pytest.raises(FileExistsError, match="already holds a run"):
        make_trainer(tmp_path, seed=1).train()


def test_rollouts_can_be_turned_off(tmp_path):
    make_trainer(tmp_path, save_rollouts=False).train()
    assert not (tmp_path / "rollouts").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataset": None, "environment_factory": {"a": Corridor}}, "requires a `train_dataset`"),
        ({"train_dataset": corridor_tasks().select([])}, "`train_dataset` has no tasks"),
        ({"eval_dataset": [{"length": 1}]}, "`eval_dataset` is"),
        ({"environment_factory": Corridor()}, "`environment_factory` is a Corridor"),
        ({"action_parser": print}, "no reply to parse"),
    ],
)
def test_wrong_arguments_are_named_before_the_model_loads(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(tmp_path, options | {"model": str(tmp_path / "no-model")})


def test_a_setting_changed_after_the_config_was_made_is_still_refused(tmp_path):
    config = ShadowConfig(str(tmp_path))
    config.top_p = 0.1
    with pytest.raises(ValueError, match="`top_p`"):
        ShadowTrainer(str(tmp_path), config, corridor_tasks(), environment_factory=Corridor)


def test_accumulation_by_way_of_accelerate_is_refused(tmp_path):
    with pytest.raises(ValueError, match="accumulation is derived"):
        make_trainer(tmp_path, accelerator_config={"gradient_accumulation_kwargs": {"num_steps": 2}})


def test_a_plain_grpo_config_is_refused(tmp_path):
    with pytest.raises(TypeError, match="Pass a ShadowConfig"):
        ShadowTrainer(str(tmp_path), GRPOConfig(str(tmp_path), use_cpu=True), environment_factory=Corridor)

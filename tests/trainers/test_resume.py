import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from tests.tiny import (
    SHORT,
    make_quick_trainer,
    make_ricol_trainer,
    make_trainer,
    patchy_critic,
    saved_rows,
    tiny_model,
    weights,
)
from trl_agents import Agent

SETTINGS = dict(learning_rate=1e-3, lr_scheduler_type="constant", save_strategy="steps", save_steps=4)


def build(folder, kind="choose", **settings):
    options = {"peft_config": LoraConfig(task_type="CAUSAL_LM")} if kind == "lora" else None
    if kind == "ricol":
        return make_ricol_trainer(folder, patchy_critic, **SETTINGS | settings)
    mode = "generate" if kind == "generate" else "choose"
    return make_quick_trainer(folder, options, action_mode=mode, beta=0.1, entropy_coef=0.1, **SETTINGS | settings)


@pytest.mark.parametrize("kind", ["choose", "generate", "lora", "ricol"])
def test_a_run_that_stopped_in_the_middle_of_a_rollout_makes_its_remaining_updates(tmp_path, kind):
    whole = build(tmp_path / "whole", kind, max_rollouts=2)
    whole.train()
    for steps in (2, 5, -1):
        resumed = build(tmp_path / "broken", kind, max_rollouts=2, max_steps=steps)
        resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 8 and torch.equal(weights(resumed.model), weights(whole.model))
    assert saved_rows(tmp_path / "broken").to_dict() == saved_rows(tmp_path / "whole").to_dict()


@pytest.mark.parametrize("lost", [[], ["model.norm.weight"], ["model.embed_tokens.weight"]])
def test_a_tied_weight_is_called_missing_only_if_it_is(tmp_path, monkeypatch, lost):
    def tied(**settings):
        model = tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
        return make_quick_trainer(tmp_path, {"model": model}, **SETTINGS | settings)

    tied().train()
    file = tmp_path / "checkpoint-4/model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(file).items() if name not in lost}, file)
    monkeypatch.setattr("transformers.trainer.logger.warning", (warnings := []).append)
    tied(max_steps=5, max_rollouts=2).train(resume_from_checkpoint=True)
    missing = lost + ["lm_head.weight"] * ("model.embed_tokens.weight" in lost)
    assert [text.partition(": ")[2] for text in warnings if "missing keys" in text] == [f"{missing}."] * len(lost)


def test_going_back_to_an_earlier_checkpoint_sets_the_rest_aside(tmp_path):
    build(tmp_path, max_rollouts=3).train()
    build(tmp_path, max_rollouts=2).train(resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert set(saved_rows(tmp_path)["rollout"]) == {0, 1} and not (tmp_path / "checkpoint-12").exists()
    aside = {path.name for path in tmp_path.glob("_superseded/1/*")}
    assert aside == {"checkpoint-8", "checkpoint-12", "rollout-000001.parquet", "rollout-000002.parquet"}


def test_a_save_that_fails_leaves_the_last_checkpoint_and_marks_its_own(tmp_path, monkeypatch):
    build(tmp_path, save_total_limit=1).train()
    trainer = build(tmp_path, max_rollouts=2, save_total_limit=1)
    monkeypatch.setattr(trainer, "_save_rng_state", lambda _: open("/no such folder/state", "w").close())
    with pytest.raises(OSError):
        trainer.train(resume_from_checkpoint=True)
    assert build(tmp_path, max_rollouts=2).check_start(True)[0] == tmp_path / "checkpoint-4"
    with pytest.raises(ValueError, match="not written to its end"):
        build(tmp_path, max_rollouts=3).train(resume_from_checkpoint=tmp_path / "checkpoint-8")
    with pytest.raises(ValueError, match="not written to its end"):
        Agent.from_pretrained(tmp_path / "checkpoint-8", **SHORT)


def test_a_checkpoint_is_not_resumed_into_another_runs_folder(tmp_path):
    for name in ("one", "other"):
        build(tmp_path / name).train()
    with pytest.raises(FileExistsError, match="is no part of"):
        build(tmp_path / "other", max_rollouts=2).train(resume_from_checkpoint=tmp_path / "one/checkpoint-4")


def test_a_finished_run_without_checkpoints_is_not_started_again(tmp_path):
    trainer = build(tmp_path, save_strategy="no")
    trainer.train()
    trainer.save_model()
    with pytest.raises(ValueError, match="saved model but no checkpoint"):
        build(tmp_path).train(resume_from_checkpoint=True)


def test_a_new_learning_rate_takes_effect_and_changes_are_told(tmp_path, caplog):
    build(tmp_path).train()
    trainer = build(tmp_path, max_rollouts=2, learning_rate=1e-6, gamma=0.5)
    trainer.train(resume_from_checkpoint=True)
    rates = [line["learning_rate"] for line in trainer.state.log_history if "learning_rate" in line]
    assert rates == pytest.approx([1e-3] * 4 + [1e-6] * 4)
    moved = weights(trainer.model) - weights(Agent.from_pretrained(tmp_path / "checkpoint-4", **SHORT).model)
    assert 0 < moved.abs().max() < 1e-5
    assert "`learning_rate` was 0.001 and is now 1e-06" in caplog.text and "`gamma` was 0.95" in caplog.text


def test_the_same_trainer_goes_on_when_its_run_is_made_longer(tmp_path):
    (trainer := build(tmp_path)).train()
    trainer.args.max_rollouts = 2
    assert trainer.train(resume_from_checkpoint=True).global_step == 8
    with pytest.raises(ValueError, match="is a run's folder"):
        trainer.train(resume_from_checkpoint=tmp_path)


def test_an_adapter_is_resumed_on_its_bases_weights_wherever_they_lie_and_on_no_others(tmp_path, saved_model):
    def on(model):
        return make_trainer(tmp_path / "run", {"model": model, "peft_config": LoraConfig()}, **SETTINGS)

    on(saved_model).train()
    copied = shutil.copytree(saved_model, tmp_path / "copied")
    assert on(copied).train(resume_from_checkpoint=True).global_step == 4
    tiny_model(initializer_range=0.2).save_pretrained(copied)
    with pytest.raises(ValueError, match=r"`model` has other weights than those that .* is an adapter for"):
        on(copied).train(resume_from_checkpoint=True)

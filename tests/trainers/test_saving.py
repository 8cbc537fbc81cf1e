"""What is saved is what was trained, and saving spoils nothing else."""

import os
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.tiny import make_imitation_trainer, make_trainer, tiny_model, weight_change, weights
from trl_agents import Agent

IDS = torch.arange(60, 70)[None]
LORA = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
SAVING = dict(save_strategy="steps", save_steps=4)


@torch.no_grad()
def gap(model, other):
    return float((model.eval()(IDS).logits - other.eval()(IDS).logits).abs().max())


def changed_in_memory(saved_model):
    model = AutoModelForCausalLM.from_pretrained(saved_model)
    model.model.layers[1].mlp.down_proj.weight.data *= 1.01
    return model


@pytest.mark.parametrize("base", ["warm start", "edited", "never saved", "wrapped by the user", "PiSSA"])
def test_an_adapter_reloads_on_the_base_that_it_was_trained_on(tmp_path, saved_model, base):
    options = {"model": changed_in_memory(saved_model), "peft_config": LORA}
    if base == "warm start":
        warm = make_imitation_trainer(tmp_path / "warm", None, {"model": saved_model}, learning_rate=0.03)
        warm.train()
        options["model"] = warm.model
    elif base == "never saved":
        options["model"] = tiny_model()
    elif base == "wrapped by the user":
        options = {"model": get_peft_model(options["model"], LoraConfig(task_type="CAUSAL_LM"))}
    elif base == "PiSSA":
        options["peft_config"] = LoraConfig(init_lora_weights="pissa", task_type="CAUSAL_LM")
    trainer = make_trainer(tmp_path / "run", options, **SAVING)
    trainer.train()
    trainer.save_model(str(tmp_path / "model"))
    assert gap(trainer.model, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model")) < 1e-5
    for folder in ("model", "run"):
        shutil.move(tmp_path / folder, tmp_path / f"moved {folder}")
    for folder in ("moved model", "moved run/checkpoint-4"):
        assert gap(trainer.model, Agent.from_pretrained(tmp_path / folder).model) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_base_that_is_in_its_files_is_not_saved_again(tmp_path, saved_model, dtype):
    model = AutoModelForCausalLM.from_pretrained(saved_model, dtype=dtype)
    make_trainer(tmp_path, {"model": model, "peft_config": LORA}).save_model()
    assert not (tmp_path / "base_model").exists()
    assert Agent.from_pretrained(tmp_path).model.dtype == dtype


@pytest.mark.parametrize("pushing", [{}, {"push_to_hub": True, **SAVING}], ids=["at the end", "from a checkpoint"])
def test_an_adapters_own_base_goes_to_the_hub_with_it(hub, tmp_path, saved_model, pushing):
    options = {"model": changed_in_memory(saved_model), "peft_config": LORA}
    trainer = make_trainer(tmp_path / "walker", options, hub_token="hf_x", **pushing)
    trainer.train()
    if not pushing:
        trainer.push_to_hub()
    shutil.rmtree(tmp_path / "walker")
    assert gap(trainer.model, Agent.from_pretrained("me/walker").model) < 1e-5


def test_a_run_is_resumed_on_the_base_that_it_saved(tmp_path, saved_model):
    run = tmp_path / "run"

    def on(model, rollouts):
        return make_trainer(run, {"model": model, "peft_config": LORA}, max_rollouts=rollouts, **SAVING)

    on(changed_in_memory(saved_model), 1).train()
    with pytest.raises(ValueError, match=r"which are in .*base_model"):
        on(saved_model, 2).train(resume_from_checkpoint=True)
    trainer = on(run / "base_model", 2)
    trainer.train(resume_from_checkpoint=True)
    shutil.move(run, tmp_path / "moved")
    assert gap(trainer.model, Agent.from_pretrained(tmp_path / "moved/checkpoint-8").model) < 1e-5


def test_a_base_in_a_folder_is_found_from_anywhere_and_refused_once_it_is_overwritten(
    tmp_path, saved_model, monkeypatch
):
    shutil.copytree(saved_model, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    trainer = make_trainer("run", {"model": "base", "peft_config": LORA})
    trainer.save_model()
    os.chdir("run")
    assert gap(trainer.model, Agent.from_pretrained(".").model) < 1e-5
    changed_in_memory(saved_model).save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="holds other weights than when the adapter"):
        Agent.from_pretrained(".")


@pytest.mark.parametrize("adapter", [None, LORA], ids=["trained", "adapted"])
def test_a_trainer_does_not_save_a_model_that_another_has_changed(tmp_path, saved_model, adapter):
    warm = make_imitation_trainer(tmp_path / "warm", None, {"model": saved_model})
    warm.train()
    later = make_trainer(tmp_path / "later", {"model": warm.model, "peft_config": adapter})
    if not adapter:
        warm.save_model()
        later.train()
    with pytest.raises(ValueError, match="Another trainer has trained this one's model or added an adapter"):
        warm.save_model()
    later.save_model()


@pytest.mark.parametrize("how", ["from_pretrained", "Agent", "merged"])
def test_a_model_object_keeps_its_warm_start(tmp_path, saved_model, how):
    parts = {"model": saved_model, "peft_config": None if how == "from_pretrained" else LORA}
    warm = make_imitation_trainer(tmp_path / "warm", None, parts)
    warm.train()
    warm.save_model()
    if how == "merged":
        model = warm.model.merge_and_unload().requires_grad_()
    elif how == "Agent":
        model = Agent.from_pretrained(tmp_path / "warm").model.requires_grad_()
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "warm")
    assert make_trainer(tmp_path / "later", {"model": model}).warm_start == warm.warm_start


def test_an_adapter_is_not_resumed_on_other_layers(tmp_path, saved_model):
    def on(layer):
        return make_trainer(
            tmp_path, {"model": saved_model, "peft_config": LoraConfig(target_modules=[layer])}, **SAVING
        )

    on("q_proj").train()
    with pytest.raises(ValueError, match=r"`adapted_layers` is 'v_proj .* was trained with 'q_proj"):
        on("v_proj").train(resume_from_checkpoint=True)


def test_an_adapter_and_a_whole_model_do_not_share_a_folder(tmp_path, saved_model):
    whole = make_trainer(tmp_path / "whole")
    adapter = make_trainer(tmp_path / "adapter", {"model": saved_model, "peft_config": LORA})
    for trainer in (whole, adapter):
        trainer.save_model()
    with pytest.raises(FileExistsError, match="holds a whole model, and this is an adapter"):
        adapter.save_model(whole.args.output_dir)
    with pytest.raises(FileExistsError, match="holds an adapter, and this is a whole model"):
        whole.save_model(adapter.args.output_dir)


@pytest.mark.parametrize("adapter", [None, LORA], ids=["whole", "adapter"])
@pytest.mark.parametrize("is_our_card", [False, True], ids=["notes", "an edited card"])
def test_a_readme_that_someone_wrote_or_edited_stays_as_it_is(tmp_path, saved_model, adapter, is_our_card):
    trainer = make_trainer(tmp_path, {"model": saved_model, "peft_config": adapter})
    trainer.save_model()
    trainer.save_model()
    assert not (tmp_path / "MODEL_CARD.md").exists()
    readme = tmp_path / "README.md"
    text = readme.read_text().replace("## Run it", "Ask me.\n\n## Run it") if is_our_card else "Notes on trl-agents."
    readme.write_text(text)
    trainer.save_model()
    assert readme.read_text() == text and "## Run it" in (tmp_path / "MODEL_CARD.md").read_text()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"trainable_layers": 1}, {"bf16": True}, {"beta": 0.1}], ids=str)
def test_weights_in_half_precision_learn_as_those_in_float32_do(tmp_path, dtype, settings):
    changes = []
    for name, model in {"half": tiny_model().to(dtype), "full": tiny_model().to(dtype).float()}.items():
        trainer = make_trainer(
            tmp_path / name, {"model": model}, learning_rate=1e-6, updates_per_rollout=1, **settings
        )
        changes.append(weight_change(trainer))
    assert torch.equal(*changes) and changes[0].any()
    assert weights(trainer.model).dtype == torch.float32

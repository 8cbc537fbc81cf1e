"""Mistakes show as one message, before a model's weights are read."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
from peft import LoraConfig

from tests.tiny import make_trainer, tiny_model, tiny_tokenizer
from tests.worlds import corridor_tasks
from trl_agents import Agent
from trl_agents._utils import extras
from trl_agents.cli import main
from trl_agents.trainers import preflight

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def weightless(saved_model, tmp_path):
    """Loading it would fail with another message than the ones that these tests expect."""
    return shutil.copytree(saved_model, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("shadow_babyai", "--gama 0.5", r"--gama \(did you mean gamma\?\)"),
        ("shadow_babyai", "--gamma high", "--gamma: invalid float value: 'high'"),
        ("shadow_babyai", "--gamma 2", "`gamma` is 2.0. Use a number from 0 to 1"),
        ("shadow_babyai", "--level GoToObject", "no BabyAI level. The closest are GoToObj"),
        ("shadow_babyai", "--top_p 0.9", "does not support `top_p`.*Leave it unset"),
        ("shadow_babyai", "--ignore_data_skip", "`ignore_data_skip`.*read straight from the dataset"),
        ("shadow_babyai", "--metric_for_best_model loss", "`metric_for_best_model` is 'loss'.*success_rate"),
        ("shadow_babyai", "--use_vllm --action_mode generate", r"`use_vllm` needs vllm.*pip install '.\[vllm\]'"),
        ("shadow_babyai", "--report_to wandb", "`report_to` names 'wandb', which is not installed"),
        ("shadow_babyai", "--model_name_or_path nobody/nothing", "'nobody/nothing' is no folder.*Check its spelling"),
        ("shadow_babyai", "--model_name_or_path ./no/such/model", "'./no/such/model' is no folder with a model"),
        ("shadow_babyai", "--model_name_or_path .", "'.' is no folder with a model"),
        ("shadow_babyai", "--output_dir weightless", "weightless already holds a run or a model"),
        ("shadow_babyai", "--output_dir weightless/config.json/out", "`output_dir`.*cannot be written"),
        ("shadow_babyai", "--output_dir out --resume_from_checkpoint old", "Cannot resume from old"),
        ("shadow_babyai", "--config none.yaml", "No such file.*none.yaml"),
        ("shadow_babyai", "--lora_r 8", "`lora_r` is set, but has no effect without `use_peft`"),
        ("shadow_babyai", "--eval_steps 5", "`eval_steps` needs evaluations"),
        ("shadow_babyai", "--save_strategy best", '"best"` needs evaluations'),
        ("shadow_babyai", '--model_init_kwargs {"a"}', "A flag's value is not valid JSON"),
        ("shadow_webshop", "--data_dir nowhere", "`data_dir` is 'nowhere', which is not a folder"),
        ("shadow_alfworld", "", r"ALFWorld needs alfworld.*pip install '.\[alfworld\]'"),
        ("ricol_babyai", "--critic local --local_critic nobody/nothing", "'nobody/nothing' is no folder"),
    ],
)
def test_a_recipe_ends_with_one_message(weightless, tmp_path, monkeypatch, hub, recipe, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    monkeypatch.setattr(preflight, "get_available_reporting_integrations", list)
    monkeypatch.setattr(sys, "argv", [recipe, "--use_cpu", "--model_name_or_path", str(weightless), *flags.split()])
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        runpy.run_path(str(RECIPES / f"{recipe}.py"), run_name="__main__")


@pytest.mark.parametrize("command", ["demo", "eval babyai", "play babyai"])
def test_every_command_names_a_wrong_model(tmp_path, monkeypatch, hub, command):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="'nobody/nothing' is no folder with a model"):
        main([*command.split(), "--model_name_or_path", "nobody/nothing"])


def test_a_tokenizer_that_cannot_write_a_chat_says_what_to_pass(weightless, tmp_path):
    (weightless / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match=r"no chat template.*`processing_class`"):
        make_trainer(tmp_path / "out", {"model": weightless, "processing_class": None})
    with pytest.raises(ValueError, match="no chat template"):
        Agent.from_pretrained(weightless)
    endless = tiny_tokenizer("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    endless.eos_token = None
    with pytest.raises(ValueError, match=r"no token that ends a reply.*`eos_token`"):
        make_trainer(tmp_path / "out", {"model": weightless, "processing_class": endless})


def test_an_adapter_is_trained_further_in_the_way_that_the_message_says(tmp_path, saved_model):
    from peft import AutoPeftModelForCausalLM

    first = make_trainer(tmp_path / "a", {"model": saved_model, "peft_config": LoraConfig(task_type="CAUSAL_LM")})
    first.save_model()
    with pytest.raises(ValueError, match=r"is an adapter.*is_trainable=True"):
        make_trainer(tmp_path / "b", {"model": tmp_path / "a"})
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "a", is_trainable=True)
    assert make_trainer(tmp_path / "b", {"model": model}).train().global_step == 4


def test_arguments_that_would_fail_late_or_do_nothing_are_refused(tmp_path, saved_model):
    best = dict(eval_strategy="steps", save_strategy="steps", eval_steps=4, save_steps=4, load_best_model_at_end=True)
    with pytest.raises(ValueError, match="must name one, as in 'near_success_rate'"):
        make_trainer(tmp_path, {"eval_dataset": {"near": corridor_tasks([1])}}, **best)
    with pytest.raises(ValueError, match="`save_rollouts` is 'false'"):
        make_trainer(tmp_path, save_rollouts="false")
    with pytest.raises(ValueError, match="no weights to train"):
        make_trainer(tmp_path, {"model": tiny_model().requires_grad_(False)})
    with pytest.raises(TypeError, match="'dtyp'"):
        make_trainer(tmp_path, {"model": saved_model}, model_init_kwargs={"dtyp": "float32"})
    (trainer := make_trainer(tmp_path)).args.max_episode_steps = 9
    with pytest.raises(ValueError, match="`max_episode_steps` has been changed since the trainer was made"):
        trainer.train()


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_checkpoints_file_that_was_cut_short_is_named(tmp_path, name):
    make_trainer(tmp_path, save_strategy="steps").train()
    path = tmp_path / "checkpoint-4" / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        make_trainer(tmp_path).train(resume_from_checkpoint=True)


def test_neither_a_trained_model_nor_a_readme_is_replaced(tmp_path):
    (trainer := make_trainer(tmp_path / "run")).train()
    trainer.save_model()
    with pytest.raises(FileExistsError, match="holds a trained model, and this one is untrained"):
        make_trainer(tmp_path / "run").save_model()
    (tmp_path / "README.md").write_text("My notes")
    with pytest.raises(FileExistsError, match="is not a model's card of ours"):
        make_trainer(tmp_path).train()


def test_a_folder_with_someone_elses_model_is_left_alone(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    for resume in (False, True):
        with pytest.raises((FileExistsError, ValueError), match=r"holds a (run or a|saved) model"):
            make_trainer(tmp_path).train(resume_from_checkpoint=resume)


def test_a_downloaded_model_is_trained_while_the_hub_is_down(tmp_path, saved_model, hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    shutil.copytree(saved_model, tmp_path / "cache/models--me--base/snapshots" / ("0" * 40))
    (tmp_path / "cache/models--me--base/refs").mkdir()
    (tmp_path / "cache/models--me--base/refs/main").write_text("0" * 40)
    hub.shutdown()
    hub.server_close()
    assert make_trainer(tmp_path / "out", {"model": "me/base"}).train().global_step == 4

import json
import runpy
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM
from trl import ModelConfig

from tests.tiny import saved_rows
from trl_agents import RICOLConfig, ShadowConfig
from trl_agents.cli import main
from trl_agents.recipes import parse_recipe, presets

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture(autouse=True)
def no_gpu_and_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(presets, "has_accelerator", lambda: False)


def parse(*flags, recipe="shadow_webshop.py"):
    script = runpy.run_path(str(RECIPES / recipe))
    classes = (script["ShopOptions"], ShadowConfig, ModelConfig)
    return parse_recipe(classes, script["PAPER"], script["CPU"], flags)


def test_the_demo_reports_and_saves(tmp_path, saved_model, capsys):
    flags = ["demo", "--model_name_or_path", saved_model, "--max_rollouts", "1", "--eval_tasks", "4"]
    main(flags)
    results = json.loads((tmp_path / "outputs/demo/results.json").read_text())
    assert results["rollouts"] == 1 and {"success_before", "success_after"} <= results.keys()
    assert f"random policy{results['success_random']:16.2f}" in capsys.readouterr().out
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "outputs/demo").config.hidden_size == 32
    assert "go to the" in (tmp_path / "outputs/demo/view.html").read_text()

    main(flags)
    assert (tmp_path / "outputs/demo-2/results.json").is_file()
    with pytest.raises(SystemExit, match="Error: outputs/demo already holds a run"):
        main([*flags, "--output_dir", "outputs/demo"])


@pytest.mark.parametrize("mode", ["choose", "generate"])
@pytest.mark.parametrize("recipe", ["shadow_webshop", "shadow_babyai"])
def test_recipes_train_in_both_modes(tmp_path, saved_model, monkeypatch, capsys, recipe, mode):
    flags = f"--max_steps 2 --eval_tasks 2 --num_generations 2 --max_episode_steps 3 --action_mode {mode}"
    flags += " --max_completion_length 4" + " --use_peft" * (mode == "generate")
    flags += " --warm_start_tasks 4" * (recipe == "shadow_webshop")
    monkeypatch.setattr(sys, "argv", [recipe, "--model_name_or_path", saved_model, *flags.split()])
    runpy.run_path(str(RECIPES / f"{recipe}.py"), run_name="__main__")
    folder = tmp_path / "outputs" / recipe
    assert "small CPU preset" in capsys.readouterr().out
    assert "score_after" in json.loads((folder / "results.json").read_text())
    assert (folder / "adapter_config.json").exists() == (mode == "generate")
    assert set(saved_rows(folder)["well_formed"]) == {mode == "choose"}


def test_the_ricol_recipe_says_that_it_used_an_expert(tmp_path, saved_model, monkeypatch, capsys):
    flags = ["--model_name_or_path", saved_model, "--max_steps", "2", "--eval_tasks", "2", "--max_episode_steps", "3"]
    monkeypatch.setattr(sys, "argv", ["ricol_babyai.py", *flags])
    runpy.run_path(str(RECIPES / "ricol_babyai.py"), run_name="__main__")
    assert "drew on the environment's expert" in capsys.readouterr().out
    assert json.loads((tmp_path / "outputs/ricol_babyai/results.json").read_text())["critic_uses_expert"]


def test_with_a_gpu_the_defaults_are_the_papers(monkeypatch, capsys):
    monkeypatch.setattr(presets, "has_accelerator", lambda: True)
    options, config, model = parse()
    assert (model.model_name_or_path, options.demo_shop, options.reward) == (
        "Qwen/Qwen2.5-1.5B-Instruct",
        False,
        "success",
    )
    assert (config.action_mode, config.gae_lambda, config.dca_weight) == ("generate", 0, 30)
    assert config.credit_settings().gamma == 0.95
    assert (config.samples_per_update, config.max_rollouts, config.beta, config.history_length) == (64, 150, 0.01, 2)
    assert capsys.readouterr().out == ""
    _, config, model = parse("--use_peft")
    assert (model.lora_r, model.lora_alpha, config.learning_rate, config.beta) == (64, 64, 3e-6, 0)


def test_there_is_a_config_for_each_row_of_the_papers_tables():
    found = set()
    for path in set(RECIPES.glob("configs/*.yaml")) - set(RECIPES.glob("configs/*_ppo.yaml")):
        environment = path.name.partition("_")[0]
        script = runpy.run_path(str(RECIPES / f"shadow_{environment}.py"))
        classes = (script.get("ShopOptions") or script["GameOptions"], ShadowConfig, ModelConfig)
        _, config, model = parse_recipe(classes, script["PAPER"], script["CPU"], ["--config", str(path)])
        assert (config.max_rollouts, config.action_mode) == (150, "generate")
        unscaled = config.credit_method in ("shadow", "gigpo", "rloo") or path.match("webshop_*_hgpo.yaml")
        assert (config.credit_settings().scale_rewards == "group") != unscaled
        shadow = config.gae_lambda, config.dca_weight, config.separate_states
        method = shadow if config.credit_method == "shadow" else config.credit_method
        found.add((environment, model.model_name_or_path.split("-")[1], method))
    table_1 = {
        (environment, size, method)
        for environment, shadow in {"alfworld": (0.5, 6, True), "webshop": (0, 30, True)}.items()
        for size in ("1.5B", "7B")
        for method in (shadow, "gigpo", "grpo", "rloo", "hgpo", "graphgpo", "crbc")
    }
    table_2 = {("alfworld", "1.5B", shadow) for shadow in [(0.5, 0, True), (1, 6, True), (0.5, 6, False)]}
    assert found == table_1 | table_2


def test_ricols_gpu_preset_keeps_trained_weights_out_of_bf16():
    script = runpy.run_path(str(RECIPES / "ricol_babyai.py"))
    classes = (script["Options"], RICOLConfig, ModelConfig)
    for flags, expected in {"": (True, "bfloat16"), "--use_peft false": (False, "float32")}.items():
        options, _, model = parse_recipe(classes, script["PAPER"], script["CPU"], ["--preset", "gpu", *flags.split()])
        assert (options.level, options.critic, model.use_peft, model.dtype) == ("GoToLocal", "endpoint", *expected)


def test_tokens_are_not_sampled_at_the_temperature_meant_for_choosing():
    script = runpy.run_path(str(RECIPES / "shadow_babyai.py"))
    classes, presets = (script["LevelOptions"], ShadowConfig, ModelConfig), (script["GPU"], script["CPU"])
    configs = (parse_recipe(classes, *presets, flags)[1] for flags in ([], ["--action_mode", "generate"]))
    assert [config.temperature for config in configs] == [2, 1]


def test_a_flag_displaces_the_presets_answer_to_the_same_question():
    _, config, _ = parse("--preset", "gpu", "--updates_per_rollout", "2", "--max_steps", "5000")
    assert (config.samples_per_update, config.max_rollouts) == (None, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_the_file_which_beats_the_preset(tmp_path, encoding):
    text = 'learning_rate: 1e-4\n\ngamma: 0.5\nshare_prefixes: "false"\nmax_rollouts: "7"\nsave_strategy: no\n'
    text += "lr_scheduler_kwargs:\n  min_lr: 1e-7\nresume_from_checkpoint: false\n"
    (tmp_path / "run.yaml").write_text(text, encoding, newline="\r\n")
    _, config, _ = parse("--config", "run.yaml", "--gamma", "0.25")
    assert (config.learning_rate, config.gamma, config.share_prefixes, config.max_rollouts) == (1e-4, 0.25, False, 7)
    assert (config.save_strategy, config.action_mode, config.lr_scheduler_kwargs) == ("no", "choose", {"min_lr": 1e-7})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama: 0.5", "unknown settings: gama"),
        ("- gamma", "name: value"),
        ("", "no settings"),
        ("gamma: high", "invalid float value: 'high'"),
        ("weight_decay:", "`weight_decay` has no value"),
        ("env: 3", "`env` must hold"),
        ("gamma: [", "not valid YAML"),
    ],
)
def test_a_wrong_config_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"run.yaml.*{message}"):
        parse("--config", "run.yaml")

"""The WebShop recipe's CPU preset, on a tiny model."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.sighted import seeing_model
from trl_agents import load_rollouts

RECIPE = str(Path(__file__).parents[1] / "recipes/shadow_webshop.py")


@pytest.fixture
def run(monkeypatch, saved_model):
    def run(folder, flags):
        small = "--preset cpu --use_cpu true --eval_tasks 1 --num_generations 2 --max_episode_steps 2"
        argv = ["--model_name_or_path", saved_model, "--output_dir", str(folder), *f"{small} {flags}".split()]
        monkeypatch.setattr(sys, "argv", ["recipe", *argv])
        runpy.run_path(RECIPE, run_name="__main__")
        return json.loads((folder / "results.json").read_text())

    return run


@pytest.mark.parametrize("flags", ["", "--use_peft"])
def test_a_warm_start_comes_first_is_said_and_is_not_repeated_on_resuming(tmp_path, run, capsys, flags):
    first = run(tmp_path / "a", f"--warm_start_tasks 4 --max_rollouts 1 {flags}")
    assert first["warm_start"] == "imitation of 4 demonstrations"
    assert '"Before training" follows a warm start' in capsys.readouterr().out
    second = run(tmp_path / "b", f"--max_rollouts 2 --resume_from_checkpoint {tmp_path}/a/checkpoint-1 {flags}")
    assert (second["warm_start"], second["rollouts"]) == (first["warm_start"], 2)
    assert not (tmp_path / "b/warm_start").exists()


def test_a_resumed_run_keeps_its_checkpoints_settings_where_the_preset_has_others(tmp_path, run, capsys):
    old = "--reward score --warm_start_tasks 0 --tasks_per_rollout 2 --updates_per_rollout 4 --prompt_style full"
    run(tmp_path, f"{old} --temperature 3 --max_rollouts 1")
    # As in release 792a64c, which had no `prompt_style` and chose no defaults.
    path = tmp_path / "checkpoint-4/agent_config.json"
    content = json.loads(path.read_text())
    del content["chosen"], content["settings"]["prompt_style"]
    path.write_text(json.dumps(content))
    for rollouts in (2, 3):
        results = run(tmp_path, f"--resume_from_checkpoint true --max_rollouts {rollouts} --learning_rate 0.001")
        assert results["rollouts"] == rollouts
    assert "and not as in the preset: reward='score'" in capsys.readouterr().out
    saved = json.loads((tmp_path / "agent_config.json").read_text())
    assert (saved["steps"], saved["prompt_style"]) == (12, "full")
    assert (saved["settings"]["temperature"], saved["settings"]["learning_rate"]) == (3, 0.001)


def test_a_renamed_setting_points_to_its_new_name(tmp_path, run):
    (tmp_path / "old.yaml").write_text("torch_dtype: bfloat16\n")
    with pytest.raises(SystemExit, match=r"torch_dtype \(did you mean dtype\?\)"):
        run(tmp_path / "out", f"--config {tmp_path}/old.yaml")


def test_the_recipe_for_pictures_trains_on_babyais_frames(tmp_path, monkeypatch):
    for part in seeing_model():
        part.save_pretrained(tmp_path / "model")
    small = "--preset cpu --use_cpu true --max_rollouts 1 --eval_tasks 1 --num_generations 2 --max_episode_steps 2"
    flags = f"{small} --model_name_or_path {tmp_path}/model --output_dir {tmp_path}/out"
    monkeypatch.setattr(sys, "argv", ["recipe", *flags.split()])
    runpy.run_path(str(Path(RECIPE).with_name("shadow_babyai_pixels.py")), run_name="__main__")
    assert load_rollouts(tmp_path / "out")[0]["images"][0].size == (224, 224)


def test_ppo_runs_a_benchmarks_preset_with_a_task_for_each_episode(tmp_path, monkeypatch):
    flags = f"webshop --preset pocket --demo_shop true --max_rollouts 1 --eval_tasks 1 --output_dir {tmp_path}"
    monkeypatch.setattr(sys, "argv", ["recipe", *flags.split()])
    runpy.run_path(str(Path(RECIPE).with_name("ppo.py")), run_name="__main__")
    saved = json.loads((tmp_path / "agent_config.json").read_text())
    assert (saved["run"]["method"], saved["run"]["tasks_per_rollout"], saved["settings"]["gae_lambda"]) == (
        "PPO",
        128,
        0.95,
    )

"""The commands that users run, as they run them, with the real SmolLM2-135M-Instruct."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import saved_rows

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def test_the_demo_learns_and_saves_its_model(tmp_path):
    run(BIN / "trl-agents", "demo", "--output_dir", tmp_path, cwd=tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["success_before"] < 0.2 and results["success_after"] >= 0.9
    assert AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters() > 130e6
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template


@pytest.mark.parametrize("mode", ["choose", "generate"])
def test_the_webshop_recipe_trains_on_the_real_shop(tmp_path, reference_data, mode):
    flags = f"--action_mode {mode} --max_rollouts 1 --updates_per_rollout 2 --tasks_per_rollout 1 --num_generations 4"
    flags += " --max_episode_steps 3 --eval_tasks 1 --logging_steps 1 --output_dir out"
    recipe = PROJECT / "recipes/shadow_webshop.py"
    run(BIN / "accelerate", "launch", recipe, "--data_dir", reference_data / "webshop", *flags.split(), cwd=tmp_path)
    assert all(goal.startswith("Find me") for goal in saved_rows(tmp_path / "out")["goal"])
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [0 < line["grad_norm"] < float("inf") for line in history if "grad_norm" in line] == [True, True]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_outside_the_checkout(tmp_path, source):
    copy = tmp_path / "source"
    shutil.copytree(PROJECT / "trl_agents", copy / "trl_agents", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *step, cwd=copy)
        target = f"git+{copy.as_uri()}"

    # The dependencies are borrowed from this environment. Its editable install of the package does not come along.
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    run(tmp_path / "env/bin/pip", "install", "--no-deps", target, cwd=tmp_path)
    (packages / "borrowed.pth").write_text(os.linesep.join(site.getsitepackages()))
    shutil.rmtree(copy)

    where = run(tmp_path / "env/bin/python", "-c", "import trl_agents; print(trl_agents.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    output = run(tmp_path / "env/bin/trl-agents", "demo", "--max_rollouts", 1, "--eval_tasks", 2, cwd=tmp_path)
    assert "after training" in output and (tmp_path / "outputs/demo/model.safetensors").is_file()

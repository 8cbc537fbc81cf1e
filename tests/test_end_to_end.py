"""The commands that users run, as they run them, with the real SmolLM2-135M-Instruct."""

import contextlib
import json
import os
import re
import shutil
import site
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conftest import needs
from tests.reflection.examples import request
from tests.tiny import saved_rows
from tests.worlds import Corridor, corridor_tasks
from trl_agents import RICOLConfig, RICOLTrainer, load_rollouts
from trl_agents.envs import BabyAI, WebShop
from trl_agents.evaluation import Endpoint, Evaluation, evaluate
from trl_agents.reflection import EndpointCritic, LocalCritic, ScriptedCritic

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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

    options = "--option level=GoToObj --option actions=move --option captions=terse --output_dir test"
    BabyAI("GoToObj").tasks("test").select(range(64)).to_json(tmp_path / "tasks.jsonl")
    run(
        BIN / "trl-agents",
        "eval",
        "babyai",
        "--model_name_or_path",
        tmp_path,
        "--tasks",
        "tasks.jsonl",
        *options.split(),
        cwd=tmp_path,
    )
    assert Evaluation.load(tmp_path / "test").success.value == results["success_after"]


@pytest.mark.parametrize("mode", ["choose", "generate"])
def test_the_webshop_recipe_trains_on_the_real_shop(tmp_path, reference_data, mode):
    flags = f"--action_mode {mode} --max_rollouts 1 --updates_per_rollout 2 --tasks_per_rollout 1 --num_generations 4"
    flags += " --max_episode_steps 3 --eval_tasks 1 --logging_steps 1 --output_dir out --warm_start_tasks 1"
    flags += " --max_completion_length 16" * (mode == "generate")
    recipe = PROJECT / "recipes/shadow_webshop.py"
    run(BIN / "accelerate", "launch", recipe, "--data_dir", reference_data / "webshop", *flags.split(), cwd=tmp_path)
    assert all(goal.startswith("Find me") for goal in saved_rows(tmp_path / "out")["goal"])
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [0 < line["grad_norm"] < float("inf") for line in history if "grad_norm" in line] == [True, True]


@pytest.mark.parametrize("method", ["shadow", "ricol"])
def test_the_alfworld_recipes_train_on_the_real_games(tmp_path, reference_data, method):
    needs("fast_downward")
    flags = "--max_rollouts 1 --updates_per_rollout 3 --tasks_per_rollout 2 --max_episode_steps 2 --eval_tasks 1"
    flags += " --logging_steps 1 --output_dir out" + " --num_generations 2" * (method == "shadow")
    recipe = PROJECT / f"recipes/{method}_alfworld.py"
    run(BIN / "accelerate", "launch", recipe, "--data_dir", reference_data / "alfworld", *flags.split(), cwd=tmp_path)
    assert all("/trial_T2019" in task_id for task_id in saved_rows(tmp_path / "out")["task_id"])
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [0 < line["grad_norm"] < float("inf") for line in history if "grad_norm" in line] == [True] * 3
    assert json.loads((tmp_path / "out/results.json").read_text())["wording"] == ["move"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_outside_the_checkout(tmp_path, saved_model, source):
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
    flags = "--max_rollouts", 1, "--eval_tasks", 2, "--model_name_or_path", MODEL if source == "wheel" else saved_model
    output = run(tmp_path / "env/bin/trl-agents", "demo", *flags, cwd=tmp_path)
    assert "after training" in output and (tmp_path / "outputs/demo/model.safetensors").is_file()
    assert "drawPaths" in (tmp_path / "outputs/demo/view.html").read_text()


def test_ricol_trains_on_the_real_shop(tmp_path, reference_data):
    shop = WebShop(reference_data / "webshop", pages="compact")
    settings = dict(tasks_per_rollout=2, max_episode_steps=3, max_rollouts=1, updates_per_rollout=3)
    config = RICOLConfig(str(tmp_path), target="ratio", trainable_layers=4, logging_steps=1, **settings)
    trainer = RICOLTrainer(MODEL, config, shop.tasks("train"), critic=ScriptedCritic(), environment_factory=shop)
    trainer.train()
    first, *_ = lines = trainer.state.log_history[:3]
    assert all(0 < line["grad_norm"] < float("inf") for line in lines)
    assert first["feedback/expert_prob_with"] > first["feedback/expert_prob_without"]
    assert max(map(len, saved_rows(tmp_path)["target"])) >= 12


@pytest.fixture
def served_model(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [BIN / "transformers", "serve", MODEL, "--host", "127.0.0.1", "--port", port, "--device", "cpu"]
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen([*map(str, command), "--dtype", "float32"], stdout=log, stderr=log)
    try:
        for _ in range(600):
            assert server.poll() is None, (tmp_path / "server.log").read_text()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def test_the_small_tasks_benchmark_runs_on_a_tiny_model(tmp_path, saved_model, monkeypatch):
    monkeypatch.setenv("BENCHMARK_MODEL", saved_model)
    run(sys.executable, PROJECT / "benchmarks/small_task_learning.py", "stable", "--minutes", 0, cwd=tmp_path)
    result = json.loads((tmp_path / "outputs/benchmarks/small_tasks.jsonl").read_text())
    assert (result["rollouts"], result["chosen"]["action_mode"]) == (1, "choose")


def test_the_gpu_check_is_rehearsed_at_a_tiny_size(tmp_path):
    needs("deepspeed")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--size", "tiny", "--output", tmp_path]
    code = subprocess.run(command, cwd=PROJECT).returncode
    report = (tmp_path / "report.md").read_text()
    statuses = dict(re.findall(r"## (\w+): (\w+)", report))
    has_vllm = find_spec("vllm") is not None
    assert {statuses.pop("vllm"), statuses.pop("recipe_vllm")} == {"passed" if has_vllm else "skipped"}, report
    assert list(statuses.values()) == ["passed"] * 7, report
    assert (code == 0) == ("All parts passed" in report) == has_vllm


def test_a_served_model_answers_and_plays_as_it_does_in_process(served_model, tmp_path):
    chats = []
    for place in ("a hall", "a cellar"):
        chats.append([{"role": "user", "content": f"I am in {place}. Name one thing that I might see."}])
    served = EndpointCritic(MODEL, served_model, max_new_tokens=12, api_key_env="NO_KEY_IS_NEEDED")
    local = LocalCritic(MODEL, max_new_tokens=12)
    replies = served.replies(chats)
    assert all(replies), served.last_problem
    assert replies == local.replies(chats)
    assert (served([request()]), served.last_problem) == (local([request()]), local.last_problem)

    settings = dict(prompting="plain", eval_temperature=0, max_episode_steps=2, max_completion_length=12)
    for name, policy in {"served": Endpoint(MODEL, served_model, api_key_env="NO_KEY"), "local": MODEL}.items():
        evaluate(policy, Corridor, corridor_tasks([1, 2]), tmp_path / name, **settings)
    completions = [list(load_rollouts(tmp_path / name)["completion"]) for name in ("served", "local")]
    assert all(completions[1]) and all(a.startswith(b) for a, b in zip(*completions, strict=True))


@pytest.mark.parametrize(
    "command",
    [
        "ricol_against_baselines.py --seeds 0 --steps 1 --shadow_steps 2",
        "ricol_feedback_accuracy.py --steps 1",
        "ricol_in_context.py --episodes 2",
        "credit_exact.py --seeds 2 --groups 2 --updates 2",
    ],
)
def test_the_benchmarks_run_on_a_tiny_model(tmp_path, saved_model, monkeypatch, command):
    monkeypatch.setenv("BENCHMARK_MODEL", saved_model)
    script, *flags = command.split()
    run(sys.executable, PROJECT / "benchmarks" / script, *flags, cwd=tmp_path)
    assert len(list(tmp_path.glob("outputs/benchmarks/*.png"))) == (2 if "exact" in script else 1)

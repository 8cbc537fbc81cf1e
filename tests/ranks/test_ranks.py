"""Two processes, started by `accelerate launch` with the project's config files, against one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests.ranks.cases import CASES, IN_BF16, run_case
from tests.ranks.launching import PROJECT, free_port, launch
from tests.sighted import seeing_model
from tests.tiny import assert_same_change, saved_rows, weights
from trl_agents.models.loading import load_model

pytestmark = pytest.mark.slow

ROUNDED = {"action_probs", "feedback_probs", "target", "token_advantages"}
FROM_THE_CRITIC = {"value", "step_advantage", "advantage"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, saved_model):
    for part in seeing_model():
        part.save_pretrained(f"{saved_model}/seeing")
    folder = tmp_path_factory.mktemp("alone")
    return folder, {case: run_case(folder, case, saved_model)[1:] for case in CASES}


def saved_weights(folder):
    adapter = (folder / "adapter_config.json").exists()
    return weights(AutoPeftModelForCausalLM.from_pretrained(folder) if adapter else load_model(folder, {}))


@pytest.mark.parametrize("kind", ["multi_gpu", "zero2", "zero3", "zero3_offload"])
def test_two_ranks_play_the_same_episodes_and_make_the_same_update(tmp_path, saved_model, alone, kind):
    compare_with_one_process(tmp_path, saved_model, alone, kind)


def compare_with_one_process(tmp_path, saved_model, alone, kind):
    cases = ["generate", "ricol-lora-one-episode"] if kind == "zero3_offload" else list(CASES)
    launch(kind, "-m", "tests.ranks.cases", kind, tmp_path, saved_model, *cases)
    folder, expected = alone
    for case in cases:
        change, metrics = torch.load(tmp_path / case / "result.pt")
        assert_same_change(change, expected[case][0])
        assert metrics == pytest.approx(expected[case][1], rel=1e-3, abs=1e-6)
        if not case.startswith("imitation"):
            theirs, ours = (saved_rows(run / case).to_dict() for run in (tmp_path, folder))
            assert all(theirs[column] == ours[column] for column in ours.keys() - ROUNDED - FROM_THE_CRITIC)
            for column in FROM_THE_CRITIC & ours.keys():
                assert theirs[column] == pytest.approx(ours[column], rel=0, abs=1e-3 if "ppo" in case else 0)
        assert (saved_weights(tmp_path / case) - saved_weights(folder / case)).norm() <= 1e-3 * change.norm()
    if kind != "zero3_offload":
        compare_bf16_with_float32(tmp_path / "bf16", expected)


def compare_bf16_with_float32(folder, expected):
    for case in IN_BF16:
        change, metrics = torch.load(folder / case / "result-0.pt")
        assert change.any() and torch.equal(change, torch.load(folder / case / "result-1.pt")[0])
        assert metrics["entropy"] == pytest.approx(expected[case][1]["entropy"], rel=0.05)
        if case.startswith("imitation"):
            assert (change - expected[case][0]).norm() < 0.1 * change.norm()


@pytest.mark.parametrize(
    ("config", "ranks", "case"),
    [
        ("cpu", 1, "generate"),
        ("zero3", 2, "generate"),
        ("zero3", 2, "ricol-lora-one-episode"),
        ("zero3", 2, "ppo"),
        ("cpu", 1, "joint-picking-tasks"),
    ],
)
def test_a_run_that_is_stopped_again_and_again_ends_like_an_unbroken_one(tmp_path, saved_model, config, ranks, case):
    """Each signal goes to the last rank alone."""

    def run(mishap, first=()):
        arguments = "-m", "tests.ranks.mishaps", saved_model, case, *first, mishap, tmp_path / "broken"
        code, output = launch(config, *arguments, ranks=ranks, check=mishap == "none")
        print(output[-6000:])
        return code

    def checkpoints():
        return sorted(path.name for path in tmp_path.glob("broken/checkpoint-*"))

    assert run("killed-in-a-rollout", first=("none", tmp_path / "whole")) and checkpoints() == ["checkpoint-2"]
    if case == "generate":
        assert run("sigterm-in-an-update") and checkpoints() == ["checkpoint-5"]
    assert run("killed-while-saving") and len(list(tmp_path.glob("broken/checkpoint-*/INCOMPLETE"))) == 1
    if case == "generate":
        assert run("sigterm-in-a-rollout") and checkpoints() == ["checkpoint-6"]
    run("none")
    assert torch.equal(*(torch.load(tmp_path / folder / "weights.pt") for folder in ("whole", "broken")))
    assert saved_rows(tmp_path / "broken").to_dict() == saved_rows(tmp_path / "whole").to_dict()
    assert len(list(tmp_path.glob("broken/checkpoint-*"))) == 1


def test_two_launchers_with_the_multi_node_config_make_one_run(tmp_path, saved_model, alone):
    port = free_port()

    def node(rank):
        flags = ["--num_machines", 2, "--machine_rank", rank, "--main_process_port", port]
        launch(
            "multi_node",
            "-m",
            "tests.ranks.cases",
            "multi_node",
            tmp_path,
            saved_model,
            "choose",
            flags=flags,
            timeout=300,
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(node, range(2)))
    assert_same_change(torch.load(tmp_path / "choose/result.pt")[0], alone[1]["choose"][0])


def test_an_error_on_one_rank_ends_both_with_its_message(tmp_path, saved_model):
    code, output = launch("zero3", "-m", "tests.ranks.mishaps", saved_model, "ricol", "error", tmp_path, check=False)
    assert code and "Error: the second rank is unwell" in output
    assert "Error: Rank 1 failed with ValueError: the second rank is unwell" in output
    assert (tmp_path / "checkpoint-2/trainer_state.json").exists() and not list(tmp_path.glob("*/INCOMPLETE"))


@pytest.mark.parametrize(("config", "mishap"), [("zero2", "nan-gradient-bf16"), ("zero3", "nan-gradient")])
def test_a_nan_gradient_on_one_rank_stops_both_before_it_is_saved(tmp_path, saved_model, config, mishap):
    arguments = "-m", "tests.ranks.mishaps", saved_model, "choose", mishap, tmp_path
    code, output = launch(config, *arguments, check=False)
    assert code and "not finite at step 4" in output, output[-3000:]
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_the_webshop_recipe_runs_under_zero3_and_its_model_loads_without_deepspeed(tmp_path):
    flags = "--max_rollouts 1 --updates_per_rollout 2 --tasks_per_rollout 1 --num_generations 6 --max_episode_steps 3"
    flags += " --eval_tasks 1 --logging_steps 1 --output_dir out --save_strategy no --environment_workers 1"
    flags += " --warm_start_tasks 2"
    launch("zero3", PROJECT / "recipes/shadow_webshop.py", *flags.split(), cwd=tmp_path)
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [0 < line["grad_norm"] < float("inf") for line in history if "grad_norm" in line] == [True, True]
    start = weights(AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"))
    assert 0 < (saved_weights(tmp_path / "out") - start).abs().max() < 1e-3

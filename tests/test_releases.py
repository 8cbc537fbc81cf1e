"""What was released keeps working: the public names, and what was stored. Add to these, and take nothing away."""

import importlib
import shutil
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from safetensors.torch import load_file

from tests.stored_runs import RUNS, PayingCorridor
from tests.tiny import make_trainer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, episodes_from_rollouts, load_rollouts
from trl_agents.credit import assign_credit
from trl_agents.evaluation import Evaluation, evaluate
from trl_agents.report import report, view
from trl_agents.storage.progress import PROGRESS_FILE, read_progress
from trl_agents.trainers.run.model_card import holds_someones_readme

STORED = Path(__file__).parent / "stored"
PUBLIC = {
    "": "Agent AgentConfig AgentTrainer EnvironmentFailure Episode HalfSolvedSampler ImitationConfig ImitationTrainer "
    "PPOConfig PPOTrainer ParsedAction RICOLConfig RICOLTrainer ShadowConfig ShadowTrainer Situation Step TaskResult "
    "TimeStep collect_episodes episodes_from_rollouts load_rollouts push_rollouts",
    ".credit": "Credit CreditSettings assign_credit",
    ".envs": "ALFWorld BabyAI Environment GymnasiumAdapter Harness OpenEnvAdapter Suite TextArenaAdapter TextWorld "
    "ToolAdapter WebShop check_environment",
    ".evaluation": "Endpoint Evaluation compare evaluate",
    ".objectives": "Objective Rollout RolloutData Sample ScoredBatch",
    ".pocket": "alfworld_prompt pocket_model webshop_prompt",
    ".recipes": "model_init_kwargs parse_recipe short_errors take_tasks train_and_report warm_start",
    ".reflection": "Critic CriticRequest EndpointCritic LocalCritic ScriptedCritic ricol_target",
    ".report": "report view",
}


@pytest.mark.parametrize("package", PUBLIC)
def test_the_public_names_are_these(package):
    module = importlib.import_module(f"trl_agents{package}")
    assert sorted(module.__all__) == PUBLIC[package].split()
    assert all(getattr(module, name) for name in module.__all__)


def test_rollouts_of_format_1_open_whole():
    rollouts = load_rollouts(STORED / "1/run")
    assert (len(rollouts), len(rollouts.column_names)) == (22, 27)
    assert list(assign_credit(rollouts)["advantage"]) == pytest.approx(list(rollouts["advantage"]))
    assert "walk" in view(STORED / "1/run").html


def test_a_checkpoint_of_format_1_acts_and_is_resumed_in_the_middle_of_its_rollout(tmp_path):
    run = shutil.copytree(STORED / "1/run", tmp_path / "run")
    episodes = Agent.from_pretrained(run / "checkpoint-2").play(Corridor, corridor_tasks())
    stored = Evaluation.load(STORED / "1/evaluation")
    assert [(one.success, len(one.steps)) for one in episodes] == [(one.success, one.steps) for one in stored.results]
    trainer = make_trainer(run, trainable_layers=1)
    assert trainer.train(resume_from_checkpoint=True).global_step == 4
    assert len(load_rollouts(run)) == 22

    make_trainer(run, trainable_layers=1, max_rollouts=2).train(resume_from_checkpoint=True)
    both = load_dataset("parquet", data_dir=str(run / "rollouts"), split="train", cache_dir=str(tmp_path / "cache"))
    old = load_rollouts(STORED / "1/run")
    assert both.select_columns(old.column_names)[:22] == old[:] and set(both["rollout"]) == {0, 1}
    assert "walk" in view(run).html and len(episodes_from_rollouts(both)) == 16


def test_a_run_of_format_1_does_not_claim_to_know_tasks_without_ids(tmp_path):
    def trained_on(folder, tasks):
        return evaluate(STORED / "1/run/checkpoint-2", Corridor, tasks, tmp_path / folder).setup["tasks_trained_on"]

    assert trained_on("with ids", corridor_tasks()) == len(set(load_rollouts(STORED / "1/run")["task_id"]))
    assert trained_on("without", [{"length": 1}]) is None


@pytest.mark.parametrize("name", RUNS)
def test_a_run_of_2e2c057_opens_and_is_resumed_to_the_weights_of_its_unbroken_twin(tmp_path, caplog, name):
    stored = STORED / "2e2c057" / name
    run = shutil.copytree(stored, tmp_path / "run")
    old = load_rollouts(stored)
    assert set(old["rollout"]) == {0, 1} and view(stored).html and report(stored).groups
    start = Agent.from_pretrained(stored / "checkpoint-3").model.state_dict()

    trainer = RUNS[name](run)
    assert trainer.train(resume_from_checkpoint=True).global_step == 6
    assert "The run goes on" not in caplog.text
    assert load_rollouts(run).select_columns(old.column_names)[: len(old)] == old[:]
    old_lines = read_progress(stored / PROGRESS_FILE)[1]
    assert read_progress(run / PROGRESS_FILE)[1][: len(old_lines)] == old_lines
    unbroken = load_file(STORED / f"2e2c057/{name}-unbroken.safetensors")
    error = torch.cat([(weight - unbroken[key]).flatten() for key, weight in trainer.model.state_dict().items()])
    change = torch.cat([(weight - unbroken[key]).flatten() for key, weight in start.items()])
    # Another CPU rounds otherwise, and Adam magnifies that where a gradient is next to 0.
    assert error.norm() < 0.02 * change.norm()


def test_a_card_of_2e2c057_is_known_as_ours():
    assert not any(holds_someones_readme(STORED / "2e2c057" / name / "checkpoint-3") for name in RUNS)


def test_an_evaluation_of_2e2c057_opens_and_its_model_plays_the_same_episodes(tmp_path):
    stored = Evaluation.load(STORED / "2e2c057/evaluation")
    again = evaluate(STORED / "2e2c057/defaults/checkpoint-3", PayingCorridor, corridor_tasks((2, 1)), tmp_path)
    assert again.results == stored.results and len(stored.results) == 2 and "2 tasks" in str(stored)

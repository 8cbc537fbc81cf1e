"""What was released keeps working: the public names, and what was stored. Add to these, and take nothing away."""

import importlib
import inspect
import shutil
from pathlib import Path
from typing import Protocol

import pytest
from datasets import load_dataset

from tests.tiny import make_trainer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, episodes_from_rollouts, load_rollouts
from trl_agents.credit import assign_credit
from trl_agents.evaluation import Evaluation, evaluate
from trl_agents.report import view

STORED = Path(__file__).parent / "stored"
PUBLIC = {
    "": "Agent AgentConfig AgentTrainer EnvironmentFailure Episode HalfSolvedSampler ImitationConfig ImitationTrainer "
    "PPOConfig PPOTrainer ParsedAction RICOLConfig RICOLTrainer ShadowConfig ShadowTrainer Situation Step TaskResult "
    "TimeStep collect_episodes episodes_from_rollouts load_rollouts push_rollouts",
    ".credit": "Credit CreditSettings assign_credit",
    ".envs": "ALFWorld BabyAI Environment GymnasiumAdapter OpenEnvAdapter Suite TextWorld ToolAdapter WebShop "
    "check_environment",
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


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_says_what_it_takes_and_returns(package):
    module, lacking = importlib.import_module(f"trl_agents{package}"), []
    for name in module.__all__:
        thing = getattr(module, name)
        if not (inspect.isfunction(thing) or inspect.isclass(thing)) or Protocol in getattr(thing, "__bases__", ()):
            continue
        text = thing.__doc__ or ""
        # Each field of a config has its own help.
        arguments = [] if name.endswith(("Config", "Failure")) else inspect.signature(thing).parameters
        lacking += [
            f"{name}: {one}" for one in arguments if one not in ("args", "kwargs") and one not in inspect_docs(thing)
        ]
        if not text or text.startswith(f"{name}(") or (inspect.isfunction(thing) and "eturn" not in text):
            lacking.append(name)
    assert not lacking


def inspect_docs(thing):
    """A subclass may leave the arguments that it passes on to its base."""
    return " ".join(one.__doc__ or "" for one in getattr(thing, "__mro__", [thing]))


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

"""What makes a run the same run, and `train` on one that has been trained."""

import os
import re
import shutil
from functools import partial

import pytest
import torch
from transformers import TrainerCallback

from tests.tiny import make_quick_trainer, make_ricol_trainer, make_trainer, saved_rows, weights
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent, load_rollouts
from trl_agents.evaluation import evaluate
from trl_agents.recipes import train_and_report
from trl_agents.report.runs import find_runs
from trl_agents.storage.progress import PROGRESS_FILE, read_progress

PLAIN = dict(learning_rate=1e-3, lr_scheduler_type="constant", updates_per_rollout=2)
SAVING = PLAIN | dict(save_strategy="steps", save_steps=2)
# No task can be solved, so no later checkpoint beats the first.
UNSOLVED = {"eval_dataset": corridor_tasks([99])}
EVALUATING = SAVING | dict(max_rollouts=3, eval_strategy="steps", eval_steps=2)
BEST = EVALUATING | dict(load_best_model_at_end=True)


class Paying(Corridor):
    def __init__(self, prize=1):
        self.prize = prize


def recording(lengths):
    class Recorded(Corridor):
        def reset(self, length, **_):
            lengths.append(length)
            return super().reset(length)

    return Recorded


def terse(situation):
    return situation.observation


def wordy(situation):
    return f"You are in {situation.observation}."


def flat(episodes, pay):
    return [pay] * len(episodes)


def saying(text):
    return lambda requests: [text] * len(requests)


@pytest.fixture(scope="module")
def two_rollouts(tmp_path_factory):
    (trainer := make_quick_trainer(folder := tmp_path_factory.mktemp("whole"), max_rollouts=2, **PLAIN)).train()
    return weights(trainer.model), saved_rows(folder).to_dict()


@pytest.mark.parametrize("saving", [{"save_strategy": "no"}, SAVING], ids=["no checkpoints", "checkpoints"])
@pytest.mark.parametrize("how", ["again", "raised", "resumed"])
def test_a_second_train_goes_on(tmp_path, caplog, two_rollouts, saving, how):
    whole, rows = two_rollouts
    (trainer := make_quick_trainer(tmp_path / "run", **PLAIN | saving)).train()
    trainer.args.max_rollouts = 1 if how == "again" else 2
    assert trainer.train(how == "resumed" or None).global_step == 4
    assert torch.equal(weights(trainer.model), whole) and saved_rows(tmp_path / "run").to_dict() == rows
    assert ("trains as long again" in caplog.text) == (how == "again")
    assert any(tmp_path.glob("run/checkpoint-*")) == (saving is SAVING)


def test_a_trainer_that_failed_without_a_checkpoint_does_not_start_over(tmp_path):
    class Failing(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyError

    trainer = make_quick_trainer(tmp_path, {"callbacks": [Failing()]}, save_rollouts=False)
    with pytest.raises(KeyError):
        trainer.train()
    with pytest.raises(ValueError, match="has had 1 updates, and left no checkpoint"):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("settings", [BEST | dict(save_total_limit=1), EVALUATING | dict(save_strategy="best")])
def test_a_finished_run_that_kept_only_its_best_is_not_trained_again(tmp_path, caplog, settings):
    make_quick_trainer(tmp_path, UNSOLVED, **settings).train(resume_from_checkpoint=True)
    assert "has no checkpoint, so the run starts from the beginning" in caplog.text
    again = make_quick_trainer(tmp_path, UNSOLVED | {"environment_factory": recording(played := [])}, **settings)
    again.train(resume_from_checkpoint=True)
    assert not played and set(load_rollouts(tmp_path)["rollout"]) == {0, 1, 2}
    assert make_quick_trainer(tmp_path, UNSOLVED, **settings | {"max_rollouts": 4}).train(True).global_step == 8


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_run_in_another_place_has_its_own_best_model(tmp_path, carry):
    (first := make_quick_trainer(tmp_path / "old", UNSOLVED, **BEST)).train()
    carry(tmp_path / "old", tmp_path / "new")
    (again := make_quick_trainer(tmp_path / "new", UNSOLVED, **BEST)).train(resume_from_checkpoint=True)
    assert again.state.best_model_checkpoint == str(tmp_path / "new/checkpoint-2")
    assert torch.equal(weights(again.model), weights(first.model))


def test_one_other_task_makes_another_run(tmp_path):
    make_quick_trainer(tmp_path, {"train_dataset": corridor_tasks([1] * 40)}, **SAVING).train()
    with pytest.raises(ValueError, match="`train_dataset` has other tasks"):
        make_quick_trainer(tmp_path, {"train_dataset": corridor_tasks([1, 2] + [1] * 38)}, **SAVING).train(True)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("critic", saying("Go."), saying("Stay.")),
        ("prompt_builder", terse, wordy),
        ("prompt_builder", None, terse),
        ("environment_factory", partial(Paying, prize=1), partial(Paying, prize=50)),
        ("reward_funcs", partial(flat, pay=1), partial(flat, pay=2)),
    ],
)
def test_another_part_is_named_on_resuming(tmp_path, caplog, name, before, after):
    for rollouts, part in enumerate([before, before, after], 1):
        assert "The run goes on" not in caplog.text
        make_quick_trainer(tmp_path, {name: part}, max_rollouts=rollouts, **SAVING).train(resume_from_checkpoint=True)
    assert f"but `{name}` " in caplog.text


def test_other_inherited_settings_and_lost_files_are_named_on_resuming(tmp_path, caplog):
    make_quick_trainer(tmp_path, max_rollouts=2, max_steps=1, **SAVING).train()
    (tmp_path / "checkpoint-1/pending_updates.json.gz").unlink()
    make_quick_trainer(tmp_path, max_rollouts=2, epsilon=0.5, **SAVING).train(resume_from_checkpoint=True)
    assert "`epsilon` was 0.2 and is now 0.5; its file pending_updates.json.gz is missing" in caplog.text


@pytest.mark.parametrize(("name", "value"), [("beta", 0.1), ("teacher", "start"), ("disable_dropout", False)])
def test_a_setting_that_cannot_change_any_more_is_refused(tmp_path, name, value):
    trainer = make_ricol_trainer(tmp_path, saying("Go.")) if name == "teacher" else make_quick_trainer(tmp_path)
    setattr(trainer.args, name, value)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(ValueError, match=f"`{name}`.*Make a new one"):
            call()


def test_other_settings_take_effect_when_they_are_changed(tmp_path):
    trainer = make_trainer(tmp_path, UNSOLVED)
    vars(trainer.args).update(max_episode_steps=1, prompt_style="brief", max_packed_tokens=99)
    ((episode,), _) = trainer.evaluate_episodes(trainer.eval_dataset)
    assert len(episode.steps) == 1 and "A corridor." not in episode.steps[0].decision.prompt
    assert trainer.player.runner.max_packed_tokens == 99


def test_evaluations_outside_train_stay_in_the_progress_file(tmp_path):
    trainer = make_quick_trainer(tmp_path, **SAVING)
    trainer.evaluate()
    assert not any(tmp_path.iterdir())
    trainer.train()
    trainer.evaluate()
    trainer.evaluate(corridor_tasks([3]))
    trainer.evaluate(trainer.train_dataset)
    make_quick_trainer(tmp_path, max_rollouts=2, **SAVING).train(resume_from_checkpoint=True)
    lines = read_progress(tmp_path / PROGRESS_FILE)[1]
    assert [line["rollouts"] for line in lines] == [0, 1, 1, 1, 1, 2]
    names = [re.sub(r" \([0-9a-f]{16}\)", "", line["evaluation"]) for line in lines if "evaluation" in line]
    assert names == ["eval", "eval", "eval on 1 tasks", "eval on 3 tasks (not held out)"]


def test_a_resumed_recipe_keeps_its_figures_from_before_training(tmp_path):
    parts, tests = {"environment_factory": recording(played := [])}, corridor_tasks([9])
    first = train_and_report(make_quick_trainer(tmp_path, parts, **SAVING), tests)
    played.clear()
    again = train_and_report(
        make_quick_trainer(tmp_path, parts, max_rollouts=2, resume_from_checkpoint=True, **SAVING), tests
    )
    assert played.count(9) == 1 and again["score_random"] == first["score_random"]


def test_a_run_and_an_evaluation_stay_in_their_folders(tmp_path, monkeypatch):
    class Wandering(Corridor):
        def reset(self, **task):
            os.chdir(tmp_path / "elsewhere")
            return super().reset(**task)

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    (trainer := make_quick_trainer("lr:3e-5", {"environment_factory": Wandering})).train()
    trainer.save_model()
    os.chdir(tmp_path)
    evaluate("random", Wandering, corridor_tasks(), "seed:1")
    os.chdir(tmp_path)
    assert not os.listdir("elsewhere") and len(load_rollouts("lr:3e-5")) and len(load_rollouts("seed:1"))
    with pytest.raises(ValueError, match="is an address"):
        make_quick_trainer("s3://bucket/run")


def test_a_model_without_its_settings_says_so(saved_model, caplog):
    Agent.from_pretrained(saved_model)
    assert "has no agent_config.json" in caplog.text


def test_a_baselines_card_names_the_baseline(tmp_path):
    make_quick_trainer(tmp_path, credit_method="grpo").save_model()
    card = (tmp_path / "README.md").read_text()
    assert "with GRPO," in card and "SHADOW" not in card and "\n- grpo\n" in card


def test_a_recipe_on_trained_tasks_reports_nothing_as_held_out(tmp_path, capsys):
    trainer = make_quick_trainer(tmp_path, **PLAIN)
    assert train_and_report(trainer, trainer.train_dataset)["held_out"] is False
    assert "On 3 tasks, NOT HELD OUT" in capsys.readouterr().out
    assert find_runs([tmp_path])[0].held_out == (None, None)


def test_an_environments_seed_does_not_split_an_experiment_but_its_options_do(tmp_path):
    def factory(seed, level):
        return Corridor()

    def settings(number, **options):
        parts = {"environment_factory": partial(factory, **options)}
        make_quick_trainer(tmp_path / str(number), parts, seed=number, **PLAIN).train()
        return find_runs([tmp_path / str(number)])[0].settings["environment_factory_code"]

    assert settings(1, seed=1, level=1) == settings(2, seed=2, level=1) != settings(3, seed=1, level=2)

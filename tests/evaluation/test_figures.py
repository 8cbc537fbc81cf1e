"""An evaluation's figures where judges decide, where nothing does, and where episodes crash."""

import json

import pytest
from datasets import Dataset

from tests.tiny import make_quick_trainer
from tests.worlds import Corridor, Silent, corridor_tasks
from trl_agents import Agent, TimeStep, collect_episodes
from trl_agents._utils.hashing import task_key
from trl_agents.cli import main
from trl_agents.evaluation import Evaluation, compare, evaluate
from trl_agents.report import view

TASKS = [{"task_id": f"test-{n}", "pay": 0} for n in range(4)]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def right(episodes):
    return [1.0] * len(episodes)


def brief(episodes):
    return [0.5] * len(episodes)


def stock(item: str) -> int:
    """Count an item.

    Args:
        item: Its name.
    """
    return 40


def saved_agent(folder, parts, **settings):
    trainer = make_quick_trainer(folder, {"environment_factory": Silent, "prompt_builder": None, **parts}, **settings)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    parts = {"reward_funcs": [right, brief], "train_dataset": Dataset.from_dict({"task_id": [0, 1], "pay": [1, 2]})}
    return saved_agent(tmp_path_factory.mktemp("judged"), parts, reward_weights=[2.0, 4.0], success_reward=4.0)


def test_a_model_is_evaluated_with_the_weights_and_the_threshold_of_its_training(judged):
    result = evaluate(judged, Silent, TASKS, "out", reward_funcs=[brief, right])
    assert (result.success.value, result.reward.value) == (1, 4)
    assert "a return of at least 4" in str(result) and "Mean reward: 4." in str(result)
    assert evaluate(judged, Silent, TASKS, "strict", reward_funcs=[brief, right], success_reward=5).success.value == 0
    assert set(collect_episodes(judged, Silent, TASKS, reward_funcs=[right, brief])["success"]) == {True}


def test_a_judged_model_never_gets_a_false_zero_without_its_judges(judged):
    for options in ({}, {"reward_funcs": right}, {"success_reward": 4}):
        with pytest.raises(ValueError, match="`reward_funcs` right, brief"):
            evaluate(judged, Silent, TASKS, "out", **options)
    result = evaluate(Agent.from_pretrained(judged), Silent, TASKS, "out", reward_funcs=[])
    assert (result.success.value, result.reward.value) == (None, None) and "right, brief" in str(result)
    assert set(collect_episodes(judged, Silent, TASKS)["success"]) == {None}


def test_the_command_takes_judges(capsys):
    flags = ["--reward_funcs", f"{__name__}:right", f"{__name__}:brief", "--reward_weights", "1", "2"]
    main(["eval", "tests.worlds:Silent", "--policy", "random", *flags, "--success_reward", "2", "--output_dir", "out"])
    assert "mean          100.0" in capsys.readouterr().out and Evaluation.load("out").reward.value == 2


def test_unknown_success_is_unknown_in_the_table_the_files_and_a_comparison(tmp_path):
    tasks = [{"task_id": n, "pay": n} for n in range(3)]
    result = evaluate("random", Silent, tasks, "out", batch_size=1)
    summary = json.loads((tmp_path / "out/results.json").read_text())
    assert (summary["success"]["value"], summary["reward"]["value"]) == (None, 1)
    assert "mean  unknown" in str(result) and "`success_reward`" in str(result)
    known = evaluate("random", Silent, tasks, "known", success_reward=2)
    comparison = compare(result, known)
    assert (known.success.value, comparison.success.value, comparison.reward.value) == (1 / 3, None, 0)
    assert "interval: unknown" in str(comparison)


def test_plain_functions_without_judges_have_neither_success_nor_reward():
    result = evaluate("random", [stock], [{"prompt": "How many?"}], "out")
    assert (result.success.value, result.reward.value) == (None, None)


@pytest.mark.parametrize(("pays", "rate"), [([0, 0], 0), ([1, 2], 0.5), ([-1, 2], 0.5), ([-1, -1], None)])
def test_an_environment_that_reports_only_wins_has_a_true_rate_in_any_batches(pays, rate):
    class Terse(Silent):
        def step(self, action):
            return TimeStep("Won.", terminated=True, success=True) if self.pay == 2 else super().step(action)

    tasks = [{"task_id": n, "pay": pay} for n, pay in enumerate(pays)]
    assert evaluate("random", Terse, tasks, "out", batch_size=1).success.value == rate


@pytest.mark.parametrize("culprit", ["environment", "judge"])
def test_a_crashed_episode_counts_as_not_solved(tmp_path, culprit):
    class Brittle(Corridor):
        def step(self, action):
            return super().step("go right") if self.length == 1 or culprit == "judge" else 1 / 0

    def fussy(episodes, length):
        return [0 / (2 - one) for one in length]

    tasks = corridor_tasks([1, 2, 1, 2]).add_column("task_type", list("aabc"))
    result = evaluate("random", Brittle, tasks, "out", reward_funcs=fussy)
    assert (result.success.value, result.score.value, result.reward.value) == (0.5, 0.5, 1)
    assert {kind: one.value for kind, one in result.success_by_type.items()} == {"a": 0.5, "b": 1, "c": 0}
    assert "2 episodes crashed" in str(Evaluation.load("out")) and '["on average",0.5]' in view("out").html
    assert json.loads((tmp_path / "out/results.json").read_text())["crashed"] == 2
    whole = evaluate("random", Silent, tasks, "whole", success_reward=0)
    assert compare(result, whole).success.value == 0.5 and "2 episodes crashed in A" in str(compare(result, whole))


def test_tasks_are_held_out_or_not_by_their_content(judged):
    def trained_on(folder, tasks):
        return evaluate(judged, Silent, tasks, folder, reward_funcs=[]).setup["tasks_trained_on"]

    numbered_alike = [{"task_id": 0, "pay": 3}, {"task_id": 1, "pay": 2, "split": "test", "task_type": "a"}]
    (judged / "trained_tasks.json").unlink(missing_ok=True)
    assert trained_on("by its rollouts", numbered_alike) == 1
    (judged / "trained_tasks.json").write_text(json.dumps(list(map(task_key, TASKS[:3]))))
    assert trained_on("by its list", TASKS) == 3
    assert task_key({"task_id": "a", "task_type": "easy", "hint": None}) == task_key({"task_id": "a"})
    assert task_key({"task_id": 0, "split": "train"}) != task_key({"task_id": 0, "split": "test"})


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_no_figure_of_unscored_episodes_depends_on_the_batch(batch_size):
    def not_applicable(episodes):
        return [None] * len(episodes)

    tasks = [{"task_id": n, "pay": pay} for n, pay in enumerate([1, 1, 0, 0])]
    options = dict(reward_funcs=not_applicable, success_reward=1, batch_size=batch_size)
    result = evaluate("random", Silent, tasks, "out", **options)
    assert (result.success.value, result.reward.value) == (0.5, 0.5)


def test_a_model_in_memory_brings_its_judges_and_its_trained_tasks():
    parts = {"environment_factory": Silent, "reward_funcs": right, "train_dataset": Dataset.from_list(TASKS[:2])}
    trainer = make_quick_trainer("run", parts, success_reward=1.0)
    trainer.train()
    agent = Agent(trainer.model, trainer.processing_class, action_mode="choose")
    with pytest.raises(ValueError, match="`reward_funcs` right"):
        evaluate(agent, Silent, TASKS, "out")
    result = evaluate(agent, Silent, TASKS, "out", reward_funcs=right)
    assert (result.success.value, result.setup["tasks_trained_on"]) == (1, 2)

import json
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from peft import LoraConfig
from scipy import stats

from tests.conftest import needs
from tests.ranks.launching import launch
from tests.tiny import make_trainer, scrambling_parser
from tests.worlds import Corridor, Treacherous, corridor_tasks, troubled_tasks
from trl_agents import Agent, load_rollouts
from trl_agents.cli import main
from trl_agents.envs import BabyAI, WebShop
from trl_agents.evaluation import Evaluation, compare, evaluate, setups
from trl_agents.recipes import take_tasks

TASKS = corridor_tasks([1, 2, 3] * 3)
SAMPLED = dict(action_mode="choose", eval_temperature=30, max_episode_steps=4)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def transcript(folder):
    names = ("task_id", "seed", "step", "prompt", "completion", "success")
    return sorted(tuple(row[name] for name in names) for row in load_rollouts(folder))


def test_each_task_is_played_once_for_each_seed_and_saved(tmp_path):
    result = evaluate("random", Corridor, TASKS, "out", seeds=[3, 5], batch_size=4, max_episode_steps=4)
    firsts = [row for row in load_rollouts("out") if row["step"] == 0]
    assert Counter((row["task_id"], row["seed"]) for row in firsts) == {
        (t, s): 1 for t in TASKS["task_id"] for s in (3, 5)
    }
    lines = [json.loads(line) for line in (tmp_path / "out/tasks.jsonl").read_text().splitlines()]
    assert [line["success"] for line in lines] == [row["success"] for row in firsts]
    summary = json.loads((tmp_path / "out/results.json").read_text())
    assert 0 < summary["success"]["value"] == pytest.approx(sum(row["success"] for row in firsts) / 18)
    assert summary["score"]["value"] == pytest.approx(sum(row["score"] for row in firsts) / 18)
    assert result == Evaluation.load("out") and result.setup["packages"]["trl"].startswith("1.")


@pytest.mark.parametrize("lora", [False, True])
def test_a_checkpoint_gets_the_figures_that_its_trainer_measured(tmp_path, saved_model, lora):
    options = {"model": saved_model, "peft_config": LoraConfig(init_lora_weights=False) if lora else None}
    trainer = make_trainer(tmp_path / "run", options, eval_temperature=30, seed=7, save_strategy="epoch")
    trainer.train()
    result = evaluate(tmp_path / "run/checkpoint-4", Corridor, TASKS, "out", batch_size=2)
    metrics = trainer.evaluate(TASKS)
    assert (result.success.value, result.score.value) == pytest.approx(
        (metrics["eval_success_rate"], metrics["eval_score"])
    )
    assert sum(one.steps for one in result.results) == metrics["eval_environment_steps"]
    assert "NOT HELD OUT: the model was trained on 2 of these tasks" in str(result)


def test_a_leak_shows_in_tasks_without_ids(tmp_path):
    trainer = make_trainer(tmp_path / "run", {"train_dataset": Dataset.from_dict({"length": [1, 2]})})
    trainer.train()
    trainer.save_model()
    assert "trained on 1 of these" in str(evaluate(tmp_path / "run", Corridor, [{"length": 2}, {"length": 3}], "out"))


def test_an_action_mode_that_is_given_is_not_called_the_default(saved_model, caplog):
    result = evaluate(saved_model, Corridor, TASKS, "out", action_mode="choose", max_episode_steps=1)
    assert "default settings" not in caplog.text
    with pytest.raises(ValueError, match="out has no finished episode"):
        compare(result, replace(result, results=[]))


def test_an_interrupted_evaluation_goes_on_where_it_stopped(saved_model):
    resets = []

    class Interrupted(Corridor):
        def reset(self, task_id, **task):
            resets.append(task_id)
            if len(resets) == 6:
                raise KeyboardInterrupt
            return super().reset(**task)

    with pytest.raises(KeyboardInterrupt):
        evaluate(saved_model, Interrupted, TASKS, "out", batch_size=4, **SAMPLED)
    assert "INCOMPLETE: 5 episodes are missing" in str(Evaluation.load("out"))
    for _ in range(2):
        evaluate(saved_model, Interrupted, TASKS, "out", batch_size=3, **SAMPLED)
    assert resets[6:] == list(TASKS["task_id"][4:])
    evaluate(saved_model, Corridor, TASKS, "whole", **SAMPLED)
    assert transcript("out") == transcript("whole")


def test_a_folder_is_never_shared_with_another_evaluation(tmp_path, saved_model):
    agent = Agent.from_pretrained(saved_model, **SAMPLED)
    before = evaluate(agent, Corridor, TASKS, "out")
    changes = {"seeds": {"seeds": [1]}, "eval_temperature": {"eval_temperature": 0}}
    changes["tasks_checksum"] = {"tasks": corridor_tasks([1] * 9)}
    for name, change in changes.items():
        with pytest.raises(FileExistsError, match=f"its `{name}` is"):
            evaluate(agent, Corridor, output_dir="out", **{"tasks": TASKS} | change)
    agent.model.lm_head.weight.data += 0.01
    with pytest.raises(FileExistsError, match="its `weights` is"):
        evaluate(agent, Corridor, TASKS, "out")
    with pytest.raises(FileExistsError, match="holds no evaluation"):
        evaluate(agent, Corridor, TASKS, saved_model)
    assert Evaluation.load("out") == before


class Interrupted(Treacherous):
    def reset(self, trouble=None, **task):
        return super().reset(None if Path("outage is over").exists() else trouble, **task)


def test_an_episode_that_crashed_is_played_again_by_the_next_call():
    troubled_tasks(None, "reset", None).to_json("tasks.jsonl")
    flags = ["eval", f"{__name__}:Interrupted", "--policy", "random", "--tasks", "tasks.jsonl", "--output_dir", "out"]
    with pytest.raises(SystemExit, match="1"):
        main(flags)
    assert [one.task_id for one in Evaluation.load("out").results] == ["task-0", "task-2"]
    Path("outage is over").touch()
    main(flags)
    assert (Evaluation.load("out").missing, Evaluation.load("out").crashed) == (0, [])


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ("random", {"tasks": []}, "`tasks` is empty"),
        ("random", {"tasks": [TASKS[0]] * 2}, "'task-0' 2 times"),
        ("random", {"seeds": [1, 1]}, "`seeds` is"),
        ("random", {"eval_temperature": 1}, "`eval_temperature` is set, but has no effect"),
        ("random", {"temperature": 1}, "no setting `temperature`"),
        ("random", {"prompting": "react"}, "reads no prompt"),
        ("expert", {}, "has no expert"),
        ("no-model", {"attempts": 2}, "only `prompting=.reflexion"),
        ("no-model", {"prompting": "react", "action_mode": "choose"}, "write their actions"),
        ("no-model", {"prompting": "react", "action_parser": scrambling_parser}, "brings its own"),
    ],
)
def test_what_cannot_work_is_refused(policy, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(policy, Corridor, output_dir="out", **{"tasks": TASKS} | options)


def test_webshop_gets_its_score_its_step_limit_and_the_version_of_its_data(capsys):
    main(["eval", "webshop-demo", "--policy", "expert", "--eval_tasks", "5", "--output_dir", "out"])
    header, means = (line.split() for line in capsys.readouterr().out.splitlines()[2:4])
    assert (header, means) == (["Score", "Success"], ["mean", "100.0", "100.0"])
    setup = Evaluation.load("out").setup
    assert (setup["max_episode_steps"], setup["data"]) == (15, WebShop.demo().data_version([]))


@pytest.mark.slow
def test_the_expert_wins_every_real_alfworld_game_with_a_walkthrough(reference_data, capsys):
    needs("fast_downward")
    folder, won, versions = reference_data / "alfworld", set(), set()
    for split in ("train", "valid_seen", "valid_unseen"):
        main(
            [
                "eval",
                "alfworld",
                "--data_dir",
                str(folder),
                "--policy",
                "expert",
                "--split",
                split,
                "--output_dir",
                split,
            ]
        )
        won |= {one.task_id for one in Evaluation.load(split).results if one.success}
        versions.add(Evaluation.load(split).setup["data"])
    games = {"/".join(path.parts[-4:-1]): json.loads(path.read_text()) for path in folder.rglob("game.tw-pddl")}
    with_walkthrough = {task_id for task_id, game in games.items() if game.get("walkthrough")}
    assert len(with_walkthrough) == 88 and with_walkthrough <= won and len(versions) == 3
    assert capsys.readouterr().out.splitlines()[2].split() == ["Pick", "Look", "Clean", "Heat", "Cool", "Pick2", "All"]


def test_two_results_are_compared_task_by_task(capsys):
    # The expert needs 3 or 4 steps.
    shop = WebShop.demo()
    tasks = shop.tasks("test").select(range(8))
    full = evaluate("expert", shop, tasks, "full")
    evaluate("expert", shop, tasks.select(range(6)), "short", max_episode_steps=2)
    comparison = compare("short", full)
    assert comparison.tasks == dict.fromkeys(tasks["task_id"][:6], (0, 1))
    assert (comparison.success.value, comparison.p_value) == (1, pytest.approx(2 / 2**6))
    assert (compare(full, full).success.value, compare(full, full).p_value) == (0, 1)
    main(["compare", "short", "full"])
    report = capsys.readouterr().out
    assert "better on 6 and worse on 0" in report and "2 tasks are in only one" in report
    assert "`max_episode_steps` is 2 in A and 15 in B" in report


def test_the_figures_are_those_worked_out_by_hand():
    """Within 3 steps, the expert always solves "near" and never "far", where it gets half-way."""

    class Guided(Corridor):
        def _look(self, **outcome):
            return super()._look(expert_action="go right", **outcome)

    lengths = [2, 2, 2, 6]
    tasks = [{"task_id": i, "length": n, "task_type": "far" if n > 3 else "near"} for i, n in enumerate(lengths)]
    long, short = (evaluate("expert", Guided, tasks, str(n), seeds=np.arange(5), max_episode_steps=n) for n in (3, 1))
    assert {kind: one.value for kind, one in long.success_by_type.items()} == {"far": 0, "near": 1}
    assert str(long).splitlines()[3].split() == ["mean", "87.5", "0.0", "100.0", "75.0"]
    assert (long.success.low, long.success.high) == pytest.approx(stats.binomtest(3, 4).proportion_ci(method="wilson"))
    comparison = compare(short, long)
    assert comparison.score.value == pytest.approx((3 / 2 + 1 / 3) / 4)
    # Three of six, with the added ones: 0.5 +- 1.96 * sqrt((4 / 6 - 0.25) / 6).
    assert astuple(comparison.success) == pytest.approx((0.75, -0.0165, 1), abs=1e-4)


def test_tasks_without_ids_are_paired_by_their_content():
    tasks = [{"length": length} for length in range(1, 9)]
    whole = evaluate("random", Corridor, tasks, "whole", max_episode_steps=1, seeds=range(8))
    part = evaluate("random", Corridor, tasks[4:], "part", max_episode_steps=1, seeds=range(8))
    assert whole.success.value > 0 and list(compare(whole, part).tasks.values()) == [(0, 0)] * 4


def test_part_of_a_split_is_its_start_unless_it_has_types():
    assert list(take_tasks(TASKS, 3)["task_id"]) == ["task-0", "task-1", "task-2"]
    typed = [{"task_type": kind} for kind in "aabbcc"]
    assert take_tasks(typed, 3) == typed[::2] and take_tasks(typed, 99) == typed
    in_turn = [{"task_type": kind} for kind in "abcd" * 4]
    assert sorted(task["task_type"] for task in take_tasks(in_turn, 8)) == list("aabbccdd")


def test_an_old_result_is_not_passed_off_as_that_of_new_code_or_options(tmp_path, caplog, capsys):
    source = "from tests.worlds import *\nclass Suite:\n    def __init__(self, n=1): self.n = n\n"
    source += "    def __call__(self): return Corridor()\n    def tasks(self, split): return [{'length': self.n}]\n"
    (tmp_path / "own.py").write_text(source)
    flags = ["eval", "own.py:Suite", "--policy", "random", "--output_dir", "out"]
    for _ in range(2):
        main(flags)
    assert (
        f"1 of 1 episodes are in {tmp_path}/out already" in caplog.text
        and "Suite, split test:" in capsys.readouterr().out
    )
    for more in (["--option", "n=1"], ["--split", "train"]):
        with pytest.raises(SystemExit, match="its `labels` is"):
            main(flags + more)
    (tmp_path / "own.py").write_text(source.replace("Corridor()", "Treacherous()"))
    with pytest.raises(SystemExit, match="its `code` is"):
        main(flags)


def test_an_unfinished_evaluation_is_not_finished_with_other_packages(tmp_path, monkeypatch):
    evaluate("random", Corridor, TASKS, "out", batch_size=5)
    monkeypatch.setattr(setups, "version", lambda _: "99")
    evaluate("random", Corridor, TASKS, "out")
    (tmp_path / "out/episodes/part-000001.parquet").unlink()
    with pytest.raises(FileExistsError, match="its `packages` is"):
        evaluate("random", Corridor, TASKS, "out")


def test_a_model_in_another_variant_of_its_suite_is_told_so(tmp_path):
    terse, full = BabyAI("GoToObj", captions="terse"), BabyAI("GoToObj")
    make_trainer("run", {"environment_factory": terse}, max_episode_steps=1).save_model()
    tasks = take_tasks(terse.tasks("test"), 1)
    assert "was trained on BabyAI" not in str(evaluate("run", terse, tasks, "same"))
    assert "captions='terse'), which differs" in str(evaluate("run", full, tasks, "other"))


@pytest.mark.slow
@pytest.mark.parametrize("real", [False, True])
def test_two_ranks_give_the_results_of_one(tmp_path, saved_model, real):
    if real:
        flags = "eval babyai --option level=GoToObj --option actions=move --option captions=terse --eval_tasks 7"
        flags += " --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --action_mode choose --history_length 0"
        flags += " --eval_temperature 3 --max_episode_steps 16"
    else:
        TASKS.to_json("tasks.jsonl")
        flags = (
            f"eval tests.worlds:Corridor --tasks tasks.jsonl --model_name_or_path {saved_model} --eval_temperature 1"
        )
        flags += " --action_parser tests.tiny:scrambling_parser --max_completion_length 6 --max_episode_steps 5"
    flags = [*flags.split(), "--seeds", "0", "1", "2", "--batch_size", "7", "--output_dir"]
    main([*flags, "one"])
    _, output = launch("multi_gpu", "-m", "trl_agents", *flags, "two", cwd=tmp_path)
    assert output.count("95% interval") == 1 and 0 < Evaluation.load("one").success.value < 1
    assert len(list(tmp_path.glob("two/episodes/*"))) < len(list(tmp_path.glob("one/episodes/*")))
    assert (tmp_path / "one/tasks.jsonl").read_text() == (tmp_path / "two/tasks.jsonl").read_text()
    assert transcript("one") == transcript("two")

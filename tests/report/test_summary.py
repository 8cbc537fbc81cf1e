import json
import shutil
from pathlib import Path
from xml.dom import minidom

import pytest

from tests.tiny import make_imitation_trainer, make_trainer, saved_rows
from tests.worlds import Corridor, corridor_tasks
from trl_agents import collect_episodes
from trl_agents.cli import main
from trl_agents.report import report


def write_run(folder, seed, successes, after=None, about=None, steps=100, **settings):
    folder.mkdir(parents=True)
    settings = {"method": "SHADOW", "credit_method": "shadow", "seed": seed, **settings}
    lines = [{"format_version": 1, "settings": settings, **(about or {})}]
    lines += [
        {"rollouts": n, "environment_steps": n * steps, "seconds": 2.0 * n, "success_rate": success}
        for n, success in enumerate(successes, 1)
    ]
    (folder / "progress.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if after is not None:
        (folder / "results.json").write_text(json.dumps({"success_before": 0.0, "success_after": after}))


def rows_of(result):
    lines = [line.strip("| ").split(" | ") for line in str(result).splitlines() if line.startswith("|")]
    return {cells[0]: cells[1:] for cells in lines[2:]}


def test_seeds_are_pooled_with_students_interval_over_the_steps_that_all_runs_have(tmp_path):
    for seed, after in enumerate([0.5, 0.6, 0.7]):
        write_run(tmp_path / f"a{seed}", seed, [0.0, 0.4, 1.0], after)
    write_run(tmp_path / "deep/b", 0, [0.2, 0.2, 0.6, 0.6], 0.3, steps=50, credit_method="grpo")
    # t(2) is 4.303, and the standard error 0.0577.
    assert rows_of(report(tmp_path)) == {
        "SHADOW": ["3", "0.00", "0.60 (0.35 to 0.85)", "0.20", "300", "6"],
        "GRPO": ["1", "0.00", "0.30", "0.40", "200", "8"],
    }


def test_runs_are_named_by_what_sets_them_apart_and_a_warm_start_is_said(tmp_path):
    write_run(tmp_path / "a", 0, [0.1], gamma=0.9)
    write_run(tmp_path / "b", 0, [0.1], gamma=0.5)
    write_run(tmp_path / "c", 0, [0.1], about={"run_name": "$a|b_{$", "warm_start": "imitation of 8 demonstrations"})
    result = report(tmp_path)
    assert list(rows_of(result)) == ["SHADOW, gamma=0.9", "SHADOW, gamma=0.5", "&#36;a&#124;b&#95;{&#36;"]
    assert '"before" follows a warm start (imitation of 8 demonstrations)' in str(result)
    result.plot(tmp_path / "curves.svg")
    assert "$a|b_{$ (warm start)" in (tmp_path / "curves.svg").read_text()


def test_a_run_from_before_a_setting_existed_is_a_seed_like_the_others(tmp_path):
    write_run(tmp_path / "old", 0, [0.1])
    write_run(tmp_path / "new", 1, [0.1], eval_top_k=0, stop_strings=None)
    write_run(tmp_path / "other", 1, [0.1], eval_top_k=5)
    seeds = {name: row[0] for name, row in rows_of(report(tmp_path)).items()}
    assert seeds == {"SHADOW, eval_top_k=0": "2", "SHADOW, eval_top_k=5": "1"}


def test_a_run_counts_once_and_a_copy_is_no_second_seed(tmp_path):
    write_run(tmp_path / "a", 0, [0.1])
    assert rows_of(report([tmp_path, tmp_path / "a"]))["SHADOW"][0] == "1"
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ValueError, match="same settings and seed"):
        report(tmp_path)


def test_a_run_that_is_still_going_is_read_and_a_damaged_one_is_named(tmp_path):
    write_run(tmp_path / "a", 0, [0.1], 0.5)
    write_run(tmp_path / "b", 1, [0.1])
    with (tmp_path / "b/progress.jsonl").open("a") as file:
        file.write('{"rollouts": 2, "envir')
    assert rows_of(report(tmp_path))["SHADOW"][2] == "0.50, of 1 finished"
    with (tmp_path / "b/progress.jsonl").open("a") as file:
        file.write("\n")
    with pytest.raises(ValueError, match=r"progress.jsonl, line 3, is damaged"):
        report(tmp_path)
    with pytest.raises(FileNotFoundError, match="is no folder"):
        report(tmp_path / "nowhere")


def test_inherited_settings_tell_runs_apart_and_a_warm_starts_folder_is_no_run(tmp_path):
    make_trainer(tmp_path / "a", seed=1).train()
    make_trainer(tmp_path / "b", seed=2, epsilon=0.1).train()
    shown = collect_episodes("random", Corridor, corridor_tasks())
    make_imitation_trainer(tmp_path / "warm", shown, save_strategy="steps").train()
    assert list(rows_of(report(tmp_path))) == ["SHADOW, epsilon=0.2", "SHADOW, epsilon=0.1"]


def test_a_run_of_format_1_is_counted_from_its_rollouts(tmp_path):
    result = report(Path(__file__).parents[1] / "stored/1/run")
    assert rows_of(result)["SHADOW"][-1] == "22"
    result.plot(tmp_path / "curves.png")


def test_a_trainers_run_is_reported_whole_after_it_is_resumed_from_an_earlier_checkpoint(tmp_path, capsys):
    settings = dict(save_strategy="steps", save_steps=4, eval_strategy="steps", eval_steps=4)
    make_trainer(tmp_path / "run", max_rollouts=2, eval_on_start=True, **settings).train()
    trainer = make_trainer(tmp_path / "run", max_rollouts=3, **settings)
    trainer.train(resume_from_checkpoint=tmp_path / "run/checkpoint-4")
    ((run,),) = report(tmp_path).groups.values()
    assert [line["rollouts"] for line in run.rollouts] == [1, 2, 3]
    assert run.rollouts[-1]["environment_steps"] == len(saved_rows(tmp_path / "run"))
    assert run.held_out[0] is not None and run.held_out[1]["success_rate"] == trainer.evaluate()["eval_success_rate"]
    main(["report", str(tmp_path / "run"), "--output", str(tmp_path / "curves.png")])
    assert "| SHADOW | 1 |" in capsys.readouterr().out and (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"


def add_lines(folder, *lines):
    with (folder / "progress.jsonl").open("a") as file:
        file.writelines(json.dumps({"environment_steps": 200, "seconds": 4.0} | line) + "\n" for line in lines)


def test_where_success_is_unknown_the_reward_is_shown(tmp_path):
    write_run(tmp_path / "a", 0, [0.0])
    add_lines(
        tmp_path / "a",
        {"rollouts": 0, "evaluation": "eval", "reward": 2.0},
        {"rollouts": 2, "reward": 3.0, "dropped_episodes": 2},
        {"rollouts": 2, "evaluation": "eval", "reward": 4.0},
    )
    result = report(tmp_path)
    assert rows_of(result) == {"SHADOW": ["1", *["unknown"] * 3, "2.00", "4.00", "3.00", "200", "4"]}
    assert "2 training episodes and 0 held-out episodes crashed" in str(result)
    result.plot(tmp_path / "curves.svg")


def test_runs_that_were_tested_on_other_tasks_are_not_seeds_of_one_experiment(tmp_path):
    for seed, tasks in enumerate("aab"):
        write_run(tmp_path / f"recipe/{seed}", seed, [0.1], 0.5)
        (tmp_path / f"recipe/{seed}/before_training.json").write_text(json.dumps({"tasks": tasks}))
        write_run(tmp_path / f"script/{seed}", seed, [0.1])
        add_lines(tmp_path / f"script/{seed}", {"rollouts": 1, "evaluation": tasks, "success_rate": 0.5})
    for kind in ("recipe", "script"):
        seeds = {label: len(runs) for label, runs in report(tmp_path / kind).groups.items()}
        assert seeds == {"SHADOW, held_out_tasks=a": 2, "SHADOW, held_out_tasks=b": 1}


def test_before_and_after_are_of_the_same_tasks(tmp_path):
    write_run(tmp_path / "a", 0, [0.1])
    figures = [(0, "once", 0.9), (0, "eval", 0.2), (1, "eval", 0.4), (1, "other", 0.8)]
    add_lines(tmp_path / "a", *({"rollouts": n, "evaluation": name, "success_rate": s} for n, name, s in figures))
    assert rows_of(report(tmp_path))["SHADOW"][1:3] == ["0.20", "0.40"]


def test_users_text_stays_text_in_the_table_and_the_plot(tmp_path):
    text = "\x1b[32m_main\x1b[0m\n\x00\ufffe\u202e"
    write_run(tmp_path / "a", 0, [0.1], about={"run_name": text, "warm_start": text}, note=text)
    write_run(tmp_path / "b", 0, [0.1], about={"run_name": "_main", "warm_start": text}, note=text + "\x07")
    result = report(tmp_path)
    assert len(result.groups) == 2 and str(result).replace("\n", "").isprintable()
    result.plot(tmp_path / "curves.svg")
    assert "_main" in minidom.parse(str(tmp_path / "curves.svg")).toxml()


def add_evaluation(folder, name, rollouts, **figures):
    line = {"evaluation": name, "rollouts": rollouts, "environment_steps": 0, "seconds": 0.0, **figures}
    with (folder / "progress.jsonl").open("a") as file:
        file.write(json.dumps(line) + "\n")


def test_trained_tasks_and_results_of_an_earlier_model_are_not_held_out_after(tmp_path):
    folder = tmp_path / "run"
    write_run(folder, 0, [0.1, 0.2])
    (folder / "results.json").write_text(json.dumps({"success_before": 0.3, "success_after": 0.4, "rollouts": 1}))
    add_evaluation(folder, "eval on 2 tasks (12ab) (not held out)", 2, success_rate=1.0)
    assert report(folder).groups["SHADOW"][0].held_out == ({"success_rate": 0.3}, None)
    add_evaluation(folder, "eval", 2, success_rate=0.7)
    assert rows_of(report(folder))["SHADOW"][2] == "0.70"


def test_success_was_zero_before_the_first_win_of_an_environment_that_reports_only_wins(tmp_path):
    folder = tmp_path / "run"
    write_run(folder, 0, [None, 0.5])
    progress = folder / "progress.jsonl"
    progress.write_text(progress.read_text().replace(', "success_rate": null', ""))
    add_evaluation(folder, "eval", 0)
    add_evaluation(folder, "eval", 2, success_rate=0.7)
    assert rows_of(report(folder))["SHADOW"][1:4] == ["0.00", "0.70", "0.25"]

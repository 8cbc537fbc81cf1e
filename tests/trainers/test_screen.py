"""What a run shows while it works."""

import json
import re
import sys
from dataclasses import replace
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest
import trl
from transformers import PrinterCallback
from transformers.integrations import integration_utils

from tests.tiny import make_trainer
from tests.worlds import Corridor, corridor_tasks
from trl_agents.recipes import experiment, train_and_report


class Scraped(Corridor):
    def reset(self, **task):
        return replace(super().reset(**task), rules="A \x1b[2J\x1b]0;title\x07corridor.\r")


def test_the_first_prompt_and_one_line_for_each_rollout(tmp_path, capsys):
    settings = dict(max_rollouts=2, logging_steps=4, eval_strategy="steps", eval_steps=8)
    (trainer := make_trainer(tmp_path, {"environment_factory": Scraped}, **settings)).train()
    shown = capsys.readouterr().out
    assert shown.count("A corridor.") == 1 and "\x1b" not in shown and "grad_norm" not in shown
    first, second, evaluation = shown.splitlines()[-3:]
    logged = trainer.state.log_history[0]
    figures = [f"{logged[name]:.2f}" for name in ("success_rate", "score", "reward", "episode_length", "entropy")]
    expected = "rollout 1/2  success {}  score {}  return {}  length {}  entropy {}".format(*figures)
    assert re.fullmatch(rf"{expected}  [\d.]+ steps/s  \d+ s left(, or .*)?", first) and second.startswith(
        "rollout 2/2"
    )
    assert evaluation.startswith("eval  success") and "(2 episodes, " in evaluation
    assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == trainer.state.log_history


@pytest.mark.parametrize("silenced", [False, True])
def test_bars_show_on_a_terminal_unless_the_printer_is_removed(tmp_path, capsys, monkeypatch, silenced):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    trainer = make_trainer(tmp_path, disable_tqdm=False)
    if silenced:
        trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.evaluate()
    out, err = capsys.readouterr()
    bars = [bool(re.search(bar, err)) for bar in ("rollout 1: .*of 8 episodes", "learning: .*of 4 updates", "eval: ")]
    assert [*bars, bool(out)] == [not silenced] * 4


def test_the_bar_moves_with_each_episode_and_ends_full(tmp_path, monkeypatch):
    ticks = []
    monkeypatch.setattr("tqdm.std.tqdm.update", lambda _, count=0: ticks.append(count))
    make_trainer(tmp_path).evaluate()
    assert ticks == [1, 1]


def test_log_completions_shows_episodes_once_a_rollout(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trl.trainer.grpo_trainer, "trackio", tracker := Mock(), raising=False)
    trainer = make_trainer(tmp_path, log_completions=True, max_rollouts=2)
    trainer.args.report_to.append("trackio")
    trainer._settings._fixed["report_to"] = repr(trainer.args.report_to)
    trainer.train()
    tables = [call.kwargs["dataframe"] for call in tracker.Table.call_args_list]
    assert len(tables) == 2 == capsys.readouterr().out.count("Completion") and len(tables[0]) == 8
    assert tables[0]["return"].mean() == trainer.state.log_history[0]["reward"]
    assert tables[0]["prompt"][0].endswith("rooms\nroom 0") and tables[0]["completion"][0].startswith("> go")


def test_log_completions_keeps_the_rollouts_between_log_lines(tmp_path):
    make_trainer(tmp_path, log_completions=True, max_rollouts=2, logging_steps=100).train()
    (path,) = (tmp_path / "completions").iterdir()
    assert pq.read_table(path).num_rows == 16


def test_tensorboard_writes_under_the_output_folder(tmp_path):
    callback = integration_utils.TensorBoardCallback.__new__(integration_utils.TensorBoardCallback)
    vars(callback).update(_SummaryWriter=Mock(), tb_writer=None, logging_dir=None)
    make_trainer(tmp_path, {"callbacks": [callback]}).evaluate()
    assert callback._SummaryWriter.call_args.kwargs["log_dir"].startswith(str(tmp_path))


@pytest.mark.parametrize(("seconds", "warned"), [(0.01, False), (6000.0, True)])
def test_a_recipe_that_would_take_hours_says_so_first(tmp_path, capsys, monkeypatch, seconds, warned):
    class Fixed(experiment.Stopwatch):
        def metrics(self):
            return {"time/acting": seconds}

    monkeypatch.setattr(experiment, "Stopwatch", Fixed)
    train_and_report(make_trainer(tmp_path), corridor_tasks([4]))
    assert bool(re.match(r"A step takes .* about [\d.]+ h", capsys.readouterr().out)) == warned

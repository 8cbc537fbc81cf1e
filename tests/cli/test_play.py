import io
import json
import sys

import pytest

from tests.tiny import make_trainer, saved_rows
from trl_agents.cli import main


@pytest.fixture
def play(monkeypatch, capsys):
    def run(*arguments, typed):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in typed)))
        monkeypatch.setattr("sys.path", list(sys.path))
        main(["play", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def test_actions_can_be_typed_numbered_or_written_as_a_reply(play):
    typed = ["?", "Go right.", "", "#2", "<think>on</think><action>go right</action>"]
    output = play("tests.worlds:Corridor", "--task", '{"length": 3}', typed=typed)
    assert "#2  go right" in output and "Your action: go right\nObservation: room 2" in output
    assert output.endswith("Ended in success after 3 steps: reward 1, score 1.\n")


def test_the_prompts_are_those_that_a_saved_agent_was_trained_on(play, tmp_path):
    trainer = make_trainer(tmp_path, history_length=1, max_prompt_length=160)
    trainer.train()
    trainer.save_model()
    rows = [row for row in saved_rows(tmp_path) if (row["group"], row["episode"]) == (0, 0)]
    task = json.dumps({"length": int(rows[0]["goal"].split()[1])})
    typed = ["fly", *(row["action"] for row in rows)]
    output = play("tests.worlds:Corridor", "--task", task, "--model_name_or_path", tmp_path, typed=typed)
    assert all(row["prompt"] in output for row in rows) and f"after {len(rows)} steps" in output
    assert "can only take a listed action" in output


def test_a_suite_takes_options_and_a_task_id(play):
    options = ["--option", "level=GoToObj", "--option", "actions=[left, forward]"]
    output = play("babyai", *options, "--split", "test", "--task", "GoToObj/2000001", typed=[])
    assert "Actions: left, forward\n" in output and "Ended" not in output


def test_a_file_names_its_own_factory(play, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from trl_agents import TimeStep\n"
        "class Echo:\n"
        "    def __init__(self, times): self.times = times\n"
        "    def reset(self): return TimeStep('Speak.')\n"
        "    def step(self, action): return TimeStep(action * self.times, terminated=True)\n"
    )
    assert "\nhoho\n" in play(f"{tmp_path}/mine.py:Echo", "--option", "times=2", typed=["ho"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chess"], "There is no environment 'chess'"),
        (["babyai", "--option", "size=3"], "Its options are: level"),
        (["webshop-demo", "--task", "9999"], "`--task` is '9999'"),
        (["tests.worlds:Maze"], "defines no 'Maze'"),
        (["tests.worlds:Corridor"], "give one as --task"),
    ],
)
def test_a_mistake_is_one_message(play, arguments, message):
    with pytest.raises(SystemExit, match=message):
        play(*arguments, typed=[])

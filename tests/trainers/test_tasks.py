from dataclasses import replace

import pytest
from datasets import Dataset

from tests.tiny import make_trainer, saved_rows, tiny_model, tiny_tokenizer
from tests.worlds import Corridor, corridor_tasks
from trl_agents import Agent
from trl_agents.trainers.tasks import count_shared


def listing(change):
    class Changed(Corridor):
        def _look(self, **outcome):
            return replace(seen := super()._look(**outcome), actions=change(seen.actions))

    return {"environment_factory": Changed}


def test_one_task_fills_a_rollout_and_the_run_takes_steps(tmp_path):
    settings = dict(tasks_per_rollout=5, max_rollouts=None, num_train_epochs=1)
    assert make_trainer(tmp_path, {"train_dataset": corridor_tasks([2])}, **settings).train().global_step == 4
    assert set(saved_rows(tmp_path)["group"]) == set(range(5))


def test_no_tasks_are_never_a_success(tmp_path):
    with pytest.raises(ValueError, match="`eval_dataset` has no tasks"):
        make_trainer(tmp_path).evaluate(corridor_tasks().select([]))
    with pytest.raises(ValueError, match="`tasks` is empty"):
        Agent(tiny_model(), tiny_tokenizer()).play(Corridor, [])


def test_evaluation_tasks_that_are_trained_on_are_warned_of_once(tmp_path, caplog):
    trainer = make_trainer(tmp_path, {"eval_dataset": corridor_tasks([1, 7])})
    assert "1 of 2 evaluation tasks are in `train_dataset` too" in caplog.text
    trainer.evaluate()
    trainer.evaluate(corridor_tasks([8]))
    assert caplog.text.count("not held out") == 1
    trainer.evaluate(corridor_tasks())
    assert "3 of 3 evaluation tasks" in caplog.text


@pytest.mark.parametrize(
    ("train", "held_out", "shared"),
    [
        ({"task_id": [0, 1], "x": ["a", "b"]}, {"task_id": [0, 1], "x": ["c", "b"]}, 1),
        ({"task_id": ["a", "b"]}, {"task_id": ["b", "c"], "note": [1, 2]}, 1),
        ({"x": [[1], [2]]}, {"x": [[2], [2], [3]]}, 2),
        ({"kind": ["a"], "x": [1]}, {"kind": ["a"], "y": [1]}, 0),
    ],
)
def test_a_task_is_shared_if_its_whole_row_is(train, held_out, shared):
    assert count_shared(Dataset.from_dict(train).shuffle(0), Dataset.from_dict(held_out)) == shared


def test_only_the_selected_rows_count():
    tasks = corridor_tasks(range(6))
    assert count_shared(tasks.select([0, 2, 4]), tasks.select([5, 1, 2])) == 1


def test_a_repeated_action_counts_once(tmp_path):
    make_trainer(tmp_path / "once").train()
    make_trainer(tmp_path / "twice", listing(lambda actions: [*actions, actions[0]])).train()
    assert saved_rows(tmp_path / "twice").to_dict() == saved_rows(tmp_path / "once").to_dict()


def test_without_listed_actions_only_generate_works(tmp_path):
    with pytest.raises(ValueError, match=r'lists no actions.*`action_mode="generate"`'):
        make_trainer(tmp_path / "a", listing(lambda _: [])).train()
    options = listing(lambda _: []) | {"action_parser": lambda reply, _: "go right"}
    assert make_trainer(tmp_path / "b", options, action_mode="generate").train().global_step == 4

import random
from collections import Counter, defaultdict

import pytest
import torch
from datasets import Dataset

from tests.tiny import make_quick_trainer, saved_rows, weights
from tests.worlds import Treacherous, corridor_tasks
from trl_agents import HalfSolvedSampler, TaskResult

# Nobody gets to the end of the long ones, so their groups are flat.
MIXED = {"train_dataset": corridor_tasks([1, 9, 9, 2])}


def returns_by_group(folder):
    totals = defaultdict(Counter)
    for row in saved_rows(folder):
        totals[row["group"]][row["episode"]] += row["reward"]
    return {group: set(episodes.values()) for group, episodes in totals.items()}


def test_flat_groups_are_replaced_and_their_cost_is_logged(tmp_path):
    def train(name, **settings):
        trainer = make_quick_trainer(tmp_path / name, MIXED, tasks_per_rollout=4, num_generations=8, **settings)
        trainer.train()
        return trainer.state.log_history[0], returns_by_group(tmp_path / name)

    (plain, before), (logged, after) = train("plain"), train("dynamic", dynamic_sampling=True)
    flat = [group for group, returns in before.items() if len(returns) == 1]
    assert len(flat) >= 2 and list(after) == [0, 1, 2, 3] and all(len(returns) > 1 for returns in after.values())
    assert logged["dynamic_sampling/replaced_groups"] >= len(flat) and logged["dynamic_sampling/flat_rate"] == 0
    assert logged["environment_steps"] == plain["environment_steps"] + logged["dynamic_sampling/extra_steps"]
    assert logged["success_rate"] == plain["success_rate"]


def test_at_the_cap_the_last_groups_are_kept(tmp_path):
    options = {"train_dataset": corridor_tasks([9])}
    trainer = make_quick_trainer(tmp_path, options, dynamic_sampling=True, max_sampling_rounds=3)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["dynamic_sampling/replaced_groups"], logged["dynamic_sampling/flat_rate"]) == (4, 1)


def test_a_replacement_that_fails_counts_against_the_whole_rollout(tmp_path):
    picks = iter([[0, 1], [2]])
    tasks = Dataset.from_dict({"length": [1, 9, 9], "trouble": [None, None, "reset"]})
    options = dict(environment_factory=Treacherous, train_dataset=tasks, task_sampler=lambda *_: next(picks))
    make_quick_trainer(tmp_path, options, num_generations=8, dynamic_sampling=True, max_sampling_rounds=2).train()
    assert set(saved_rows(tmp_path)["task_id"]) == {"0", "1"}


def test_a_sampler_gets_the_results_so_far_and_decides_the_tasks(tmp_path):
    seen = []

    def in_turn(tasks, results, count, rng):
        seen.append(results)
        return [len(results) // count % len(tasks)] * count

    make_quick_trainer(tmp_path, {"task_sampler": in_turn}, max_rollouts=3).train()
    rows = saved_rows(tmp_path)
    assert {(row["rollout"], row["task_id"]) for row in rows} == {(i, f"task-{i}") for i in range(3)}
    won = sum(row["success"] for row in rows if row["group"] == 1 and row["step"] == 0)
    assert list(map(len, seen)) == [0, 2, 4] and seen[2][1] == TaskResult(0, 0, 4, won, won / 4)


def test_both_survive_a_resume(tmp_path):
    def train(name, resume=None, **settings):
        settings |= dict(max_rollouts=4, save_strategy="steps", lr_scheduler_type="constant", dynamic_sampling=True)
        trainer = make_quick_trainer(tmp_path / name, MIXED | {"task_sampler": HalfSolvedSampler()}, **settings)
        trainer.train(resume)
        return weights(trainer.model)

    train("parts", max_steps=6)
    assert torch.equal(train("parts", True), train("whole"))
    assert saved_rows(tmp_path / "parts").to_dict() == saved_rows(tmp_path / "whole").to_dict()


def test_tasks_that_are_solved_half_of_the_time_are_favoured():
    results = [TaskResult(row, 0, 8, won, 0.0) for row, won in enumerate([0, 4, 8, 2])]
    rng, tasks = random.Random(0), corridor_tasks([1] * 5)
    counts = Counter(row for _ in range(4000) for row in HalfSolvedSampler()(tasks, results, 1, rng))
    assert [counts[row] / 4000 * 2.85 for row in range(5)] == pytest.approx([0.05, 1, 0.05, 0.75, 1], abs=0.06)


@pytest.mark.parametrize("rows", [[0], [0, 3], [0, 0.5], None])
def test_wrong_rows_are_refused(tmp_path, rows):
    with pytest.raises(ValueError, match=r"`task_sampler` returned .*Return 2 row numbers from 0 to 2"):
        make_quick_trainer(tmp_path, {"task_sampler": lambda *_: rows}).train()

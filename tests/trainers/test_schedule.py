"""How rollouts map onto a Trainer's steps."""

import math
from collections import Counter

import pytest
from transformers import ProgressCallback, TrainerCallback

from tests.tiny import make_quick_trainer, make_trainer, saved_rows
from tests.worlds import corridor_tasks
from trl_agents.trainers.run.plan import RunPlan


class Events(TrainerCallback):
    def __init__(self):
        self.saves, self.evaluations, self.epoch_ends = [], [], []

    def on_epoch_end(self, args, state, control, **_):
        self.epoch_ends.append(state.global_step)

    def on_save(self, args, state, control, **_):
        self.saves.append(state.global_step)

    def on_evaluate(self, args, state, control, **_):
        self.evaluations.append(state.global_step)


def train(folder, callbacks=None, **settings):
    trainer = make_quick_trainer(folder, {"callbacks": callbacks}, **settings)
    trainer.train()
    return trainer, list(Counter(saved_rows(folder)["rollout"]).values())


@pytest.mark.parametrize(
    ("settings", "steps", "rollouts"),
    [
        (dict(max_rollouts=2, updates_per_rollout=3), 6, 2),
        (dict(max_rollouts=2, updates_per_rollout=2, num_iterations=2), 8, 2),
        (dict(max_rollouts=None, max_steps=5, updates_per_rollout=2), 5, 3),
        (dict(max_rollouts=9, max_steps=3, updates_per_rollout=2), 3, 2),
        (dict(max_rollouts=1, max_steps=9, updates_per_rollout=2), 2, 1),
        (dict(max_rollouts=None, num_train_epochs=2, updates_per_rollout=1), 3, 3),
        (dict(max_rollouts=1, tasks_per_rollout=7, updates_per_rollout=1), 1, 1),
    ],
)
def test_a_run_ends_where_it_was_told_to(tmp_path, settings, steps, rollouts):
    trainer, sizes = train(tmp_path, **settings)
    assert (trainer.state.global_step, len(sizes)) == (steps, rollouts)


def test_no_update_is_empty(tmp_path):
    trainer, sizes = train(tmp_path, updates_per_rollout=500)
    assert trainer.state.global_step == sizes[0]


def test_with_samples_per_update_the_schedule_and_the_bar_follow_the_rollouts(tmp_path):
    totals = []

    class Bar(ProgressCallback):
        def on_train_end(self, *args, **kwargs):
            totals.append((self.training_bar.n, self.training_bar.total))
            super().on_train_end(*args, **kwargs)

    trainer, sizes = train(tmp_path, [Bar()], max_rollouts=4, samples_per_update=4, learning_rate=1e-6)
    steps = sum(math.ceil(size / 4) for size in sizes)
    assert trainer.state.global_step == steps < trainer.progress.plan.most_steps
    assert totals == [(steps, steps)]
    rates = [line["learning_rate"] for line in trainer.state.log_history if "success_rate" in line]
    assert rates == pytest.approx([1e-6, 0.75e-6, 0.5e-6, 0.25e-6])


def test_warmup_counts_real_steps(tmp_path):
    trainer, _ = train(tmp_path, max_rollouts=3, samples_per_update=4, warmup_steps=4, learning_rate=4e-6)
    assert [line["learning_rate"] * 1e6 for line in trainer.state.log_history[:5]] == pytest.approx([0, 1, 2, 3, 4])


def test_saving_and_evaluation_wait_for_the_end_of_a_rollout(tmp_path):
    events = Events()
    when = dict(save_strategy="steps", save_steps=4, eval_strategy="steps", eval_steps=2)
    train(tmp_path, [events], max_rollouts=None, max_steps=10, updates_per_rollout=3, **when)
    assert (events.saves, events.evaluations) == ([6, 9, 10], [3, 6, 9, 10])


def test_an_epoch_is_a_pass_over_the_tasks(tmp_path):
    events = Events()
    when = dict(save_strategy="epoch", eval_strategy="epoch")
    trainer, _ = train(tmp_path, [events], max_rollouts=6, tasks_per_rollout=1, updates_per_rollout=2, **when)
    assert events.saves == events.evaluations == events.epoch_ends == [6, 12]
    assert trainer.state.epoch == 2


def test_the_best_model_can_be_picked_by_success(tmp_path):
    when = dict(save_strategy="steps", save_steps=4, eval_strategy="steps", eval_steps=4)
    trainer, _ = train(tmp_path, max_rollouts=2, load_best_model_at_end=True, **when)
    assert trainer.args.metric_for_best_model == "success_rate" and trainer.args.greater_is_better
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")


def test_a_plateau_schedule_watches_success(tmp_path):
    schedule = dict(lr_scheduler_type="reduce_lr_on_plateau", lr_scheduler_kwargs={"patience": 0}, learning_rate=1e-6)
    trainer, _ = train(tmp_path, max_rollouts=2, eval_strategy="steps", eval_steps=4, **schedule)
    assert trainer.lr_scheduler.mode == "max" and trainer.lr_scheduler.get_last_lr()[0] == pytest.approx(1e-7)


def test_a_callback_can_stop_the_run(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = state.global_step == 5

    trainer, _ = train(tmp_path, [Stop()], max_rollouts=9)
    assert trainer.state.global_step == 5 and (tmp_path / "checkpoint-5").is_dir()


def test_each_pass_has_every_task_once_in_a_new_order(tmp_path):
    plan = RunPlan(make_trainer(tmp_path, tasks_per_rollout=4).args, len(corridor_tasks([1] * 10)))
    rows = [row for rollout in range(5) for row in plan.task_rows(rollout)]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert rows[:10] != rows[10:]

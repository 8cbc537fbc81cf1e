"""`max_minutes`, and the estimate of the time that is left. The clock is one that only an episode moves."""

from types import SimpleNamespace

import pytest

from tests.tiny import make_quick_trainer
from tests.worlds import Corridor
from trl_agents.trainers import defaults
from trl_agents.trainers.run import clock


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes trainers whose rollouts take 80 seconds."""
    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    class Slow(Corridor):
        def reset(self, **task):
            now[0] += 10
            return super().reset(**task)

    def make(**settings):
        settings = dict(max_rollouts=100, updates_per_rollout=1, learning_rate=1e-3) | settings
        return make_quick_trainer(tmp_path, {"environment_factory": Slow}, **settings)

    return make


def test_a_run_ends_before_a_rollout_that_would_not_fit_with_its_schedule_run_down(make, tmp_path):
    trainer = make(max_minutes=5, save_strategy="steps", eval_strategy="steps", eval_steps=50)
    trainer.train()
    assert trainer.progress.rollouts == 3 and (tmp_path / "checkpoint-3").is_dir()
    history = trainer.state.log_history
    rates = [line["learning_rate"] for line in history if "learning_rate" in line]
    assert rates == pytest.approx([1e-3 * (1 - seconds / 300) for seconds in (0, 80, 160)], abs=1e-5)
    assert sum("eval_success_rate" in line for line in history) == 1


def test_time_counts_across_a_resume_and_a_higher_limit_trains_on(make):
    def rollouts_after(**settings):
        trainer = make(save_strategy="steps", **settings)
        trainer.train(resume_from_checkpoint=True)
        return trainer.progress.rollouts

    assert rollouts_after(max_minutes=5, max_steps=2) == 2
    assert rollouts_after(max_minutes=5) == 3
    assert rollouts_after(max_minutes=5) == 3
    assert rollouts_after(max_minutes=8) == 5


def test_a_second_call_trains_as_long_again(make):
    trainer = make(max_minutes=3)
    trainer.train()
    trainer.train()
    assert (trainer.progress.rollouts, trainer.args.max_minutes) == (4, 6)


def test_another_limit_that_comes_first_ends_the_run(make):
    trainer = make(max_minutes=60, max_rollouts=2)
    trainer.train()
    assert trainer.progress.rollouts == 2


def test_the_estimate_has_the_worst_case_and_heeds_the_limit(make, capsys):
    trainer = make(max_rollouts=3, max_episode_steps=40, max_minutes=9)
    trainer.train()
    assert "steps/s  3 min left, or 8 min if episodes run to their limit" in capsys.readouterr().out


def test_the_estimate_follows_the_last_rollouts(monkeypatch):
    times = iter([0, 1, 2, 12, 22, 32])
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    pace = clock.Pace()
    for _ in range(5):
        pace.note_rollout(updates=4, growth=2)
    assert pace.seconds_for(40) == pytest.approx((100, 200))


@pytest.mark.parametrize(("minutes", "size"), [(1536, (8, 16)), (1535, (8, 8)), (767, (4, 8)), (1, (4, 8))])
def test_rollouts_shrink_until_60_fit_the_time_with_their_updates(minutes, size):
    episodes = [SimpleNamespace(steps=[SimpleNamespace(actions="abcdef")] * 4)]
    assert tuple(defaults.rollout_size(episodes, seconds_a_step=1.0, minutes=minutes).values()) == size

"""Which checkpoint is the best, where success does not tell."""

import pytest

from tests.tiny import make_quick_trainer
from tests.worlds import corridor_tasks
from trl_agents import TimeStep

BEST = dict(eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1, load_best_model_at_end=True)
BEST |= dict(save_total_limit=1, updates_per_rollout=1, max_rollouts=3)


def scripted(evaluations):
    """An environment whose one held-out task ends as the next of `evaluations` says."""
    endings = iter(evaluations)

    class Scripted:
        def reset(self, length, **_):
            self.ending = next(endings) if length == 9 else {}
            return TimeStep("Go?", ["yes", "no"])

        def step(self, action):
            return TimeStep("Over.", terminated=True, **self.ending)

    return {"environment_factory": Scripted, "eval_dataset": corridor_tasks([9])}


@pytest.mark.parametrize(
    ("rewards", "successes", "best"),
    [
        ([1, 3, 2], [None] * 3, 2),
        ([0, 0.5, 2], [None] * 3, 3),
        ([-3, -1, -2], [None] * 3, 2),
        ([1, 3, 2], [False] * 3, 2),
        ([2, 9, 1], [False, False, True], 3),
        ([1, 1, 1], [True] * 3, 1),
    ],
)
def test_success_ranks_checkpoints_and_then_the_reward(tmp_path, rewards, successes, best):
    endings = [{"reward": reward, "success": success} for reward, success in zip(rewards, successes, strict=True)]
    trainer = make_quick_trainer(tmp_path, scripted(endings), **BEST)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{best}")
    assert (tmp_path / f"checkpoint-{best}").is_dir()


def test_a_success_that_is_asked_for_and_unknown_stops_the_run_with_a_checkpoint(tmp_path):
    trainer = make_quick_trainer(tmp_path, scripted([{"reward": 1}]), metric_for_best_model="success_rate", **BEST)
    with pytest.raises(ValueError, match="`metric_for_best_model` is 'success_rate', but evaluation gave only"):
        trainer.train()
    assert (tmp_path / "checkpoint-1").is_dir()


@pytest.mark.parametrize(("metric", "mode"), [("reward", "max"), ("episode_length", "min"), ("malformed_rate", "min")])
def test_each_metric_is_better_in_its_own_direction(tmp_path, metric, mode):
    plateau = dict(lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="steps", metric_for_best_model=metric)
    args = make_quick_trainer(tmp_path, **plateau).args
    assert (args.greater_is_better, args.lr_scheduler_kwargs["mode"]) == (mode == "max", mode)


def test_the_card_shows_an_unknown_success_as_unknown(tmp_path):
    trainer = make_quick_trainer(tmp_path, scripted([{"reward": 2}]))
    trainer.evaluate()
    trainer.create_model_card()
    assert "| eval (temperature 0.4) | 0 | 1 | unknown | unknown | 2.000 |" in (tmp_path / "README.md").read_text()

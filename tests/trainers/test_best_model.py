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


@pytest.mark.parametrize("metric", [None, "success_rate"])
def test_a_first_win_beats_any_reward_from_when_success_was_unknown(tmp_path, metric):
    endings = [{"reward": 5}, {"reward": 1, "success": True}, {"reward": 7}]
    trainer = make_quick_trainer(tmp_path, scripted(endings), metric_for_best_model=metric, **BEST)
    trainer.train()
    assert trainer.state.best_global_step == 2


@pytest.mark.parametrize("metric", [None, "reward"])
def test_a_checkpoint_gains_nothing_by_crashing_on_hard_tasks(tmp_path, metric):
    crash = {"unknown": "field"}
    endings = [{"reward": 0.9}, {"reward": 0.9}, {"reward": 1}, crash, {"reward": 0.5}, {"reward": 0.5}]
    parts = scripted(endings) | {"eval_dataset": corridor_tasks([9, 9])}
    trainer = make_quick_trainer(tmp_path, parts, metric_for_best_model=metric, **BEST)
    trainer.train()
    assert trainer.state.best_global_step == 1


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

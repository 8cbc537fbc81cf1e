"""A user's objective: alone, beside a trainer's own, and when it is wrong."""

import pytest
import torch

from tests.tiny import PLAIN_SGD, SHORT, assert_same_change, make_trainer, saved_rows, weight_change, weights
from tests.worlds import corridor_tasks
from trl_agents import AgentTrainer
from trl_agents.objectives import Objective, RolloutData
from trl_agents.report import view

MODES = ["choose", "generate"]
ONE_UPDATE = PLAIN_SGD | dict(updates_per_rollout=1, num_generations=8)


class FirstSteps(Objective):
    """It has fewer samples than the policy gradient, and so another denominator."""

    def prepare(self, rollout):
        return [rollout.sample(episode.steps[0], size=1 + episode.index) for episode in rollout.episodes]

    def loss(self, batch):
        return {"loss": -(batch.per_unit("size") * batch.logps).sum(), "size": batch.per_unit("size").sum()}


def alone(folder, objective, options=None, **settings):
    return make_trainer(folder, {"objectives": [objective], **(options or {})}, AgentTrainer, **settings)


@pytest.mark.parametrize("mode", MODES)
def test_the_update_is_the_weighted_sum_of_each_objectives_own_mean(tmp_path, mode):
    settings = ONE_UPDATE | dict(action_mode=mode)
    own = weight_change(alone(tmp_path / "own", FirstSteps(), SHORT, **settings))
    shadow = weight_change(make_trainer(tmp_path / "shadow", SHORT, **settings))
    for size in (1, 64):
        options = SHORT | {"objectives": [FirstSteps(weight=0.25)]}
        both = make_trainer(tmp_path / str(size), options, per_device_train_batch_size=size, **settings)
        assert_same_change(weight_change(both), shadow + 0.25 * own)
        logged = both.state.log_history[0]
        assert logged["first_steps/size"] == pytest.approx(4.5, abs=0.3)
        parts = logged["policy_gradient/loss"] + 0.25 * logged["first_steps/loss"]
        assert logged["loss"] == pytest.approx(parts, abs=1e-3)


def test_objectives_share_their_forward_passes(tmp_path):
    def passes(name, objectives):
        trainer, calls = make_trainer(tmp_path / name, {"objectives": objectives}, entropy_coef=0.1, **ONE_UPDATE), []
        trainer.model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        trainer.train()
        return sum(calls)

    assert passes("both", [FirstSteps()]) == passes("one", []) > 0


def test_samples_and_state_survive_a_stop_in_the_middle_of_a_rollout(tmp_path):
    class Counting(FirstSteps):
        def start(self, model, checkpoint):
            self.updates = int((checkpoint / "updates").read_text()) if checkpoint else 0

        def after_update(self, figures):
            self.updates += 1
            return {"updates": self.updates}

        def save(self, checkpoint):
            (checkpoint / "updates").write_text(str(self.updates))

    def train(name, resume=None, **settings):
        settings |= dict(max_rollouts=2, save_strategy="steps", lr_scheduler_type="constant")
        trainer = make_trainer(tmp_path / name, {"objectives": [Counting()]}, **settings)
        trainer.train(resume)
        return trainer

    train("parts", max_steps=2)
    resumed = train("parts", True)
    assert torch.equal(weights(resumed.model), weights(train("whole").model))
    assert resumed.state.log_history[-2]["counting/updates"] == 8
    with pytest.raises(ValueError, match="`objectives` is 'policy_gradient', but"):
        make_trainer(tmp_path / "parts").train(True)


@pytest.mark.parametrize("passes", [1, 2])
def test_an_objective_can_have_the_kl_to_the_starting_model(tmp_path, passes):
    class Anchored(FirstSteps):
        needs_kl = True

        def loss(self, batch):
            return {**super().loss(batch), "kl": batch.kl().sum()}

    trainer = alone(tmp_path, Anchored(), num_iterations=passes, **PLAIN_SGD)
    trainer.train()
    first, second, *_ = trainer.state.log_history
    assert abs(first["kl"]) < 1e-7 < second["kl"]


def test_the_viewer_shows_an_objectives_own_advantages(tmp_path):
    class Judging(FirstSteps):
        def prepare(self, rollout):
            return RolloutData(super().prepare(rollout), {"advantage": [123] * len(rollout.steps)}, {"reward": 99})

    alone(tmp_path / "alone", Judging()).train()
    page = view(tmp_path / "alone").html
    assert '"label":"judging"' in page and "[0.0,0.0,0.0,123.0]" in page
    (both := make_trainer(tmp_path / "both", {"objectives": [Judging()]})).train()
    rows, logged = saved_rows(tmp_path / "both"), both.state.log_history[0]
    assert set(rows["judging/advantage"]) == {123} != set(rows["advantage"])
    assert logged["reward"] <= 1 and logged["judging/reward"] == 99


def test_a_rollout_without_samples_changes_nothing_and_is_reported(tmp_path, caplog):
    class Picky(FirstSteps):
        def prepare(self, rollout):
            return RolloutData([], {"liked": [False] * len(rollout.steps)}, {"picky/liked": 0})

    trainer = alone(tmp_path, Picky(), {"train_dataset": corridor_tasks([9])}, max_rollouts=3)
    assert not weight_change(trainer).any() and trainer.progress.rollouts == 3
    assert "no objective made a sample" in caplog.text and set(saved_rows(tmp_path)["liked"]) == {False}


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("prepare", lambda r: r.steps, "Wrong.prepare returned"),
        ("prepare", lambda r: RolloutData([], {"x": [1]}), "1 values for `x`"),
        ("prepare", lambda r: RolloutData([], {"reward": [0] * len(r.steps)}), "the column `reward`"),
        ("prepare", lambda r: [r.sample(r.steps[0], size=float("nan"))], "`size` is nan"),
        ("prepare", lambda r: [r.sample(r.steps[0], size=[1, 2])], "2 numbers, but it has 1 units"),
        ("prepare", lambda r: [r.sample(r.steps[0])], "no value `size`"),
        ("prepare", lambda r: [r.sample(r.episodes[0])], "needs a step"),
        ("loss", lambda batch: -batch.logps, "Wrong.loss returned .* summed over the units"),
        ("loss", lambda batch: -batch.logps.mean(), "so it is a mean"),
        ("loss", lambda batch: batch.kl().sum(), "`needs_kl = True`"),
    ],
)
def test_a_mistake_is_named(tmp_path, method, wrong, message):
    objective = type("Wrong", (FirstSteps,), {method: staticmethod(wrong)})()
    with pytest.raises(ValueError, match=message):
        alone(tmp_path, objective).train()


@pytest.mark.parametrize(
    ("objectives", "settings", "message"),
    [
        ([], {}, "`objectives` is empty"),
        ([FirstSteps], {}, "Pass instances"),
        ([FirstSteps(), FirstSteps()], {}, "2 objectives have the name 'first_steps'"),
        ([FirstSteps(-1)], {}, "`first_steps.weight` is -1"),
        ([FirstSteps()], {"beta": 0.1}, "does not support `beta`"),
    ],
)
def test_a_wrong_list_is_refused_at_once(tmp_path, objectives, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(tmp_path, {"objectives": objectives}, AgentTrainer, **settings)

"""SHADOW with its values shrunk towards a fit over all recent groups."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.credit.random_groups import random_group
from tests.tiny import make_quick_trainer, saved_rows, weights
from trl_agents import episodes_from_rollouts
from trl_agents.credit import assign_credit
from trl_agents.credit.methods import discounted_returns
from trl_agents.credit.value_fit import ValueFit
from trl_agents.report import view


def groups(seeds):
    return [row for seed in seeds for row in random_group(seed, group=seed)]


def test_the_fit_is_ridge_regression_in_which_an_earlier_rollout_counts_less():
    first, second = (episodes_from_rollouts(groups(seeds)) for seeds in (range(4), range(4, 8)))
    x1, x2 = (
        np.array([[step.observation == "x", step.observation == "y", 10] for one in some for step in one.steps])
        for some in (first, second)
    )
    y1, y2 = discounted_returns(first, 0.9), discounted_returns(second, 0.9)
    expected = x2 @ np.linalg.solve(0.7 * x1.T @ x1 + x2.T @ x2 + 10 * np.eye(3), 0.7 * x1.T @ y1 + x2.T @ y2)
    fit = ValueFit()
    fit.update(first, 0.9)
    assert fit.update(second, 0.9) == pytest.approx(expected)


def test_a_word_that_only_one_episode_has_does_not_change_the_fit():
    episodes = episodes_from_rollouts(groups(range(4)))
    stamped = [replace(one, goal=f"request-{number}") for number, one in enumerate(episodes)]
    assert ValueFit().update(stamped, 0.9) == pytest.approx(ValueFit().update(episodes, 0.9))


def test_the_fit_tells_the_same_words_in_another_order_apart():
    (played, *_) = episodes_from_rollouts(groups([0]))
    steps = {"to clean dirty": 0.0, "to dirty clean": 1.0}
    episodes = [
        replace(played, steps=(replace(played.steps[0], observation=text, reward=reward),))
        for text, reward in steps.items()
    ]
    assert ValueFit().update(episodes * 100, 0.9)[:2] == pytest.approx([0, 1], abs=0.05)


def test_a_value_lies_between_shadows_and_the_fit():
    rows = groups(range(4))
    fitted = ValueFit().update(episodes_from_rollouts(rows), 0.95)
    shadow, plus = (assign_credit(rows, method).with_format("numpy")[:] for method in ("shadow", "shadow_plus"))
    # A state's own step has the weight K + 1 = 7, and the fit has 8.
    shares = (plus["value"] - shadow["value"]) / (fitted - shadow["value"])
    assert shares.min() > 0 and shares.max() == pytest.approx(8 / 15, abs=1e-3)
    assert plus["episode_advantage"] == pytest.approx(shadow["episode_advantage"] / 4)


def test_a_group_in_which_all_fail_learns_from_the_other_groups():
    def rows(group, ending, reward):
        common = dict(group=group, actions=["go"], action="go", truncated=False, next_actions=["go"])
        courses = {0: ["start", "key", ending], 1: ["start", "hall", "lost"]}
        return [
            common
            | dict(episode=number, step=t, observation=texts[t], next_observation=texts[t + 1], terminated=t == 1)
            | dict(reward=reward * (t == 1 and number == 0))
            for number, texts in courses.items()
            for t in range(2)
        ]

    log = [row for group in range(30) for row in rows(group, "won", 1.0)] + rows(30, "lost", 0.0)
    assert not any(assign_credit(log, "shadow", gae_lambda=0)["advantage"][-4:])
    to_the_key, _, to_the_hall, _ = assign_credit(log, "shadow_plus", gae_lambda=0)["advantage"][-4:]
    assert to_the_key > 0 > to_the_hall


def test_a_run_resumes_exactly_and_its_credit_can_be_computed_again(tmp_path):
    def train(name, resume=None, **settings):
        settings |= dict(max_rollouts=3, save_strategy="steps", lr_scheduler_type="constant", learning_rate=1e-3)
        trainer = make_quick_trainer(tmp_path / name, credit_method="shadow_plus", **settings)
        trainer.train(resume)
        return weights(trainer.model)

    train("parts", max_steps=6)
    assert torch.equal(train("parts", True), train("whole"))
    rows = saved_rows(tmp_path / "whole")
    assert np.any(rows["advantage"][:])
    assert assign_credit(rows, "shadow_plus")["advantage"][:] == pytest.approx(rows["advantage"][:], abs=1e-6)
    assert "shadow_plus" in view(tmp_path / "whole").html
    with pytest.raises(ValueError, match="needs all earlier rollouts"):
        view(tmp_path / "whole", method="shadow_plus")

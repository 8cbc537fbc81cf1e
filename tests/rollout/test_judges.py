"""`reward_funcs`."""

import asyncio
import random
from unittest.mock import Mock

import pytest

from tests.tiny import make_trainer, saved_rows
from trl_agents import EnvironmentFailure, episodes_from_rollouts, load_rollouts
from trl_agents.credit import assign_credit


def judged(folder, *functions, **settings):
    trainer = make_trainer(folder, {"reward_funcs": list(functions)}, **settings)
    trainer.train()
    return trainer.state.log_history[0], episodes_from_rollouts(load_rollouts(folder))


def test_rewards_are_weighted_added_and_logged_by_name(tmp_path):
    def distance(episodes, length, **_):
        return length

    async def brevity(episodes):
        await asyncio.sleep(0)
        return [None if episode.success else -len(episode.steps) for episode in episodes]

    logged, episodes = judged(tmp_path, distance, brevity, reward_weights=[2.0, 0.5])
    lost = [-len(one.steps) for one in episodes if not one.success]
    assert 0 < len(lost) < len(episodes) and logged["rewards/brevity/mean"] == pytest.approx(sum(lost) / len(lost))
    for one in episodes:
        assert one.total_reward == 2 * one.task["length"] + (1 if one.success else -0.5 * len(one.steps))
        assert one.rewards["distance"] == one.task["length"]


def test_a_noisy_judge_does_not_look_like_other_dynamics(tmp_path, caplog):
    rng, settings = random.Random(0), dict(num_generations=16, max_episode_steps=2, gae_lambda=1.0)
    judged(tmp_path, lambda episodes: [rng.random() for _ in episodes], **settings)
    rows = saved_rows(tmp_path)
    # Episodes of a group begin alike, so their first steps have one value unless something has told them apart.
    assert len({(row["group"], round(row["value"], 6)) for row in rows if row["step"] == 0}) == 2
    assert "different outcomes" not in caplog.text
    assert list(assign_credit(load_rollouts(tmp_path), gae_lambda=1.0)["advantage"]) == pytest.approx(
        rows["advantage"]
    )


@pytest.mark.parametrize("failure", [RuntimeError("The judge is out."), float("inf")])
def test_a_judge_that_fails_costs_its_episodes(tmp_path, caplog, failure):
    def fussy(episodes):
        if isinstance(failure, Exception) and any(one.index == 1 for one in episodes):
            raise failure
        return [failure if one.index == 1 else 1.0 for one in episodes]

    logged, episodes = judged(tmp_path, fussy)
    assert logged["dropped_rate"] == 0.25 and len(episodes) == 6 and "reward function fussy" in caplog.text


def test_a_judge_that_is_down_for_a_while_is_waited_for(tmp_path, monkeypatch):
    pauses, answered = [], []
    monkeypatch.setattr("trl_agents.rollout.judges.time", Mock(sleep=pauses.append))

    def judge(episodes):
        if answered and len(pauses) < 2:
            raise ConnectionError
        answered.append(len(episodes))
        return [0.5] * len(episodes)

    _, episodes = judged(tmp_path, judge, max_rollouts=2)
    assert pauses == [2, 10] and len(episodes) == sum(answered) == 16


def test_a_judge_that_always_fails_stops_the_run(tmp_path):
    with pytest.raises(EnvironmentFailure, match="ZeroDivisionError"):
        judged(tmp_path, lambda episodes: 1 / 0)


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda episodes: 1.0, {}, "a number or None for each"),
        (lambda episodes: [1.0], {}, "a number or None for each"),
        (len, {"reward_weights": [1.0, 2.0]}, "2 `reward_weights` for 1"),
        (3, {}, "Pass functions"),
    ],
)
def test_mistakes_are_named(tmp_path, function, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        judged(tmp_path, function, **settings)

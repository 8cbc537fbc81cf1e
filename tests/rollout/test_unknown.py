"""Success and rewards that nothing measured, and episodes that crashed."""

import sys
from contextlib import closing, nullcontext

import numpy as np
import pytest
import torch
from datasets import Dataset

from tests.tiny import make_ppo_trainer, make_quick_trainer, saved_rows
from tests.worlds import Corridor, Lock, Silent, Treacherous, corridor_tasks, troubled_tasks
from trl_agents import HalfSolvedSampler, TimeStep, load_rollouts
from trl_agents.credit import assign_credit
from trl_agents.credit.lookup import METHODS
from trl_agents.envs.mix import as_source
from trl_agents.episodes import Decision
from trl_agents.policy.settings import ActingSettings
from trl_agents.recipes import train_and_report
from trl_agents.rollout.judges import Judges
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.metrics import episode_metrics
from trl_agents.rollout.play import play
from trl_agents.rollout.pool import LocalPool
from trl_agents.storage.format import episode_table


def played(factory, tasks=({},), action="a", judges=None, weights=None, success_reward=None):
    """Four episodes of each task, which all take the same action."""

    def policy(situations, _):
        return [Decision(action)] * len(situations)

    assignments = assign_tasks(tasks, range(len(tasks)), 4, seed=0)
    options = dict(judges=Judges.of(judges, weights, success_reward), max_dropped_rate=1.0)
    with closing(LocalPool(as_source(factory))) as pool:
        return play(nullcontext(policy), pool, assignments, ActingSettings(max_episode_steps=3), **options).episodes


def giving(*scores):
    return lambda episodes: [scores[episode.index] for episode in episodes]


def advantages(episodes, method, **settings):
    rows = Dataset(episode_table(0, episodes, {}))
    return list(assign_credit(rows, method, **settings)["advantage"])


@pytest.mark.parametrize("pay", [1, -0.01])
def test_an_environment_that_never_reports_success_has_no_success_rate(pay):
    episodes = played(Silent, [{"pay": pay}])
    metrics = episode_metrics(episodes, assigned=8)
    assert {(one.success, one.ending) for one in episodes} == {(None, "finished")}
    assert not {"success_rate", "ended/failure"} & metrics.keys()
    assert (metrics["reward"], metrics["dropped_episodes"]) == (pay, 4)


@pytest.mark.parametrize(
    ("factory", "task"), [(Corridor, {"length": 9}), (Lock, {"code": "b"}), (Lock, {"code": "aaaa"})]
)
def test_an_environment_that_reports_success_gets_a_true_zero(factory, task):
    assert episode_metrics(played(factory, [task]))["success_rate"] == 0


def test_an_environment_that_has_reported_one_win_has_lost_its_other_episodes(tmp_path):
    class Terse(Silent):
        def step(self, action):
            return TimeStep("Won.", [], 2, True, False, True) if self.pay == 2 else super().step(action)

    trainer = make_quick_trainer(tmp_path, {"environment_factory": Terse})
    rates = [trainer.evaluate(Dataset.from_dict({"pay": pay})).get("eval_success_rate") for pay in ([1], [1, 2], [1])]
    assert rates == [None, 0.5, 0]


def test_a_silent_environment_of_a_mix_is_not_counted_as_failing():
    tasks = [{"environment": "lock", "code": "a"}, {"environment": "silent", "pay": 1}]
    assert episode_metrics(played({"lock": Lock, "silent": Silent}, tasks))["success_rate"] == 1


def test_a_crashed_episode_is_not_solved_and_has_no_reward():
    def fussy(episodes):
        return [1 / (episode.index % 2) for episode in episodes]

    metrics = episode_metrics(played(Silent, judges=fussy, success_reward=1), assigned=4)
    assert [metrics[name] for name in ("success_rate", "ended/success", "reward")] == [0.5, 0.5, 1]


@pytest.mark.parametrize("method", METHODS)
def test_an_unscored_episode_is_in_no_baseline_and_gets_no_advantage(method):
    episodes = played(Silent, judges=giving(None, 1.0, 3.0, 0.0), success_reward=2)
    assert advantages(episodes, method) == [0, *advantages(episodes[1:], method)]
    assert any(advantages(episodes, method))
    metrics = episode_metrics(episodes)
    assert [metrics[name] for name in ("reward", "success_rate", "unscored_episodes")] == [4 / 3, 1 / 4, 1]


def test_a_score_that_one_of_two_judges_leaves_out_is_neither_a_gain_nor_a_loss():
    episodes = played(Silent, judges=[giving(None, 1, 2, 3), giving(1, 1, 1, 1)], weights=[2, 1])
    assert [one.total_reward for one in episodes] == [1, 3, 5, 7]
    assert advantages(episodes, "grpo") == [0, -2, 0, 2]


def test_a_task_to_which_no_judge_applies_keeps_the_rewards_of_its_environment():
    nothing = giving(None, None, None, None)
    assert episode_metrics(played(Silent, [{"pay": 1}, {"pay": 0}], judges=nothing))["reward"] == 0.5
    assert "reward" not in episode_metrics(played(Silent, judges=nothing))


def test_ppo_whitens_and_learns_values_without_the_unscored(tmp_path):
    def judge(episodes):
        return [None if episode.group == 0 else 5.0 + episode.group % 2 for episode in episodes]

    parts = {"environment_factory": Silent, "reward_funcs": judge}
    make_ppo_trainer(tmp_path, parts, tasks_per_rollout=3).train()
    assert list(saved_rows(tmp_path)["advantage"]) == pytest.approx([0, 1, -1])


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor])
def test_rounding_decides_neither_success_nor_credit(kind):
    judges = [giving(*map(kind, scores)) for scores in ([0.7, 1, 1, 1], [0.2, 0, 0, 0], [0.1, 0, 0, 0])]
    episodes = played(Silent, judges=judges, success_reward=1)
    assert len({one.total_reward for one in episodes}) == 2 and all(one.success for one in episodes)
    for method in METHODS:
        assert advantages(episodes, method, scale_rewards="group") == [0] * 4, method
    assert not any(one.success for one in played(Silent, judges=giving(*[0.99999] * 4), success_reward=1))


def test_dynamic_sampling_sees_through_rounding_and_missing_scores(tmp_path):
    judges = [giving(0.1, 0.3, None, 0.3), giving(0.2, 0.0, None, 0.0)]
    settings = dict(dynamic_sampling=True, max_sampling_rounds=2)
    trainer = make_quick_trainer(tmp_path, {"environment_factory": Silent, "reward_funcs": judges}, **settings)
    trainer.train()
    assert trainer.state.log_history[0]["dynamic_sampling/replaced_groups"] == 2
    assert set(load_rollouts(tmp_path)["advantage"]) == {0}


def test_a_key_in_the_source_of_a_judge_or_an_environment_is_in_no_traceback(caplog):
    def ask(api_key):
        raise KeyError("no such model")

    class Asking(Silent):
        def step(self, action):
            try:
                return super().step(action) if self.pay else ask(api_key="sk-MADE-UP")
            except KeyError as error:
                raise ExceptionGroup("all failed", [error]) from None

    def judge(episodes):
        return [episode.index or ask(api_key="sk-MADE-UP") for episode in episodes]

    assert len(played(Asking, [{"pay": 0}, {"pay": 1}], judges=judge)) == 3
    assert "MADE-UP" not in caplog.text
    assert all(text in caplog.text for text in (f'{__file__}", line', "in judge", "in step", "no such model"))


@pytest.mark.parametrize("is_async", [False, True])
def test_exit_in_a_judge_is_its_failure(is_async, caplog):
    def plain(episodes):
        return [episode.index or sys.exit(0) for episode in episodes]

    async def awaited(episodes):
        return plain(episodes)

    assert len(played(Silent, judges=awaited if is_async else plain)) == 3
    assert "raised SystemExit" in caplog.text


@pytest.mark.parametrize("answer", [dict.fromkeys(range(4), 1), {1, 2, 3, 4}, "1234", b"1234", ["1"] * 4, None])
def test_a_wrong_kind_of_answer_is_refused_by_name(answer):
    def careless(episodes):
        return answer

    with pytest.raises(ValueError, match=f"careless returned the {type(answer).__name__}"):
        played(Silent, judges=careless)


def test_a_sampler_is_told_of_groups_that_crashed(tmp_path):
    seen = []

    def sampler(tasks, results, count, rng):
        seen[:] = results
        return [0, 1]

    parts = dict(environment_factory=Treacherous, train_dataset=troubled_tasks(None, "reset"), task_sampler=sampler)
    make_quick_trainer(tmp_path, parts, max_rollouts=2).train()
    assert (seen[1].row, seen[1].episodes, seen[1].successes, seen[1].reward) == (1, 4, 0, None)


def test_a_run_without_success_says_unknown_everywhere(tmp_path, capsys):
    trainer = make_quick_trainer(tmp_path, {"environment_factory": Silent, "reward_funcs": giving(*[0] * 8)})
    results = train_and_report(trainer, Dataset.from_dict({"pay": [2]}))
    assert [results[name] for name in ("success_before", "success_after", "reward_after")] == [None, None, 2]
    assert "rollout 1/1  success unknown" in capsys.readouterr().out
    assert "success_rate" not in (tmp_path / "progress.jsonl").read_text()


def test_a_sampler_that_needs_success_says_so(tmp_path):
    parts = {"environment_factory": Silent, "task_sampler": HalfSolvedSampler(), "reward_funcs": giving(1, 2, 3, 4)}
    with pytest.warns(match="`HalfSolvedSampler` goes by success"):
        make_quick_trainer(tmp_path, parts, max_rollouts=2).train()


def test_a_recipe_counts_crashed_episodes_as_not_solved(tmp_path, capsys):
    class Brittle(Corridor):
        def step(self, action):
            return super().step("go right") if self.length == 1 else 1 / 0

    tasks = corridor_tasks([1, 9, 1, 9, 1]).add_column("task_type", list("aabcb"))
    parts = {"environment_factory": Brittle, "train_dataset": corridor_tasks([1])}
    results = train_and_report(make_quick_trainer(tmp_path, parts), tasks)
    assert [results[f"success_{stage}"] for stage in ("random", "before", "after")] == [0.6] * 3
    assert results["success_after_by_type"] == {"test": {"a": 0.5, "b": 1, "c": 0}}
    assert results["dropped_episodes_after"] == 2 and "2 episodes crashed" in capsys.readouterr().out

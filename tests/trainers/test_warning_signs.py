from dataclasses import replace

import pytest

from tests.tiny import make_quick_trainer, make_ricol_trainer, make_trainer, saved_rows, tiny_model
from tests.worlds import Corridor, corridor_tasks
from trl_agents.objectives.hindsight import Hindsight
from trl_agents.trainers.run import warning_signs


@pytest.fixture
def warnings(caplog):
    return lambda: [record.message for record in caplog.records if record.name.startswith("trl_agents")]


def paying(reward):
    class Flat(Corridor):
        def step(self, action):
            return replace(super().step(action), reward=reward, terminated=True)

    return {"environment_factory": Flat}


def test_a_healthy_run_gets_none(tmp_path, warnings):
    make_trainer(tmp_path, max_rollouts=4, num_generations=16).train()
    assert warnings() == []


def test_replies_that_do_not_parse_are_shown_after_the_first_rollout(tmp_path, warnings):
    make_trainer(tmp_path, {"action_parser": None}, action_mode="generate").train()
    text, _no_reward = warnings()
    assert "32 of a rollout's 32 replies were not well formed" in text and "raise `max_completion_length` (6)" in text
    assert repr(saved_rows(tmp_path)[0]["completion"]) in text


def test_actions_that_are_never_admissible_are_shown(tmp_path, warnings):
    make_trainer(tmp_path, {"action_parser": lambda *_: "fly"}, action_mode="generate").train()
    text, _no_reward = warnings()
    assert "actions were not admissible" in text and "'go right'" in text


@pytest.mark.parametrize(
    ("settings", "episodes"),
    [(dict(max_rollouts=5), 24), (dict(num_generations=32), 64), (dict(max_rollouts=2), 16)],
)
def test_no_reward_is_warned_of_once_it_is_more_than_bad_luck(tmp_path, warnings, settings, episodes):
    make_quick_trainer(tmp_path, {"train_dataset": corridor_tasks([9])}, **settings).train()
    (text,) = warnings()
    assert text.startswith(f"In the last {episodes} episodes, none succeeded or had a positive reward")
    assert "`max_episode_steps` (4)" in text and "A sample reply: 'go" in text


def test_one_rollout_without_reward_is_bad_luck(tmp_path, warnings):
    settings = dict(tasks_per_rollout=1, num_generations=16, shuffle_dataset=False, max_rollouts=3)
    make_quick_trainer(
        tmp_path, {"train_dataset": corridor_tasks([9, 1, 9]), "eval_dataset": None}, **settings
    ).train()
    assert warnings() == []


@pytest.mark.parametrize("method", ["shadow", "grpo"])
def test_a_reward_that_tells_no_episodes_apart_is_warned_of(tmp_path, warnings, method):
    make_quick_trainer(tmp_path, paying(1.0), max_rollouts=3, credit_method=method).train()
    (text,) = warnings()
    assert "every advantage from rewards was zero" in text and "raise `temperature`" in text


def test_feedback_that_moves_nothing_is_warned_of(tmp_path, warnings, monkeypatch):
    monkeypatch.setattr(Hindsight, "_with_feedback", lambda _, __, step, ___: step.decision.response.query)
    make_ricol_trainer(tmp_path, lambda requests: ["Hm."] * len(requests), paying(1.0), max_rollouts=3).train()
    (text,) = warnings()
    assert "the feedback hardly moved the policy" in text


def test_a_disk_that_cannot_hold_the_model_is_warned_of_at_the_start(tmp_path, warnings, monkeypatch):
    monkeypatch.setattr(warning_signs, "free_gigabytes", lambda _: 1e-5)
    make_quick_trainer(tmp_path).train()
    assert "Saving takes about" in warnings()[0]


def test_penalties_alone_are_no_reward_and_an_expert_needs_none(tmp_path, warnings):
    def critic(requests):
        return ["Go right."] * len(requests)

    critic.uses_expert = True
    make_ricol_trainer(
        tmp_path / "a", critic, paying(0.0) | {"train_dataset": corridor_tasks([9])}, max_rollouts=3
    ).train()
    assert not any("none succeeded" in text for text in warnings())
    make_quick_trainer(tmp_path / "b", paying(-0.01) | {"train_dataset": corridor_tasks([9])}, max_rollouts=3).train()
    assert "none succeeded" in warnings()[-1]


def test_an_endless_warmup_and_prompts_past_the_context_are_warned_of(tmp_path, warnings):
    make_trainer(tmp_path, {"model": tiny_model(max_position_embeddings=32)}, warmup_steps=5000).train()
    warmup, context = warnings()
    assert "is 5000, but the run has at most 4 steps" in warmup and "but the model knows 32" in context


def test_shortened_prompts_are_counted(tmp_path):
    trainer = make_trainer(tmp_path, max_prompt_length=150)
    trainer.train()
    rows = saved_rows(tmp_path)
    later = [row for row in rows if row["step"]]
    assert all("Earlier" not in row["prompt"] and "Goal: walk" in row["prompt"] for row in later)
    assert trainer.state.log_history[0]["prompts/shortened_rate"] == pytest.approx(len(later) / len(rows))

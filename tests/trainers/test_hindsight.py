"""A critic beside rewards, and a critic for agents that write their replies."""

import pytest
import torch

from tests.tiny import (
    PLAIN_SGD,
    assert_same_change,
    make_ricol_trainer,
    make_trainer,
    patchy_critic,
    saved_rows,
    tiny_model,
    weight_change,
    weights,
)
from tests.vllm_stand_in import served_trainer
from tests.worlds import Corridor, GuidedCorridor, corridor_tasks
from trl_agents import RICOLTrainer, TimeStep
from trl_agents.objectives.hindsight import Hindsight
from trl_agents.reflection import ScriptedCritic
from trl_agents.report import view

ONE_UPDATE = PLAIN_SGD | dict(updates_per_rollout=1, learning_rate=1.0)


@pytest.mark.parametrize(("mode", "own"), [("choose", {"target": "product"}), ("generate", {})])
def test_a_joint_update_is_shadows_plus_ricols(tmp_path, mode, own):
    settings = ONE_UPDATE | dict(action_mode=mode)
    shadow = weight_change(make_trainer(tmp_path / "shadow", **settings))
    ricol = weight_change(make_ricol_trainer(tmp_path / "ricol", patchy_critic, **settings, **own))
    joint = make_trainer(tmp_path / "joint", {"critic": patchy_critic}, hindsight_weight=100.0, **settings, **own)
    assert_same_change(weight_change(joint) - shadow, 100 * ricol)
    assert {"advantage", "feedback"} <= set(saved_rows(tmp_path / "joint").column_names)
    assert "HINT" in view(tmp_path / "joint").html


def test_a_tokens_advantage_is_what_the_feedback_adds_to_its_log_probability(tmp_path, monkeypatch):
    steps, prepare = [], Hindsight.prepare
    monkeypatch.setattr(Hindsight, "prepare", lambda self, r: steps.extend(r.steps) or prepare(self, r))
    trainer = make_ricol_trainer(tmp_path, patchy_critic, action_mode="generate", **ONE_UPDATE)
    change, model, losses = weight_change(trainer), tiny_model(), []

    def logps(prompt, reply):
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return (logits / 0.8).log_softmax(-1)[range(len(reply)), reply]

    for step, row in zip(steps, saved_rows(tmp_path), strict=True):
        if row["feedback"]:
            query = step.decision.response.query
            plain = logps(query.prompt, *query.replies)
            informed = logps(
                trainer.player.mode.prompter.with_feedback(step.situation, row["feedback"]).ids, *query.replies
            )
            assert row["token_advantages"] == pytest.approx((informed - plain).tolist(), abs=1e-4)
            losses.append(-(informed - plain).detach() * plain)
    torch.cat(losses).mean().backward()
    assert_same_change(change, -torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert not torch.equal(weights(trainer.model), weights(model))


def test_ricol_can_use_vllm_and_an_environment_that_lists_no_actions(tmp_path):
    class Open(Corridor):
        def _look(self, **outcome):
            return TimeStep(f"room {self.position}", free_form=True, **outcome)

    options = {"critic": patchy_critic, "environment_factory": Open, "action_parser": lambda *_: "go right"}
    trainer = served_trainer(tmp_path, options, trainer_class=RICOLTrainer)
    assert weight_change(trainer).any() and trainer.state.log_history[0]["feedback/token_shift"] > 0


def test_hindsight_teaches_while_no_episode_succeeds(tmp_path):
    options = {"environment_factory": GuidedCorridor, "train_dataset": corridor_tasks([9])}
    assert not weight_change(make_trainer(tmp_path / "shadow", options, **ONE_UPDATE)).any()
    joint = make_trainer(tmp_path / "joint", options | {"critic": ScriptedCritic()}, **ONE_UPDATE)
    assert weight_change(joint).any() and joint.uses_expert
    joint.save_model()
    assert "drew on the environment's expert" in (tmp_path / "joint/README.md").read_text()


@pytest.mark.parametrize("scope", ["failed_groups", "failed_episodes"])
def test_the_critic_is_asked_only_where_it_is_needed(tmp_path, scope):
    asked = []
    options = {
        "critic": lambda some: asked.extend(some) or ["HINT"] * len(some),
        "train_dataset": corridor_tasks([1, 9]),
    }
    make_trainer(tmp_path, options, critic_scope=scope, num_generations=8, max_episode_steps=2).train()
    rows = saved_rows(tmp_path)
    solved = {row["group"] for row in rows if row["success"]}
    wanted = [not (row["group"] in solved if scope == "failed_groups" else row["success"]) for row in rows]
    assert [bool(text) for text in rows["feedback"]] == wanted and 0 < sum(wanted) == len(asked) < len(rows)
    assert any(row["group"] in solved and not row["success"] for row in rows)


def test_a_budget_bounds_the_requests_and_a_rollout_may_have_none(tmp_path):
    def requests(name, lengths, **settings):
        options = {"critic": lambda some: ["HINT"] * len(some), "train_dataset": corridor_tasks(lengths)}
        trainer = make_trainer(tmp_path / name, options, num_generations=8, **settings)
        trainer.train()
        return trainer.state.log_history[0]["feedback/requests"]

    assert requests("budget", [9], max_critic_steps=5) == 5
    assert requests("solved", [1], critic_scope="failed_groups") == 0


@pytest.mark.parametrize("setting", [{"hindsight_weight": 2.0}, {"critic_scope": "failed_groups"}, {"alpha": 2.0}])
def test_a_critics_settings_need_a_critic(tmp_path, setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}`.*needs the trainer's `critic`"):
        make_trainer(tmp_path, **setting)

import math
from dataclasses import replace

import pytest
import torch

from tests.tiny import SHORT, make_quick_trainer, weights
from tests.worlds import Corridor
from trl_agents import Agent

SETTINGS = dict(max_rollouts=3, save_strategy="steps", save_steps=1, updates_per_rollout=1, learning_rate=1e-3)


def spoil(trainer, source, value):
    """From the second rollout on."""

    def late():
        return trainer.state.global_step >= 1

    if source == "reward":
        step = Corridor.step
        return "step", lambda self, action: replace(step(self, action), **({"reward": value} if late() else {}))
    parameter = trainer.model.model.layers[0].mlp.up_proj.weight
    if source == "gradient":
        parameter.register_hook(lambda gradient: gradient + value if late() else gradient)
    elif source == "optimizer":
        trainer.create_optimizer().register_step_post_hook(lambda *_: late() and parameter.data.fill_(value))
    else:
        terms = trainer.objectives[0].loss
        trainer.objectives[0].loss = lambda *args: {k: v + value * 1 if late() else v for k, v in terms(*args).items()}
    return "step", Corridor.step


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("reward", r"Corridor.step, on task 'task-\d', returned the reward (nan|inf)"),
        ("loss", r"The loss is (nan|inf) at step 2 \(policy_loss (nan|inf)"),
        ("gradient", "The gradient of model.layers.0.mlp.up_proj.weight is not finite at step 2"),
        ("optimizer", "left model.layers.0.mlp.up_proj.weight not finite at step 2"),
    ],
)
def test_the_run_stops_with_the_source_and_can_be_resumed(tmp_path, monkeypatch, source, message, value):
    trainer = make_quick_trainer(tmp_path, entropy_coef=0.1, save_total_limit=1, **SETTINGS)
    with monkeypatch.context() as patch, pytest.raises((ValueError, FloatingPointError), match=message):
        patch.setattr(Corridor, *spoil(trainer, source, value))
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert torch.isfinite(weights(Agent.from_pretrained(tmp_path / "checkpoint-1", **SHORT).model)).all()
    assert make_quick_trainer(tmp_path, **SETTINGS).train(resume_from_checkpoint=True).global_step == 3


def test_a_gradient_whose_norm_would_overflow_is_not_clipped_to_nothing(tmp_path, monkeypatch):
    step = Corridor.step
    monkeypatch.setattr(Corridor, "step", lambda *args: replace(seen := step(*args), reward=seen.reward * 1e25))
    with pytest.raises(FloatingPointError, match="or its norm is not"):
        make_quick_trainer(tmp_path).train()

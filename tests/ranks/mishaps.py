"""Runs that something befalls: `python -m tests.ranks.mishaps MODEL CASE MISHAP FOLDER [MISHAP FOLDER]`."""

import os
import signal
import sys
from pathlib import Path

import torch
from transformers import Trainer

from tests.ranks.cases import build, whole_weights
from tests.worlds import Corridor
from trl_agents.recipes import short_errors

# Adam and a decaying rate, so that a resumed run needs more than the weights.
SETTINGS = dict(
    optim="adamw_torch", learning_rate=1e-3, lr_scheduler_type="linear", max_rollouts=4, save_total_limit=1
)
SETTINGS |= dict(save_strategy="steps", save_steps=2, resume_from_checkpoint=True)
RANK = int(os.environ.get("RANK", 0))


def before(owner, name, mishap):
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        mishap()
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def die_if(condition, number=signal.SIGKILL):
    if condition and int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK:
        os.kill(os.getpid(), number)


def spoil_gradient(trainer):
    def spoil(_module, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    if RANK == 1 and trainer.state.global_step == 3:
        trainer.model.model.layers[0].mlp.register_forward_hook(spoil)


def fail():
    if RANK == 1:
        raise ValueError("the second rank is unwell")


def main(mishap, folder, model, case):
    trainer = build(Path(folder), case, model, **SETTINGS, bf16=mishap.endswith("bf16"))
    if mishap == "killed-in-a-rollout":
        before(Corridor, "step", lambda: die_if(trainer.progress.rollouts == 1))
    elif mishap == "killed-while-saving":
        before(Trainer, "_save_rng_state", lambda: die_if(trainer.progress.rollouts == 3))
    elif mishap == "sigterm-in-a-rollout":
        before(Corridor, "step", lambda: die_if(trainer.progress.rollouts == 3, signal.SIGTERM))
        trainer.args.save_strategy = "no"
    elif mishap == "sigterm-in-an-update":
        before(trainer.objectives[0], "loss", lambda: die_if(trainer.state.global_step == 4, signal.SIGTERM))
    elif mishap.startswith("nan-gradient"):
        before(trainer.objectives[0], "loss", lambda: spoil_gradient(trainer))
    elif mishap == "error":
        trainer.args.save_strategy = "no"
        before(trainer.objectives[0], "reflect", lambda: trainer.state.global_step and fail())
    trainer.train()
    weights = whole_weights(trainer)
    if RANK == 0:
        torch.save(weights, Path(folder, "weights.pt"))


if __name__ == "__main__":
    model, case, *runs = sys.argv[1:]
    with short_errors():
        for mishap, folder in zip(runs[::2], runs[1::2], strict=True):
            main(mishap, folder, model, case)

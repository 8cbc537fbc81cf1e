"""Every trainer on the simulated device: `python -m tests.second_device_runs FOLDER` writes what each run showed."""

import json
import sys
import traceback
from pathlib import Path

import torch
from peft import LoraConfig

from tests import tiny
from tests.second_device import DEVICE, training_on_it

SMALL = dict(layers=1, tasks_per_rollout=2, max_episode_steps=2, updates_per_rollout=1)
WRITING = dict(action_mode="generate", max_completion_length=2)


def shadow_choosing(folder):
    """Its whole prompts make a tree of several blocks."""
    return tiny.make_trainer(folder, beta=0.1, num_iterations=2, num_generations=2, **SMALL)


def shadow_writing_with_lora(folder):
    options = tiny.SHORT | {"peft_config": LoraConfig(task_type="CAUSAL_LM")}
    return tiny.make_trainer(folder, options, beta=0.1, entropy_coef=0.1, **SMALL, **WRITING)


def ricol(folder):
    return tiny.make_ricol_trainer(folder, tiny.patchy_critic, tiny.SHORT, **SMALL)


def ppo(folder):
    return tiny.make_ppo_trainer(folder, tiny.SHORT, **SMALL)


def imitation(folder):
    return tiny.make_imitation_trainer(folder, None, tiny.SHORT, **SMALL)


def misplaced_tensor(folder):
    """A planted mistake, which the device has to catch."""
    trainer = tiny.make_trainer(folder, tiny.SHORT, **SMALL)
    trainer.objectives[0].loss = lambda batch: (batch.logps * torch.ones(len(batch.logps))).sum()
    return trainer


def run(make_trainer, folder):
    trainer = make_trainer(folder)
    before = tiny.weights(trainer.model).cpu()
    trainer.train()
    trainer.evaluate()
    return {
        "on the device": all(weight.device == DEVICE for weight in trainer.model.parameters()),
        "learnt": not torch.equal(before, tiny.weights(trainer.model).cpu()),
        "shortcuts": all(trainer.player.runner.shortcuts),
    }


def main(folder):
    outcomes = {}
    for make_trainer in (shadow_choosing, shadow_writing_with_lora, ricol, ppo, imitation, misplaced_tensor):
        try:
            with training_on_it():
                outcomes[make_trainer.__name__] = run(make_trainer, folder / make_trainer.__name__)
        except Exception:
            outcomes[make_trainer.__name__] = traceback.format_exc()
    (folder / "outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

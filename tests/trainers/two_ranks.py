"""Run once for each rank by the test that compares two ranks with one."""

import sys
from pathlib import Path

import torch
from peft import LoraConfig

from tests.tiny import PLAIN_SGD, make_ricol_trainer, make_trainer, patchy_critic, weight_change
from tests.worlds import corridor_tasks

# Nine episodes do not divide between two ranks, and one evaluation task leaves a rank with nothing to play.
CASES = {
    "choose": dict(action_mode="choose", updates_per_rollout=2),
    "generate": dict(action_mode="generate", updates_per_rollout=2),
    "lora-with-idle-rank": dict(action_mode="generate", samples_per_update=1, max_steps=3),
    "ricol": dict(updates_per_rollout=2, learning_rate=1.0),
}


def train_case(folder, case):
    lora = LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM") if "lora" in case else None
    settings = dict(tasks_per_rollout=3, num_generations=3, per_device_train_batch_size=2)
    options = {"peft_config": lora, "eval_dataset": corridor_tasks([2])}
    settings |= PLAIN_SGD | CASES[case]
    if case == "ricol":
        trainer = make_ricol_trainer(folder / case, patchy_critic, options, **settings)
    else:
        trainer = make_trainer(folder / case, options, beta=0.5, entropy_coef=0.1, **settings)
    change = weight_change(trainer)
    logged = trainer.state.log_history[1] | trainer.evaluate()
    return change, {
        name: logged.get(name, 0) for name in ("loss", "kl", "entropy", "eval_score", "eval_episode_length")
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for case in CASES:
        result = train_case(folder, case)
        assert torch.distributed.get_world_size() == 2
        if torch.distributed.get_rank() == 1:
            torch.save(result, folder / case / "result.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

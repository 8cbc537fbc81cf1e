"""Hindsight for an agent that writes its replies: alone, beside rewards, and rewards alone.

The critic draws on the environment's expert. All three start from one warm start, which teaches only the format.
"""

import argparse
import tempfile
from pathlib import Path

from small_task_learning import GENERATE, MODEL
from small_tasks import Password, tasks
from transformers import PrinterCallback

from trl_agents import RICOLTrainer, ShadowConfig, ShadowTrainer, collect_episodes
from trl_agents._utils.files import write_json
from trl_agents.recipes import warm_start
from trl_agents.reflection import ScriptedCritic

ARMS = {
    "rewards": (ShadowTrainer, {}, {}),
    "hindsight": (RICOLTrainer, {"critic": ScriptedCritic()}, {}),
    "both": (ShadowTrainer, {"critic": ScriptedCritic()}, {"hindsight_weight": 0.1}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument("--rollouts", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--bf16", action="store_true")
    options, results = parser.parse_args(), {}
    common = GENERATE | dict(seed=options.seed, bf16=options.bf16, max_rollouts=options.rollouts, temperature=1.0)
    common |= dict(disable_tqdm=True, save_strategy="no", logging_steps=2)
    with tempfile.TemporaryDirectory() as folder:
        shown = collect_episodes("random", Password, tasks("train").select(range(96)), seed=options.seed)
        settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=3e-4)
        model = warm_start(MODEL, ShadowConfig(folder, **common), lambda: shown, **settings)
        for name, (trainer_class, parts, own) in ARMS.items():
            config = trainer_class.config_class(f"{folder}/{name}", **common, **own)
            trainer = trainer_class(
                model, config, tasks("train"), tasks("test"), environment_factory=Password, **parts
            )
            trainer.remove_callback(PrinterCallback)
            if not results:
                results["before"] = trainer.evaluate()["eval_success_rate"]
            trainer.train()
            lines, after = [line for line in trainer.state.log_history if "success_rate" in line], trainer.evaluate()
            results[name] = {
                "success": after["eval_success_rate"],
                "malformed": after["eval_malformed_rate"],
                "environment_steps": sum(line["environment_steps"] for line in lines),
                "training_success": [round(line["success_rate"], 3) for line in lines],
            }
            print(name, results[name], flush=True)
    write_json(options.results / f"small_tasks/password-hindsight-{options.seed}.json", results)


if __name__ == "__main__":
    main()

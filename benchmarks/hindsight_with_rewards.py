"""SHADOW and RICOL in one update, against each alone, with a critic that is right 70% of the time.

The critic draws on the environment's expert. Runs that are in `--results` already are kept.
"""

import argparse
import random
import runpy
import tempfile
import time
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import Any

from common import BABYAI, MODEL, PROJECT
from records import add_record, find_records
from transformers import PrinterCallback, TrainerCallback

from trl_agents import RICOLTrainer, ShadowTrainer
from trl_agents.reflection import ScriptedCritic

TUNING_SEED = 100


class ShuffledCritic(ScriptedCritic):
    """The control: the same feedback, dealt out to the wrong steps."""

    def __call__(self, requests):
        return random.Random(requests[0].seed).sample(super().__call__(requests), len(requests))


class Checkpoints(TrainerCallback):
    """Evaluates before a further rollout would pass each mark, in environment steps, and stops at the last."""

    def __init__(self, marks: list[float]) -> None:
        self.marks, self.steps, self.last, self.results = marks, 0, 0, []

    def on_log(self, args, state, control, logs, **_):
        if "environment_steps" in logs:
            self.last = int(logs["environment_steps"])
            self.steps += self.last

    def on_step_end(self, args, state, control, **_):
        if state.global_step % args.updates_per_rollout == 0 and self.steps + self.last > self.marks[0]:
            self.marks.pop(0)
            control.should_evaluate, control.should_training_stop = True, not self.marks

    def on_evaluate(self, args, state, control, metrics, **_):
        self.results.append({"steps": self.steps, "success": metrics["eval_success_rate"]})


def run(options: argparse.Namespace, name: str, seed: int, **changes: Any) -> dict[str, Any]:
    """Every rollout has 16 episodes. The other settings are those of the recipes' CPU presets."""
    tuning = seed == TUNING_SEED
    key = dict(method=name, settings=changes, seed=seed)
    if not find_records(options.results, **key):
        trainer_class, group = (RICOLTrainer, 1) if name == "ricol" else (ShadowTrainer, 4)
        preset = runpy.run_path(str(PROJECT / f"recipes/{trainer_class.method.name.lower()}_babyai.py"))["CPU"]
        settings = {f.name: preset[f.name] for f in fields(trainer_class.config_class) if f.name in preset}
        settings |= dict(tasks_per_rollout=16 // group, num_generations=group, updates_per_rollout=2, seed=seed)
        settings |= dict(max_rollouts=1000, logging_steps=1, save_strategy="no", disable_tqdm=True, bf16=options.bf16)
        critic = (ShuffledCritic if name == "shuffled" else ScriptedCritic)(accuracy=0.7)
        # The control is for what hindsight gains early on.
        marks = {"third": options.steps / 3} | ({} if name == "shuffled" else {"end": options.steps})
        tracker, start = Checkpoints(list(marks.values())), time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_class(
                MODEL,
                trainer_class.config_class(**settings | changes | {"output_dir": folder}),
                BABYAI.tasks("train"),
                BABYAI.tasks("validation" if tuning else "test").select(range(options.eval_tasks)),
                environment_factory=BABYAI,
                callbacks=[tracker],
                **({} if name == "shadow" else {"critic": critic}),
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        seconds = round(time.process_time() - start)
        add_record(options.results, key | dict(zip(marks, tracker.results, strict=True)) | {"cpu_seconds": seconds})
    result = find_records(options.results, **key)[0]
    print(result, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks/hindsight_with_rewards.jsonl"))
    parser.add_argument("--steps", type=int, default=3000, help="environment steps for each run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--eval_tasks", type=int, default=64)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()

    def best(name: str, *candidates: dict[str, float]) -> dict[str, float]:
        """Each method gets two trials, on the validation tasks."""
        results = [run(options, name, TUNING_SEED, **changes) for changes in candidates]
        scores = [result["third"]["success"] + result["end"]["success"] for result in results]
        return candidates[scores.index(max(scores))]

    arms = {name: best(name, {"learning_rate": 3e-5}, {"learning_rate": 6e-5}) for name in ("shadow", "ricol")}
    arms["joint"] = arms["shuffled"] = best("joint", *(arms["ricol"] | {"hindsight_weight": w} for w in (3, 30)))
    by_seed = [{name: run(options, name, seed, **arms[name]) for name in arms} for seed in options.seeds]
    for name, changes in arms.items():
        for mark in ("third", "end")[: 1 if name == "shuffled" else 2]:
            results = [runs[name][mark] for runs in by_seed]
            print(
                f"{name} {changes}, after {fmean(one['steps'] for one in results):.0f} steps: "
                f"{fmean(one['success'] for one in results):.2f}, by seed {[round(r['success'], 2) for r in results]}"
            )


if __name__ == "__main__":
    main()

"""The SHADOW paper's comparison on pocket WebShop: each method gets the same tuning, and then fresh seeds.

python benchmarks/pocket_webshop.py --data_dir FOLDER

Each run adds a line to `--results`. Runs that are there already are kept, so it can be stopped and started again.
"""

import argparse
import runpy
import tempfile
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from records import Record, add_record, find_records
from transformers import PrinterCallback

from trl_agents import PPOTrainer, ShadowConfig, ShadowTrainer
from trl_agents.envs import WebShop
from trl_agents.evaluation.intervals import mean_interval
from trl_agents.pocket import pocket_model, webshop_prompt
from trl_agents.recipes import take_tasks
from trl_agents.storage.progress import PROGRESS_FILE, read_progress

PROJECT = Path(__file__).parents[1]
METHODS = {
    "SHADOW": {},
    "GiGPO": dict(credit_method="gigpo"),
    "GRPO": dict(credit_method="grpo", scale_rewards="group"),
    "HGPO": dict(credit_method="hgpo"),
    "GraphGPO": dict(credit_method="graphgpo"),
    "CRBC": dict(credit_method="crbc", scale_rewards="group"),
    "RLOO": dict(credit_method="rloo"),
    "PPO": {},
    "SHADOW without DIS": dict(separate_states=False),
    "SHADOW without DCA": dict(dca_weight=0.0),
    "SHADOW without GAE": dict(gae_lambda=1.0),
}
RATES = (3e-4, 1e-3, 3e-3)
TUNING_SEED = 100


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        preset = runpy.run_path(str(PROJECT / "recipes/shadow_webshop.py"))["POCKET"]
        self.preset = {field.name: preset[field.name] for field in fields(ShadowConfig) if field.name in preset}

    @cached_property
    def shop(self) -> tuple[WebShop, Any, Any]:
        """The suite, the training tasks and the held-out ones."""
        suite = WebShop(self.options.data_dir)
        return suite, suite.tasks("train"), take_tasks(suite.tasks("test"), self.options.eval_tasks)

    def tuned_rate(self, method: str) -> float:
        """The one with the best mean success on the training tasks, under a seed that is not reported."""
        return max(RATES, key=lambda rate: fmean(self.run(method, rate, TUNING_SEED)["curve"]))

    def run(self, method: str, rate: float, seed: int) -> Record:
        name = dict(method=method, rate=rate, seed=seed)
        if not find_records(self.options.results, **name):
            with tempfile.TemporaryDirectory() as folder:
                add_record(self.options.results, name | self._train(folder, method, rate, seed))
        return find_records(self.options.results, **name)[0]

    def _train(self, folder: str, method: str, rate: float, seed: int) -> Record:
        suite, training, held_out = self.shop
        settings = self.preset | METHODS[method]
        settings |= dict(output_dir=folder, seed=seed, learning_rate=rate, lr_scheduler_type="constant")
        settings |= dict(max_rollouts=self.options.rollouts, environment_workers=0)
        settings |= dict(save_rollouts=False, save_strategy="no", disable_tqdm=True)
        if method == "PPO":
            # PPO keeps its own lambda, has no K, and gets a task for each episode.
            del settings["gae_lambda"], settings["dca_weight"]
            settings["tasks_per_rollout"] *= settings["num_generations"]
            settings["num_generations"] = 1
        trainer_class = PPOTrainer if method == "PPO" else ShadowTrainer
        model, tokenizer = pocket_model(webshop_prompt.words, seed)
        trainer = trainer_class(
            model,
            trainer_class.config_class(**settings),
            training,
            environment_factory=suite,
            processing_class=tokenizer,
            prompt_builder=webshop_prompt,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        _, rollouts = read_progress(Path(folder, PROGRESS_FILE))
        return {
            "held_out": None if seed == TUNING_SEED else trainer.evaluate(held_out)["eval_success_rate"],
            "environment_steps": rollouts[-1]["environment_steps"],
            "curve": [rollout["success_rate"] for rollout in rollouts],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir")
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks/pocket_webshop.jsonl"))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--rollouts", type=int, default=25)
    parser.add_argument("--eval_tasks", type=int, help="fewer, for a quick look")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    options = parser.parse_args()
    comparison = Comparison(options)
    print("| method | rate | held-out success (95% interval) |\n| --- | --- | --- |")
    for method in options.methods:
        rate = comparison.tuned_rate(method)
        successes = [comparison.run(method, rate, seed)["held_out"] for seed in range(1, options.seeds + 1)]
        print(f"| {method} | {rate:g} | {mean_interval(successes, 0, 1):.2f} |", flush=True)


if __name__ == "__main__":
    main()

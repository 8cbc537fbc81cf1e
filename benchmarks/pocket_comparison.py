"""The SHADOW paper's comparison on pocket WebShop: each method gets the same tuning, and then fresh seeds.

python benchmarks/pocket_comparison.py --data_dir FOLDER

Runs that are in `--results` already are kept, so it can be stopped and started again.
"""

import argparse
import runpy
import shutil
import tempfile
from dataclasses import fields
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import PrinterCallback

from trl_agents import PPOTrainer, ShadowConfig, ShadowTrainer
from trl_agents._utils.files import write_json
from trl_agents.envs import WebShop
from trl_agents.pocket import pocket_model, webshop_prompt
from trl_agents.recipes import take_tasks
from trl_agents.report import report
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
        self.suite = WebShop(options.data_dir)
        self.tasks = cache(self.suite.tasks)
        preset = runpy.run_path(str(PROJECT / "recipes/shadow_webshop.py"))["POCKET"]
        self.preset = {field.name: preset[field.name] for field in fields(ShadowConfig) if field.name in preset}
        self.folder = options.results / "pocket_webshop"
        # All methods start from the same model under one seed.
        self.before: dict[int, float] = {}

    def tuned_rate(self, method: str) -> float:
        """The one with the best mean success on the training tasks, under a seed that is not reported."""
        folders = {rate: self.folder / "tuning" / f"{_slug(method)}-{rate:g}" for rate in RATES}
        for rate, folder in folders.items():
            self.run(folder, method, rate, TUNING_SEED, test=False)
        lines = {rate: read_progress(folder / PROGRESS_FILE)[1] for rate, folder in folders.items()}
        return max(lines, key=lambda rate: fmean(line["success_rate"] for line in lines[rate]))

    def run(self, folder: Path, method: str, learning_rate: float, seed: int, test: bool) -> None:
        if (folder / PROGRESS_FILE).exists():
            return
        model, tokenizer = pocket_model(webshop_prompt.words, seed)
        settings = dict(run_name=method, seed=seed, learning_rate=learning_rate, lr_scheduler_type="constant")
        settings |= dict(environment_workers=0)
        settings |= dict(max_rollouts=self.options.rollouts, save_rollouts=False, disable_tqdm=True)
        with tempfile.TemporaryDirectory() as scratch:
            trainer_class = PPOTrainer if method == "PPO" else ShadowTrainer
            # SHADOW's lambda and K are no settings of PPO's, which keeps its own lambda.
            preset = {k: v for k, v in self.preset.items() if method != "PPO" or k not in ("gae_lambda", "dca_weight")}
            if method == "PPO":
                # A task for each episode.
                preset |= dict(
                    tasks_per_rollout=preset["tasks_per_rollout"] * preset["num_generations"], num_generations=1
                )
            trainer = trainer_class(
                model,
                trainer_class.config_class(
                    **preset | METHODS[method] | settings | dict(output_dir=scratch, save_strategy="no")
                ),
                self.tasks("train"),
                take_tasks(self.tasks("test"), self.options.eval_tasks),
                environment_factory=self.suite,
                processing_class=tokenizer,
                prompt_builder=webshop_prompt,
            )
            trainer.remove_callback(PrinterCallback)
            if test and seed not in self.before:
                self.before[seed] = _success(trainer)
            trainer.train()
            folder.mkdir(parents=True, exist_ok=True)
            if test:
                write_json(
                    folder / "results.json", {"success_before": self.before[seed], "success_after": _success(trainer)}
                )
            shutil.copy(Path(scratch, PROGRESS_FILE), folder)
        print(f"Finished {folder.name}.", flush=True)


def _success(trainer: Any) -> float:
    return trainer.evaluate()["eval_success_rate"]


def _slug(method: str) -> str:
    return method.lower().replace(" ", "_")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir")
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--rollouts", type=int, default=25)
    parser.add_argument("--eval_tasks", type=int, help="fewer, for a quick look")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    options = parser.parse_args()
    comparison = Comparison(options)
    rates = {method: comparison.tuned_rate(method) for method in options.methods}
    runs = []
    for seed in range(1, options.seeds + 1):
        for method, rate in rates.items():
            runs.append(comparison.folder / "runs" / f"{_slug(method)}-{seed}")
            comparison.run(runs[-1], method, rate, seed, test=True)
    result = report(runs)
    result.plot(comparison.folder / "curves.png")
    print(f"Learning rates: {rates}\n\n{result}")


if __name__ == "__main__":
    main()

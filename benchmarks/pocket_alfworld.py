"""Credit methods on pocket ALFWorld, clean and under noise. Each gets the same tuning, and then fresh seeds.

python benchmarks/pocket_alfworld.py --data_dir FOLDER

Each run adds a line to `--results`, and runs that are there already are kept. So it can be stopped and started again,
or run in several processes with different `--methods`. It ends with the table and the plot of all that is there.
"""

import argparse
import gc
import runpy
import tempfile
import time
from collections import defaultdict
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from noisy_alfworld import NoisyTools
from records import add_record, find_records
from scipy.stats import sem
from transformers import PrinterCallback, TrainerCallback

from trl_agents import PPOTrainer, ShadowTrainer
from trl_agents.envs import ALFWorld
from trl_agents.evaluation.intervals import mean_interval
from trl_agents.pocket import alfworld_prompt, pocket_model
from trl_agents.recipes import take_tasks
from trl_agents.storage.progress import PROGRESS_FILE, read_progress

PROJECT = Path(__file__).parents[1]
# Advantages that are divided by their deviation are about a quarter as large, and so is their entropy bonus.
SCALED = dict(entropy_coef=0.005)
METHODS = {
    "GRPO": dict(credit_method="grpo", scale_rewards="group", **SCALED),
    "GiGPO": dict(credit_method="gigpo"),
    "SHADOW": dict(credit_method="shadow"),
    "SHADOW without DIS": dict(credit_method="shadow", separate_states=False),
    "PPO": dict(gae_lambda=0.95, **SCALED),
    "shadow_plus": dict(credit_method="shadow_plus"),
}
UNDER_NOISE = ("GRPO", "SHADOW", "shadow_plus")
TRAINING_GAMES = 240
STEPS = 200_000
STEPS_IN_A_POINT = 10_000
RATES = (2e-4, 6e-4, 2e-3, 6e-3, 2e-2, 6e-2)
TUNING_SEED = 100

Run = dict[str, Any]


class Measure(TrainerCallback):
    """Evaluates after half of the steps, and stops after all. Tuning has no `held_out`, and stops after half."""

    def __init__(self, trainer: Any, held_out: Any) -> None:
        self.trainer = trainer
        self.held_out = held_out
        self.steps = STEPS if held_out else STEPS // 2
        self.successes: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.trainer.progress.at_boundary:
            return
        steps = self.lines()[-1]["environment_steps"]
        if self.held_out and steps >= STEPS / 2 * (len(self.successes) + 1):
            self.successes.append(self.trainer.evaluate_episodes(self.held_out)[1]["eval_success_rate"])
        control.should_training_stop |= steps >= self.steps

    def lines(self) -> list[dict[str, Any]]:
        return read_progress(Path(self.trainer.args.output_dir, PROGRESS_FILE))[1]

    def curve(self) -> list[float]:
        """The success on the training games, in even stretches of environment steps."""
        stretches = defaultdict(list)
        for line in self.lines():
            stretches[min(line["environment_steps"], self.steps - 1) // STEPS_IN_A_POINT].append(line["success_rate"])
        return [round(fmean(successes), 3) for successes in stretches.values()]


class Comparison:
    def __init__(self, data_dir: str | None, results: Path) -> None:
        self.data_dir = data_dir
        self.results = results
        self.preset = runpy.run_path(str(PROJECT / "recipes/shadow_alfworld.py"))["POCKET"]

    @cached_property
    def games(self) -> tuple[ALFWorld, Any, Any]:
        """The suite with all of its games loaded, the training games and the held-out ones."""
        suite = ALFWorld(self.data_dir, games_in_memory=600)
        training = take_tasks(suite.tasks("train"), TRAINING_GAMES)
        held_out = suite.tasks("valid_unseen")
        for task_id in (*training["task_id"], *held_out["task_id"]):
            suite().reset(task_id)
        gc.freeze()
        return suite, training, held_out

    def runs(self, **wanted: Any) -> list[Run]:
        return find_records(self.results, **wanted)

    def tuned_rate(self, method: str) -> float:
        """By the training success in a run's second half. The range grows until the best rate is inside it."""
        tried = set(RATES[1:4])
        while True:
            runs = [self.run(method, rate, TUNING_SEED, noisy=False) for rate in sorted(tried)]
            best = max(runs, key=lambda run: fmean(run["curve"][len(run["curve"]) // 2 :]))["rate"]
            place = RATES.index(best)
            around = set(RATES[max(place - 1, 0) : place + 2])
            if around <= tried:
                return best
            tried |= around

    def run(self, method: str, rate: float, seed: int, noisy: bool) -> Run:
        name = dict(method=method, noisy=noisy, rate=rate, seed=seed)
        if not self.runs(**name):
            with tempfile.TemporaryDirectory() as folder:
                add_record(self.results, name | self._train(folder, method, rate, seed, noisy))
        return self.runs(**name)[0]

    def _train(self, folder: str, method: str, rate: float, seed: int, noisy: bool) -> Run:
        suite, training, held_out = self.games
        trainer_class = PPOTrainer if method == "PPO" else ShadowTrainer
        names = {setting.name for setting in fields(trainer_class.config_class)}
        settings = {name: value for name, value in self.preset.items() if name in names} | METHODS[method]
        settings |= dict(output_dir=folder, seed=seed, learning_rate=rate, lr_scheduler_type="constant")
        settings |= dict(max_rollouts=10_000, environment_workers=0, save_rollouts=False, save_strategy="no")
        if method == "GRPO":
            # It compares no states, so it need not learn their noise.
            settings["state_matching"] = "exact"
        model, tokenizer = pocket_model(alfworld_prompt.words, seed, layers=1, heads=8)
        trainer = trainer_class(
            model,
            trainer_class.config_class(**settings),
            training,
            environment_factory=NoisyTools(suite, seed) if noisy else suite,
            processing_class=tokenizer,
            prompt_builder=alfworld_prompt,
        )
        trainer.remove_callback(PrinterCallback)
        measure = Measure(trainer, None if seed == TUNING_SEED else held_out)
        trainer.add_callback(measure)
        began = time.process_time()
        trainer.train()
        return {
            "held_out": [round(success, 4) for success in measure.successes],
            "curve": measure.curve(),
            "cpu_seconds": round(time.process_time() - began),
        }

    def reported(self) -> dict[tuple[str, bool], list[Run]]:
        rows = [(method, False) for method in METHODS] + [(method, True) for method in UNDER_NOISE]
        runs = {row: self.runs(method=row[0], noisy=row[1]) for row in rows}
        runs = {row: [run for run in some if run["seed"] != TUNING_SEED] for row, some in runs.items()}
        return {row: some for row, some in runs.items() if len(some) > 1}


def table(reported: dict[tuple[str, bool], list[Run]]) -> str:
    lines = [
        f"| method | rate | seeds | held-out after {STEPS // 2:,} steps | after {STEPS:,} | "
        "steps to GRPO's final training success | CPU-seconds |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for (method, noisy), runs in reported.items():
        goal = _curve(reported["GRPO", noisy])[-2:].mean()
        reached = np.flatnonzero(_curve(runs) >= goal)
        cells = [
            method + ", with noise" * noisy,
            f"{runs[0]['rate']:g}",
            len(runs),
            *(_interval([run["held_out"][place] for run in runs]) for place in (0, 1)),
            f"{(reached[0] + 1) * STEPS_IN_A_POINT:,}" if len(reached) else "not reached",
            round(fmean(run["cpu_seconds"] for run in runs)),
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def plot(reported: dict[tuple[str, bool], list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    clean, under_noise = figure.subplots(1, 2, sharey=True)
    steps = np.arange(1, STEPS // STEPS_IN_A_POINT + 1) * STEPS_IN_A_POINT / 1000
    for (method, noisy), runs in reported.items():
        axes = under_noise if noisy else clean
        colour = f"C{list(METHODS).index(method)}"
        error = sem([run["curve"] for run in runs])
        axes.plot(steps, _curve(runs), color=colour, label=method)
        axes.fill_between(steps, _curve(runs) - error, _curve(runs) + error, color=colour, alpha=0.15, linewidth=0)
    clean.set(title="clean", xlabel="thousands of environment steps", ylabel="training success", ylim=(0, 1))
    under_noise.set(title="ids, clocks and 15% failing actions", xlabel="thousands of environment steps")
    clean.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _curve(runs: list[Run]) -> np.ndarray:
    return np.mean([run["curve"] for run in runs], axis=0)


def _interval(values: list[float]) -> str:
    """The mean, with Student's 95% interval."""
    estimate = mean_interval(values)
    margin = 0.0 if estimate.high is None else estimate.high - estimate.value
    return f"{estimate.value:.2f} ± {margin:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir")
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks/pocket_alfworld.jsonl"))
    parser.add_argument("--plot", type=Path, default=Path("outputs/benchmarks/pocket_alfworld.png"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    options = parser.parse_args()
    comparison = Comparison(options.data_dir, options.results)
    for method in options.methods:
        rate = comparison.tuned_rate(method)
        for seed in range(1, options.seeds + 1):
            for noisy in (False, True) if method in UNDER_NOISE else (False,):
                comparison.run(method, rate, seed, noisy)
    reported = comparison.reported()
    if all(("GRPO", noisy) in reported for _, noisy in reported):
        plot(reported, options.plot)
        print(table(reported))


if __name__ == "__main__":
    main()

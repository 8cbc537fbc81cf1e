"""What the RICOL comparisons share: the task, single runs whose results are kept, and plots."""

import json
import os
import runpy
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt
from transformers import PrinterCallback, TrainerCallback

from trl_agents import RICOLTrainer
from trl_agents.envs import BabyAI
from trl_agents.reflection import ScriptedCritic

PROJECT = Path(__file__).parents[1]
RESULTS = Path("outputs/benchmarks")
MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
BABYAI = BabyAI("GoToObj", actions="move", captions="terse")
TEST_TASKS = 64
# Okabe and Ito's palette, which does not rest on telling red from green.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")
MARKERS = "os^Dv*P"


class StepBudget(TrainerCallback):
    """Records each rollout's success, and stops before a further rollout could overrun the budget."""

    def __init__(self, budget: int) -> None:
        self.budget, self.spent = budget, 0
        self.curve: list[dict[str, float]] = []

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "environment_steps" in logs:
            accuracy = logs.get("feedback/accuracy")
            self.curve.append({"steps": self.spent, "success": logs["success_rate"], "accuracy": accuracy})
            self.spent += int(logs["environment_steps"])
            longest = args.tasks_per_rollout * args.num_generations * args.max_episode_steps
            control.should_training_stop |= self.spent + longest > self.budget


def run(
    name: str, seed: int, budget: int, trainer_class: Callable = RICOLTrainer, critic: Any = None, **settings: Any
) -> dict[str, Any]:
    """Train with a recipe's CPU preset for at most `budget` environment steps, then play the held-out tasks.

    The result is kept under `outputs/benchmarks`, and reused while the settings stay the same. Delete that folder to
    measure again after a change to the code.
    """
    is_ricol = issubclass(trainer_class, RICOLTrainer)
    preset = runpy.run_path(str(PROJECT / f"recipes/{'ricol' if is_ricol else 'shadow'}_babyai.py"))["CPU"]
    names = {field.name for field in fields(trainer_class.config_class)}
    settings = {key: value for key, value in preset.items() if key in names} | settings
    # The presets log once for each rollout, at its end, which is where the budget is checked.
    settings |= dict(seed=seed, max_rollouts=10_000, save_strategy="no", disable_tqdm=True)
    path = RESULTS / f"{name}-{budget}-seed{seed}-{zlib.crc32(repr((MODEL, settings)).encode()):08x}.json"
    if not path.exists():
        tracker = StepBudget(budget)
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_class(
                MODEL,
                trainer_class.config_class(**settings | {"output_dir": folder}),
                BABYAI.tasks("train"),
                BABYAI.tasks("test").select(range(TEST_TASKS)),
                environment_factory=BABYAI,
                callbacks=[tracker],
                **({"critic": critic or ScriptedCritic()} if is_ricol else {}),
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
            held_out = trainer.evaluate()["eval_success_rate"]
        RESULTS.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"held_out": held_out, "steps": tracker.spent, "curve": tracker.curve}))
    result = json.loads(path.read_text())
    print(f"{name}, seed {seed}: held-out success {result['held_out']:.2f} after {result['steps']} steps", flush=True)
    return result


def plot_runs(runs: dict[str, list[dict[str, Any]]], title: str, file_name: str) -> None:
    """Training success by environment steps, a line for each seed, and beside it the held-out success at the end."""
    figure, (curves, ends) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=(3, 2), layout="constrained")
    for place, ((label, results), colour) in enumerate(zip(runs.items(), COLOURS, strict=False)):
        for result in results:
            steps, success = ([point[key] for point in result["curve"]] for key in ("steps", "success"))
            # A rollout has few episodes, so each point is averaged with the two before it.
            smooth = [fmean(success[max(i - 2, 0) : i + 1]) for i in range(len(success))]
            curves.plot(steps, smooth, color=colour, marker=MARKERS[place], markersize=3, linewidth=1.2)
        scores = [result["held_out"] for result in results]
        ends.barh(label, fmean(scores), color=colour)
        ends.plot(scores, [label] * len(scores), MARKERS[place], color="black", markersize=4)
        print(f"{label}: mean held-out success {fmean(scores):.2f} over {len(scores)} seeds")
    curves.set(xlabel="environment steps", ylabel="training success", ylim=(-0.02, 1.02))
    if max(result["steps"] for results in runs.values() for result in results) > 2000:
        curves.set_xscale("symlog", linthresh=1000, linscale=1.5)
        curves.set_xlim(left=-30)
        curves.set_xticks([0, 500, 1000, 3000, 10_000], ["0", "500", "1,000", "3,000", "10,000"])
    ends.set(xlabel=f"success on {TEST_TASKS} held-out tasks", xlim=(0, 1.02))
    ends.invert_yaxis()
    figure.suptitle(title)
    save(figure, file_name)


def save(figure: Any, file_name: str) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    figure.savefig(RESULTS / file_name, dpi=110)
    print(f"The plot is {RESULTS / file_name}")

"""What the comparisons that train a model share: the task, and single runs whose results are kept."""

import json
import os
import runpy
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from plots import RESULTS
from transformers import PrinterCallback, TrainerCallback

from trl_agents import RICOLTrainer
from trl_agents.envs import BabyAI
from trl_agents.reflection import ScriptedCritic

PROJECT = Path(__file__).parents[1]
MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
BABYAI = BabyAI("GoToObj", actions="move", captions="terse")
TEST_TASKS = 64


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

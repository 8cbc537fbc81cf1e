"""SmolLM2-135M on the small environments of small_tasks.py, until it has learnt one or the time is up.

python benchmarks/small_task_learning.py stable lift harbour bakery    # with every setting left unset
python benchmarks/small_task_learning.py password --generate --minutes 30    # writing its replies

Each run adds a line to `--results`.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from records import add_record
from small_tasks import ENVIRONMENTS, tasks
from transformers import PrinterCallback, TrainerCallback

from trl_agents import ShadowConfig, ShadowTrainer, collect_episodes
from trl_agents.recipes import warm_start
from trl_agents.storage.progress import PROGRESS_FILE, read_progress

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
GENERATE = dict(action_mode="generate", max_completion_length=32, history_length=2, trainable_layers=8)
GENERATE |= dict(tasks_per_rollout=6, num_generations=8, updates_per_rollout=2, learning_rate=5e-5)
GENERATE |= dict(per_device_train_batch_size=64, max_packed_tokens=768, lr_scheduler_type="constant")
_CHECK_EVERY, _LEARNT = 4, 0.9


class UntilLearnt(TrainerCallback):
    """Stops on the validation tasks' success, or before a rollout that might end after the deadline."""

    def __init__(self, trainer: ShadowTrainer, deadline: float) -> None:
        self.trainer, self.deadline, self.last = trainer, deadline, time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.trainer.progress.at_boundary:
            took, self.last = time.perf_counter() - self.last, time.perf_counter()
            control.should_evaluate = self.trainer.progress.rollouts % _CHECK_EVERY == 0
            control.should_training_stop |= self.last + 2 * took > self.deadline

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        if "eval_success_rate" in metrics:
            print(
                f"rollout {self.trainer.progress.rollouts}: validation {metrics['eval_success_rate']:.2f}", flush=True
            )
            control.should_training_stop |= metrics["eval_success_rate"] >= _LEARNT


def learn(name: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    started, cpu_started, factory, model = time.perf_counter(), time.process_time(), ENVIRONMENTS[name], MODEL
    config = ShadowConfig(folder, seed=options.seed, disable_tqdm=True, **GENERATE if options.generate else {})
    if options.generate:
        # Random play shows the reply format, and nothing of the task.
        shown = collect_episodes("random", factory, tasks("train").select(range(96)), seed=options.seed)
        settings = dict(tasks_per_rollout=4, updates_per_rollout=1, num_train_epochs=1, learning_rate=3e-4)
        model = warm_start(model, config, lambda: shown, **settings)
    trainer = ShadowTrainer(model, config, tasks("train"), tasks("validation"), environment_factory=factory)
    trainer.remove_callback(PrinterCallback)
    before = trainer.evaluate(tasks("test"), metric_key_prefix="test")
    trainer.add_callback(UntilLearnt(trainer, started + 60 * options.minutes))
    trainer.train()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    after = trainer.evaluate(tasks("test"), metric_key_prefix="test")
    return {
        "success_before": before["test_success_rate"],
        "success_after": after["test_success_rate"],
        "malformed_after": after["test_malformed_rate"],
        "warm_start": trainer.warm_start,
        "rollouts": trainer.progress.rollouts,
        "environment_steps": read_progress(Path(folder, PROGRESS_FILE))[1][-1]["environment_steps"],
        "seconds": round(seconds),
        "cpu_seconds": round(cpu_seconds),
        "threads": torch.get_num_threads(),
        "seed": options.seed,
        "chosen": trainer.args.chosen,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environments", nargs="+", choices=list(ENVIRONMENTS))
    parser.add_argument("--generate", action="store_true", help="after a warm start that teaches only the format")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks/small_tasks.jsonl"))
    options = parser.parse_args()
    for name in options.environments:
        with tempfile.TemporaryDirectory() as folder:
            result = learn(name, options, folder)
        add_record(options.results, {"environment": name, "generate": options.generate} | result)
        print(name, {key: value for key, value in result.items() if key != "chosen"}, flush=True)


if __name__ == "__main__":
    main()

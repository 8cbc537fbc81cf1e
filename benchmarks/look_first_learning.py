"""Default exploration on tasks that need a look first, until the validation tasks are learnt or the run is over.

python benchmarks/look_first_learning.py                             # a pocket model, on all tasks, with five seeds
python benchmarks/look_first_learning.py desk --information_bonus 0  # the control
python benchmarks/look_first_learning.py desk --seeds 1 --model HuggingFaceTB/SmolLM2-135M-Instruct --minutes 60 --bf16

Each run adds a line to `--results`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import look_first_held_out
import look_first_later
import look_first_more_held_out
from look_first import STEP_LIMIT, Desk
from small_tasks import tasks
from transformers import TrainerCallback

from trl_agents import ShadowConfig, ShadowTrainer, collect_episodes, episodes_from_rollouts
from trl_agents.pocket import pocket_model
from trl_agents.policy.prompts import default_prompt

MODULES = (look_first_later, look_first_held_out, look_first_more_held_out)
LATER = [kind for module in MODULES for kind in vars(module).values() if hasattr(kind, "reset")]
ENVIRONMENTS = {kind.__name__.lower(): kind for kind in (Desk, *LATER)}
_CHECK_EVERY = 5
_LEARNT = 0.95
# For each task. With fewer, the answer to a look that needs preparing can be missing from the words.
_RANDOM_EPISODES = 8


class UntilLearnt(TrainerCallback):
    def __init__(self, trainer: ShadowTrainer) -> None:
        self.progress = trainer.progress

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate |= self.progress.at_boundary and self.progress.rollouts % _CHECK_EVERY == 0

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        control.should_training_stop |= metrics.get("eval_success_rate", 0) >= _LEARNT


def words_of(factory: Any) -> list[str]:
    """The words and whole actions that random play shows in several training tasks. Ids stay unknown."""
    episodes = episodes_from_rollouts(
        collect_episodes(
            "random", factory, tasks("train"), episodes_per_task=_RANDOM_EPISODES, max_episode_steps=STEP_LIMIT
        )
    )
    seen: dict[str, set[str]] = {}
    for episode in episodes:
        for situation in episode.situations(STEP_LIMIT, "choose"):
            texts = [*(message["content"] for message in default_prompt(situation)), *situation.actions]
            for word in [*" ".join(texts).split(), *situation.actions]:
                seen.setdefault(word, set()).add(episode.task_id)
    return sorted(word for word, task_ids in seen.items() if len(task_ids) > 1)


def learn(name: str, seed: int, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    began = time.perf_counter()
    cpu_began = time.process_time()
    factory = ENVIRONMENTS[name]
    model, tokenizer = (
        (options.model, None) if options.model else pocket_model(words_of(factory), seed, layers=1, heads=8)
    )
    config = ShadowConfig(
        folder,
        seed=seed,
        max_episode_steps=STEP_LIMIT,
        max_minutes=options.minutes,
        information_bonus=options.information_bonus,
        bf16=options.bf16,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = ShadowTrainer(
        model, config, tasks("train"), tasks("validation"), environment_factory=factory, processing_class=tokenizer
    )
    trainer.add_callback(UntilLearnt(trainer))
    trainer.train()
    return {
        "environment": name,
        "model": options.model or "pocket",
        "information_bonus": trainer.args.information_bonus,
        "bf16": options.bf16,
        "seed": seed,
        "test_success": trainer.evaluate(tasks("test"), metric_key_prefix="test")["test_success_rate"],
        "rollouts": trainer.progress.rollouts,
        "episodes_a_rollout": trainer.args.tasks_per_rollout * trainer.args.num_generations,
        "seconds": round(time.perf_counter() - began),
        "cpu_seconds": round(time.process_time() - cpu_began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environments", nargs="*", help=f"of {', '.join(ENVIRONMENTS)}. By default all")
    parser.add_argument("--model", help="by default a pocket model")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--information_bonus", type=float)
    parser.add_argument("--bf16", action="store_true", help="faster on a CPU with AVX512-BF16 or AMX")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--results", type=Path, default=Path("outputs/benchmarks/look_first.jsonl"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in options.environments or ENVIRONMENTS:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                line = json.dumps(learn(name, seed, options, folder))
            with options.results.open("a") as file:
                file.write(line + "\n")
            print(line, flush=True)


if __name__ == "__main__":
    main()

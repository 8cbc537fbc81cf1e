"""PPO on a benchmark of the SHADOW recipes, with their presets and as many episodes in a rollout.

accelerate launch recipes/ppo.py alfworld|webshop|babyai [--separate_value_model] [--config FILE] [--setting VALUE]
"""

import runpy
import sys
from pathlib import Path
from typing import Any

from trl_agents import PPOTrainer
from trl_agents.recipes import short_errors

BENCHMARKS = ("alfworld", "webshop", "babyai")


def for_ppo(preset: dict[str, Any]) -> dict[str, Any]:
    """Adapt a SHADOW preset to PPO: each episode gets its own task, and SHADOW's own settings are removed."""
    of_shadow = ("credit_method", "gae_lambda", "dca_weight", "state_matching")
    kept = {name: value for name, value in preset.items() if name not in of_shadow}
    return kept | dict(
        output_dir=preset["output_dir"].replace("shadow_", "").replace("outputs/", "outputs/ppo_"),
        tasks_per_rollout=preset["tasks_per_rollout"] * preset["num_generations"],
        num_generations=1,
        value_warmup_rollouts=min(2, preset["max_rollouts"] // 2),
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(__doc__)
    with short_errors():
        benchmark = sys.argv.pop(1)
        recipe = runpy.run_path(str(Path(__file__).with_name(f"shadow_{benchmark}.py")))
        recipe["main"](PPOTrainer, for_ppo)

"""Step advantages from learnt state matching, against those from each environment's own `state_key`.

python -m benchmarks.noisy_states [--groups 16] [--seeds 5]

Random play, in groups of 8. The noise is learnt from one rollout of so many groups, with the keys taken away.
"""

import argparse
import random
from collections.abc import Callable
from statistics import fmean

import numpy as np

from benchmarks.noisy_states import first_set, fourth_set, second_set, third_set
from trl_agents import collect_episodes
from trl_agents.credit import assign_credit

ENVIRONMENTS = first_set.ENVIRONMENTS | second_set.ENVIRONMENTS | third_set.ENVIRONMENTS | fourth_set.ENVIRONMENTS


def compare(environment: Callable, groups: int, seed: int) -> dict[str, float]:
    """Return the correlation with the own keys' step advantages, and the share of steps that have one."""
    rng = random.Random(seed)
    tasks = [{"seed": groups * seed + number} for number in range(groups)]
    rows = collect_episodes(
        "random", lambda: environment(rng), tasks, episodes_per_task=8, max_episode_steps=8, seed=seed
    )
    bare = rows.remove_columns(["state_key", "next_state_key"])
    own = np.array(assign_credit(rows)["step_advantage"])
    exact = np.array(assign_credit(bare)["step_advantage"])
    learnt = np.array(assign_credit(bare, state_matching="learned")["step_advantage"])
    shares = {name: float((one != 0).mean()) for name, one in dict(exact=exact, learnt=learnt, own=own).items()}
    return {"correlation": float(np.corrcoef(own, learnt)[0, 1]), **shares}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print("| environment | correlation, mean and least | steps with credit: exact | learnt | own keys |")
    for name, environment in ENVIRONMENTS.items():
        runs = [compare(environment, options.groups, seed) for seed in range(options.seeds)]
        correlations = [run["correlation"] for run in runs]
        shares = " | ".join(f"{fmean(run[way] for run in runs):.2f}" for way in ("exact", "learnt", "own"))
        print(f"| {name} | {fmean(correlations):.3f}, {min(correlations):.3f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()

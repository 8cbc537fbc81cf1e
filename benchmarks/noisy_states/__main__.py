"""Step advantages from learnt state matching, against those from each environment's own `state_key`.

python -m benchmarks.noisy_states [--groups 16] [--seeds 5]

Random play, in groups of 8. The noise is learnt from one rollout of so many groups, with the keys taken away.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np
from datasets import Dataset

from benchmarks.noisy_states import fifth_set, first_set, fourth_set, second_set, third_set
from trl_agents import collect_episodes, episodes_from_rollouts
from trl_agents.credit import assign_credit
from trl_agents.credit.noise import Noise

SETS = (first_set, second_set, third_set, fourth_set, fifth_set)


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
    return {"correlation": float(np.corrcoef(own, learnt)[0, 1]), "merged": merged(bare, rows["state_key"]), **shares}


def merged(bare: Dataset, own_keys: Sequence[str]) -> int:
    """Return how many learnt keys stand for several of the environment's own, within a group."""
    episodes = episodes_from_rollouts(bare)
    learnt = [
        (one.group, step.state_key or step.observation)
        for one in Noise(episodes).keyed(episodes)
        for step in one.steps
    ]
    meanings = defaultdict(set)
    for key, own in zip(learnt, own_keys, strict=True):
        meanings[key].add(own)
    return sum(len(some) > 1 for some in meanings.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print(
        "| environment | correlation, mean and least | steps with credit: exact | learnt | own keys | wrongly merged |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for name, environment in (pair for one in SETS for pair in one.ENVIRONMENTS.items()):
        runs = [compare(environment, options.groups, seed) for seed in range(options.seeds)]
        correlations = [run["correlation"] for run in runs]
        shares = " | ".join(f"{fmean(run[way] for run in runs):.2f}" for way in ("exact", "learnt", "own"))
        wrong = sum(run["merged"] for run in runs)
        print(f"| {name} | {fmean(correlations):.3f}, {min(correlations):.3f} | {shares} | {wrong} |", flush=True)


if __name__ == "__main__":
    main()

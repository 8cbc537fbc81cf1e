"""SHADOW's credit, as the trainer computes it."""

import random

from benchmarks.speed.measuring import measured
from trl_agents.credit import CreditSettings
from trl_agents.credit.assign import credit_episodes
from trl_agents.envs import ALFWorld
from trl_agents.episodes import Decision, Episode, Step
from trl_agents.policy.protocol import random_policy
from trl_agents.rollout.loop import EpisodeLoop, assign_tasks
from trl_agents.rollout.pool import LocalPool

SETTINGS = CreditSettings("shadow", 0.95, 0.5, 6, True, "none", 1.0, 0.1)


def timed(episodes):
    costs = []
    for _ in range(3):
        with measured() as cost:
            credit_episodes(episodes, SETTINGS)
        costs.append(cost)
    return sorted(cost.seconds for cost in costs)[1], max(cost.peak_mb for cost in costs)


def credit(options):
    """the median of three runs, on random ALFWorld episodes and on a group in which every state looks alike"""
    suite = ALFWorld.demo() if options.alfworld_dir == "demo" else ALFWorld(options.alfworld_dir)
    tasks = suite.tasks("train").shuffle(0)
    assignments = assign_tasks(tasks, [group // 10 for group in range(160)], 8, seed=0)
    many = EpisodeLoop(LocalPool(suite), 50, 0).play(assignments, random_policy).episodes
    few = [episode for episode in many if episode.group % 10 == 0]
    (small, _), (large, _) = timed(few), timed(many)
    print(f"  16 x 8 x 50 ({sum(len(episode.steps) for episode in few):,} steps): {small:.3f} s")
    print(f"  160 x 8 x 50: {large:.3f} s, {large / small:.1f} times that")

    rng, actions = random.Random(0), tuple("abcd")

    def step(last, rewarded):
        reward = rng.random() * (last or rewarded)
        return Step("o", actions, Decision(rng.choice(actions)), reward, last, False, "o", actions)

    for size, dense in ((16, False), (8, True), (64, True)):
        seconds, peak = timed([Episode(0, i, tuple(step(t == 199, dense) for t in range(200))) for i in range(size)])
        rewards = "at every step" if dense else "at the end"
        print(f"  {size} x 200 steps, one observation, random rewards {rewards}: {seconds:.3f} s, peak +{peak:.0f} MB")

"""Episodes that run on their own, against lock step."""

import time
from contextlib import closing, nullcontext

from benchmarks.baseline import use_reply_lengths
from benchmarks.gpu_check.parts import random_model, rooms_trainer, small_config
from benchmarks.rooms import SleepyRooms
from trl_agents.policy.protocol import random_policy
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.worker_pool import make_pool


def uneven_environments(options):
    """16 episodes of 30 steps that sleep 0 to 200 ms at random, with a worker for each"""
    trainer = use_reply_lengths(rooms_trainer(random_model(small_config(2, 128, 512)), 512, 50, 10), 5, 20)
    assignments = assign_tasks(trainer.train_dataset, range(2), 8, seed=0)

    def play(policy, overlap, steps=30):
        trainer.args.overlap_environments, trainer.args.max_episode_steps = overlap, steps
        with trainer.player.model_backend() as backend:
            start = time.perf_counter()
            episodes = trainer.player.play(policy(backend), assignments)
        played = [[(step.decision.completion, step.action) for step in episode.steps] for episode in episodes]
        return time.perf_counter() - start, played

    policies = {
        "a random policy": lambda _: nullcontext(random_policy),
        "a tiny model that writes 5 to 20 tokens": lambda backend: trainer.player.mode.policy(backend, 1.0),
    }
    with closing(make_pool(SleepyRooms, workers=16)) as trainer.player.pool:
        for name, policy in policies.items():
            # This starts the workers.
            play(policy, False, steps=1)
            (own, ours), (together, theirs) = play(policy, None), play(policy, False)
            print(f"  {name}: {own:.1f} s, in lock step {together:.1f} s: {together / own:.2f} times as fast")
            print(f"  same episodes: {ours == theirs}")

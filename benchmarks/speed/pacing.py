"""Episodes that run on their own, against lock step."""

import time
from contextlib import closing

from benchmarks.baseline import use_reply_lengths
from benchmarks.gpu_check.parts import random_model, rooms_trainer, small_config
from benchmarks.rooms import SleepyRooms
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.worker_pool import make_pool


def uneven_environments(options):
    """16 episodes of 30 steps that sleep 0 to 200 ms at random, with a worker for each and a tiny model"""
    trainer = use_reply_lengths(rooms_trainer(random_model(small_config(2, 128, 512)), 512, 50, 10), 5, 20)
    assignments, seconds, played = assign_tasks(trainer.train_dataset, range(2), 8, seed=0), {}, {}
    with closing(make_pool(SleepyRooms, workers=16)) as trainer.pool, trainer.model_backend() as backend:
        # The first play starts the workers.
        for overlap, steps in ((False, 1), (None, 30), (False, 30)):
            trainer.args.overlap_environments, trainer.args.max_episode_steps = overlap, steps
            start = time.perf_counter()
            episodes = trainer.play(trainer.mode.policy(backend, 1.0), assignments)
            seconds[overlap] = time.perf_counter() - start
            played[overlap] = [[step.decision.completion for step in episode.steps] for episode in episodes]
    print(f"  on their own {seconds[None]:.1f} s, in lock step {seconds[False]:.1f} s")
    print(f"  {seconds[False] / seconds[None]:.2f} times as fast; same episodes: {played[None] == played[False]}")

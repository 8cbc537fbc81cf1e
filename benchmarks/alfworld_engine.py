"""ALFWorld's fast engine beside the stock one: agreement, speed, leaks, and the time to list a full set of games.

python benchmarks/alfworld_engine.py DATA_DIR [DATA_DIR ...] [--parts agreement speed leaks listing]
"""

import argparse
import gc
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import psutil

from trl_agents.envs import ALFWorld
from trl_agents.envs.alfworld.engine import StockEngine
from trl_agents.envs.alfworld.expert import Expert, read_goal
from trl_agents.envs.alfworld.fast_engine import FastEngine


def trace(engine, game, commands):
    """The views of an episode. `commands` gives the next one for a view, or None."""
    views = [engine.start(game)]
    while not views[-1].won and (command := commands(views[-1])):
        views.append(engine.step(command))
    return views


def scripted(commands):
    remaining = iter(commands)
    return lambda _: next(remaining, None)


def at_random(seed, steps, mistakes=0.0):
    rng, left = random.Random(seed), iter(range(steps))

    def choose(view):
        if next(left, None) is not None:
            return "fly away" if rng.random() < mistakes else rng.choice(view.commands)

    return choose


def expert_walkthrough(game):
    engine, goal, commands = FastEngine(), read_goal(game.problem), []

    def advise(view):
        commands.append(Expert(goal, engine.facts(), view.commands).action() if len(commands) < 50 else None)
        return commands[-1]

    trace(engine, game, advise)
    return commands


def agreement(games, _):
    stock, fast, steps, wins, differing = StockEngine(), FastEngine(), 0, 0, []
    for seed, (suite, task_id) in enumerate(games):
        game = suite.games.read(task_id)
        walkthrough = game.walkthrough or expert_walkthrough(game)
        expected, found = (
            [trace(engine, game, scripted(walkthrough)), trace(engine, game, at_random(seed, 30, mistakes=0.1))]
            for engine in (stock, fast)
        )
        differing += [task_id] * (expected != found)
        steps += sum(len(views) - 1 for views in expected)
        wins += expected[0][-1].won
    print(
        f"agreement: {len(games) - len(differing)} of {len(games)} games over {steps} steps; {wins} walkthroughs win"
    )
    if differing:
        raise SystemExit(f"The engines differ on {differing}.")


def speed(games, options):
    chosen = [suite.games.read(task_id) for suite, task_id in games[:: max(len(games) // options.games, 1)]]
    chosen, seconds = chosen[: options.games], {}
    for name, engine in (("fast", FastEngine()), ("stock", StockEngine())):
        start = time.process_time()
        steps = sum(len(trace(engine, game, at_random(seed, 50))) - 1 for game in chosen for seed in range(8))
        seconds[name] = time.process_time() - start
        print(f"speed: {name}: {seconds[name]:.1f} s for {len(chosen)} games and {steps} steps")
    print(f"speed: {seconds['stock'] / seconds['fast']:.0f} times the stock engine's")


def leaks(games, options):
    """Groups of eight, as in training, going round and round the games."""
    process, rng = psutil.Process(), random.Random(0)
    seats = {suite: [suite() for _ in range(8)] for suite, _ in games}
    order = rng.sample(games, len(games))
    for group in range(options.resets // 8):
        suite, task_id = order[group % len(order)]
        for environment in seats[suite]:
            state = environment.reset(task_id=task_id)
            for _ in range(5):
                state = environment.step(rng.choice(state.actions))
        if (group + 1) % max(options.resets // 40, 1) == 0:
            gc.collect()
            deleted = sum(
                mapped.size
                for mapped in process.memory_maps()
                if not os.path.exists(mapped.path) and "/" in mapped.path
            )
            print(
                f"leaks: {8 * (group + 1):5} resets: {process.memory_info().rss / 1e6:.0f} MB of memory, "
                f"{process.num_fds()} descriptors, {deleted / 1e6:.0f} MB in deleted files, "
                f"{len(os.listdir(tempfile.gettempdir()))} temporary files"
            )


def listing(games, options):
    with tempfile.TemporaryDirectory() as folder:
        suite, wanted = games[0][0], options.listed
        ids = [task_id for owner, task_id in games if owner is suite]
        for number in range(wanted):
            task_id = ids[number % len(ids)]
            target = Path(folder, "train", task_id.split("/")[1], f"trial_{number}")
            shutil.copytree(suite.games.root / task_id, target)
        start = time.perf_counter()
        count = len(ALFWorld(folder).tasks("train"))
        print(f"listing: {count} games in {time.perf_counter() - start:.1f} s")


def main():
    # Speed comes first, so that each game's load is a cold one.
    parts = {part.__name__: part for part in (speed, leaks, agreement, listing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dirs", nargs="+")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--games", type=int, default=12, help="for speed")
    parser.add_argument("--resets", type=int, default=2000, help="for leaks")
    parser.add_argument("--listed", type=int, default=3500, help="copies of games to list")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    games = [
        (suite, task_id)
        for suite in map(ALFWorld, options.data_dirs)
        for split in ("train", "valid_seen", "valid_unseen")
        if (suite.games.root / split).is_dir()
        for task_id in suite.tasks(split)["task_id"]
    ]
    for name, part in parts.items():
        if name in options.parts:
            part(games, options)


if __name__ == "__main__":
    main()

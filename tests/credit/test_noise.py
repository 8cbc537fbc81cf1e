"""Learnt state matching: what it takes for noise, and what it never merges."""

import json
import random
import uuid

import pytest

from tests.credit.random_groups import random_group
from trl_agents import TimeStep, collect_episodes, episodes_from_rollouts, load_rollouts
from trl_agents.cli import main
from trl_agents.credit import assign_credit
from trl_agents.credit.noise import Noise
from trl_agents.credit.outline import outline
from trl_agents.envs import ALFWorld, BabyAI, TextWorld, WebShop
from trl_agents.report import view

THINGS = ("tea", "red mug", "salt", "old lamp")


def shuffled(rng, items):
    return rng.sample(list(items), len(items))


# Each writes the cabinet at which the agent stands, with noise around it.
NOISES = {
    "a clock": lambda rng, n: f"[12:{rng.randrange(60):02d}:{rng.randrange(60):02d}] You are at cabinet {n}.",
    "a date": lambda rng, n: f"Date: Tue, 05 Mar 2024 10:00:{rng.randrange(60):02d} GMT\ncabinet {n}",
    "a date after a clock": lambda rng, n: (
        f"10:00:{rng.randrange(60):02d} UTC {rng.choice(['Wed Apr', 'Thu May'])} 05 2024\ncabinet {n}"
    ),
    "an id of letters on each line": lambda rng, n: "{0}: cabinet {1}\n{0}: ready".format(
        "".join(rng.choices("bcdfghjk", k=10)), n
    ),
    "words beside a clock": lambda rng, n: (
        f"10:00:{rng.randrange(60):02d} {['GET', 'PUT', 'Marker 1', 'Marker 2'][n]}"
    ),
    "an id": lambda rng, n: f"cabinet {n} (request {uuid.UUID(int=rng.getrandbits(128))})",
    "a short id": lambda rng, n: f"trace={rng.getrandbits(24):06x} cabinet={n}",
    "a latency": lambda rng, n: f"cabinet {n}, took {rng.randrange(5, 400)} ms",
    "a list": lambda rng, n: f"At cabinet {n}. You see: {', '.join(shuffled(rng, THINGS))}.",
    "a label with a comma": lambda rng, n: (
        f"scan, shelf {n}: {', '.join(shuffled(rng, ['P-1 x3', 'P-2 x4', 'Q7 x1']))}"
    ),
    "a name beside a clock": lambda rng, n: f"[{rng.random():.6f}] [cabinet-{n}] ready",
    "lines": lambda rng, n: "\n".join([f"In cabinet {n}:", *(f"- {one}" for one in shuffled(rng, THINGS))]),
    "bullets among lines that keep their order": lambda rng, n: "\n".join(
        [*THINGS[n:], *THINGS[:n], *(f"* {one}" for one in shuffled(rng, THINGS)), "menu", "help"]
    ),
    "files": lambda rng, n: f"cabinet {n}\n{' '.join(shuffled(rng, ['a.txt', 'b.py', 'notes']))}",
    "JSON": lambda rng, n: json.dumps(
        dict(shuffled(rng, [("cabinet", n), ("has", shuffled(rng, THINGS)), ("id", f"r-{rng.getrandbits(40):x}")]))
    ),
    "an order that matters": lambda rng, n: f"queue: {', '.join(THINGS[n:] + THINGS[:n])} | at {rng.random():.6f}",
    "a map": lambda rng, n: f"id {rng.getrandbits(40):x}\n#{' ' * n}@{' ' * (3 - n)}#\n######",
    "counts that swap": lambda rng, n: ", ".join(shuffled(rng, [f"tea: {n}", f"salt: {3 - n}", "mugs: 9"])),
}


def cabinets(write, rng, failing=0.0):
    class Cabinets:
        def reset(self, prize):
            self.prize = prize
            self.place = 0
            return self.look()

        def step(self, action):
            if rng.random() < failing:
                return TimeStep(
                    f"Error 503 after {rng.uniform(2, 9):.2f}s", ["next", "back", "open"], state_key="error"
                )
            self.place = (self.place + {"next": 1, "back": -1, "open": 0}[action]) % 4
            won = action == "open" and self.place == self.prize
            return self.look(reward=float(won), terminated=won)

        def look(self, **outcome):
            return TimeStep(write(rng, self.place), ["next", "back", "open"], state_key=str(self.place), **outcome)

    return Cabinets


def played(write, failing=0.0):
    """The rows with the environment's own keys, and without."""
    tasks = [{"prize": 1 + number % 3} for number in range(8)]
    factory = cabinets(write, random.Random(0), failing)
    rows = collect_episodes("random", factory, tasks, episodes_per_task=8, max_episode_steps=5).to_list()
    return rows, [row | {"state_key": None, "next_state_key": None} for row in rows]


@pytest.mark.parametrize("failing", [0.0, 0.15])
@pytest.mark.parametrize("noise", NOISES)
def test_learnt_keys_tell_the_same_states_apart_as_the_environments_own(noise, failing):
    rows, bare = played(NOISES[noise], failing)
    episodes = episodes_from_rollouts(bare)
    learnt = [step.state_key for episode in Noise(episodes).keyed(episodes) for step in episode.steps]
    own = [row["state_key"] for row in rows]
    assert len(set(learnt)) == len(set(own)) == len(set(zip(learnt, own, strict=True)))


def test_a_random_thing_that_can_be_acted_on_is_no_noise():
    rng = random.Random(0)
    actions = [f"open cabinet {number}" for number in range(1, 9)]

    class Unseeded:
        def reset(self, **_):
            return TimeStep(f"At {rng.random()}, the key is in cabinet {rng.randrange(1, 9)}.", actions)

        def step(self, action):
            return TimeStep("Over.", terminated=True)

    episodes = episodes_from_rollouts(collect_episodes("random", Unseeded, [{}], episodes_per_task=64))
    assert len({episode.steps[0].state_key for episode in Noise(episodes).keyed(episodes)}) == 8


@pytest.mark.parametrize("stochastic", [False, True])
def test_without_noise_the_credit_is_that_of_exact_matching(stochastic):
    rows = [row for seed in range(12) for row in random_group(seed, stochastic, group=seed)]
    assert assign_credit(rows, state_matching="learned")["advantage"][:] == assign_credit(rows)["advantage"][:]


SUITES = {
    "alfworld": lambda data: ALFWorld(data / "alfworld"),
    "webshop": lambda data: WebShop(data / "webshop"),
    "babyai": lambda _: BabyAI("GoToLocal"),
    "textworld": lambda _: TextWorld(rooms=2, objects=4, quest_length=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITES)
def test_the_built_in_suites_have_no_noise(reference_data, name):
    suite = SUITES[name](reference_data)
    tasks = suite.tasks("train").select(range(4))
    episodes = episodes_from_rollouts(
        collect_episodes("random", suite, tasks, episodes_per_task=16, max_episode_steps=15)
    )
    assert len(episodes) == 64 and Noise(episodes).keyed(episodes) == episodes


@pytest.mark.parametrize("seed", range(3))
def test_any_text_has_an_outline(seed):
    rng = random.Random(seed)
    pieces = [*'()[]{}",.;:|\n #', "and", "a", "12", "é", "10:00", "\0"]
    for text in ["", "[" * 5000, *("".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(300))]:
        assert isinstance(outline(text), tuple)


def test_a_log_gets_learnt_credit_from_the_command(tmp_path):
    rows, bare = played(NOISES["an id"])
    (tmp_path / "log.json").write_text(json.dumps(bare))
    output = tmp_path / "credit.parquet"
    main(["credit", str(tmp_path / "log.json"), "--output", str(output), "--state_matching", "learned"])
    assert load_rollouts(output)["step_advantage"][:] == assign_credit(rows)["step_advantage"][:]
    assert not any(assign_credit(bare)["step_advantage"])
    assert '"storedDiffers":true' not in view(output).html
    assert '"storedDiffers":true' in view(output, state_matching="exact").html

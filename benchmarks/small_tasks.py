"""Small environments. Each pays only at the end, for an action that depends on something seen earlier.

A task's `seed` decides its cue, and details that do not matter, so held-out tasks have texts of their own.
"""

import random

from datasets import Dataset

from trl_agents import TimeStep

SPLITS = {"train": range(200), "validation": range(1000, 1024), "test": range(2000, 2050)}


def tasks(split: str) -> Dataset:
    return Dataset.from_dict({"seed": list(SPLITS[split])})


def _end(won: bool) -> TimeStep:
    return TimeStep("Well done." if won else "That went wrong.", reward=float(won), terminated=True, success=won)


class Password:
    """Three steps. The word is heard only by listening, and is one of four on offer, out of ten."""

    WORDS = ("apple", "river", "tiger", "cloud", "piano", "lemon", "castle", "winter", "candle", "garden")

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.offered = rng.sample(self.WORDS, 4)
        self.word, self.steps = rng.choice(self.offered), 0
        goal = "Get through the gate."
        return TimeStep("Two guards are talking.", ["listen", "whistle"], goal=goal, expert_action="listen")

    def step(self, action: str) -> TimeStep:
        self.steps += 1
        if self.steps == 1:
            heard = f'One says "{self.word}".' if action == "listen" else "They fall silent."
            return TimeStep(heard, ["run away", "walk on", "hide"], expert_action="walk on")
        if self.steps == 2 and action == "walk on":
            actions = [f"say {word}" for word in self.offered]
            return TimeStep("The gatekeeper wants the password.", actions, expert_action=f"say {self.word}")
        return _end(self.steps == 3 and action == f"say {self.word}")


class Stable:
    """Two steps. Which of three feeds goes with which animal is arbitrary, and is never said."""

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        animal, self.feed = rng.choice([("goat", "barley"), ("pony", "beets"), ("llama", "clover")])
        self.fetching = False
        text = f"Stall {rng.randrange(10, 100)} holds a {animal}."
        return TimeStep(text, ["fetch feed", "lock up"], goal="Feed the animal what it likes.")

    def step(self, action: str) -> TimeStep:
        if self.fetching or action != "fetch feed":
            return _end(self.fetching and action == self.feed)
        self.fetching = True
        return TimeStep("The shed has three sacks.", ["barley", "beets", "clover"])


class Lift:
    """Three steps. The floor is told only to someone who asks, and is one of four."""

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.floor, self.steps = rng.choice("2357"), 0
        goal = f"Visit {rng.choice(['Ada', 'Ben', 'Cleo', 'Dan', 'Eva', 'Finn'])} in flat {rng.choice('ABCDEFGH')}."
        return TimeStep("A porter sits in the lobby.", ["read paper", "ask porter"], goal=goal)

    def step(self, action: str) -> TimeStep:
        self.steps += 1
        if self.steps == 1:
            heard = f"He says: floor {self.floor}." if action == "ask porter" else "The news is dull."
            return TimeStep(heard, ["leave", "sit down", "enter lift"])
        if self.steps == 2 and action == "enter lift":
            return TimeStep("The doors close.", [f"press {floor}" for floor in "2357"])
        return _end(self.steps == 3 and action == f"press {self.floor}")


class Harbour:
    """Four steps. The flag decides both of the last two actions, arbitrarily, and the second step does not matter."""

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        flag, *self.wanted = rng.choice([("striped", "slow", "east dock"), ("dotted", "fast", "west dock")])
        self.taken: list[str] = []
        text = f"Ship {rng.randrange(10, 100)} flies a {flag} flag."
        return TimeStep(text, ["board", "ignore"], goal="Bring the ship in.")

    def step(self, action: str) -> TimeStep:
        self.taken.append(action)
        if self.taken[0] != "board" or len(self.taken) == 4:
            return _end(self.taken[2:] == self.wanted)
        return [
            TimeStep("You meet the captain.", ["salute", "wave"]),
            TimeStep("Set the speed.", ["slow", "fast"]),
            TimeStep("Pick a dock.", ["east dock", "west dock"]),
        ][len(self.taken) - 1]


class Bakery:
    """Five steps, of which any wrong one ends the episode. The topping is named first, and added last."""

    TOPPINGS = ("cherry", "walnut", "honey")
    STAGES = (
        ("The bowl is full.", ["mix", "spill"], "mix"),
        ("The dough is ready.", ["freeze", "bake"], "bake"),
        ("The timer rings.", ["take out", "wait"], "take out"),
    )

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        topping = rng.choice(self.TOPPINGS)
        last = ("The cake is bare.", [f"add {one}" for one in self.TOPPINGS], f"add {topping}")
        self.stages, self.wanted = [*self.STAGES, last], "accept"
        text = f"Table {rng.randrange(10, 100)} orders a {topping} cake."
        return TimeStep(text, ["decline", "accept"], goal="Serve the order.")

    def step(self, action: str) -> TimeStep:
        if action != self.wanted or not self.stages:
            return _end(action == self.wanted)
        observation, actions, self.wanted = self.stages.pop(0)
        return TimeStep(observation, actions)


ENVIRONMENTS = {kind.__name__.lower(): kind for kind in (Stable, Lift, Harbour, Bakery, Password)}

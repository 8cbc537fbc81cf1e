"""Four small environments. Each pays only at the end, for an action that depends on something seen earlier.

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


class Parcel:
    """Two steps. Which of three vehicles goes with which sticker is arbitrary, and is never said."""

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        sticker, self.vehicle = rng.choice([("star", "van"), ("moon", "bike"), ("leaf", "boat")])
        self.held = False
        text = f"Parcel {rng.randrange(10, 100)} has a {sticker} sticker."
        return TimeStep(text, ["pick up", "go home"], goal="Send the parcel the right way.")

    def step(self, action: str) -> TimeStep:
        if self.held or action != "pick up":
            return _end(self.held and action == self.vehicle)
        self.held = True
        return TimeStep("You are in the yard.", ["van", "bike", "boat"])


class Password:
    """Three steps. The word is heard only by listening, and is one of four on offer, out of ten."""

    WORDS = ("apple", "river", "tiger", "cloud", "piano", "lemon", "castle", "winter", "candle", "garden")

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.offered = rng.sample(self.WORDS, 4)
        self.word, self.steps = rng.choice(self.offered), 0
        return TimeStep("Two guards are talking.", ["listen", "whistle"], goal="Get through the gate.")

    def step(self, action: str) -> TimeStep:
        self.steps += 1
        if self.steps == 1:
            heard = f'One says "{self.word}".' if action == "listen" else "They fall silent."
            return TimeStep(heard, ["run away", "walk on", "hide"])
        if self.steps == 2 and action == "walk on":
            return TimeStep("The gatekeeper wants the password.", [f"say {word}" for word in self.offered])
        return _end(self.steps == 3 and action == f"say {self.word}")


class Signal:
    """Four steps. The lamp's colour decides both of the last two actions, and the second step does not matter."""

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        lamp, *self.wanted = rng.choice([("amber", "pull", "north"), ("violet", "push", "south")])
        self.taken: list[str] = []
        text = f"It is {rng.randrange(1, 13)}:{rng.randrange(10, 60)}. The lamp is {lamp}."
        return TimeStep(text, ["climb up", "give up"], goal="Route the train.")

    def step(self, action: str) -> TimeStep:
        self.taken.append(action)
        if self.taken[0] != "climb up" or len(self.taken) == 4:
            return _end(self.taken[2:] == self.wanted)
        return [
            TimeStep("You are in the signal box.", ["sit", "stand"]),
            TimeStep("There is a lever.", ["pull", "push"]),
            TimeStep("There is a dial.", ["north", "south"]),
        ][len(self.taken) - 1]


class Potion:
    """Five steps, of which any wrong one ends the episode. The herb is named at the first, and added at the last."""

    HERBS = ("mint", "sage", "thyme")
    STAGES = (
        ("The pot is empty.", ["fill pot", "break pot"], "fill pot"),
        ("The water is cold.", ["add ice", "light fire"], "light fire"),
        ("The water boils.", ["stir", "drink"], "stir"),
    )

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        herb = rng.choice(self.HERBS)
        self.stages = [*self.STAGES, ("Three jars stand ready.", [f"add {one}" for one in self.HERBS], f"add {herb}")]
        self.wanted = "take order"
        text = f"Customer {rng.randrange(10, 100)} asks for a {herb} potion."
        return TimeStep(text, ["refuse", "take order"], goal="Serve the customer.")

    def step(self, action: str) -> TimeStep:
        if action != self.wanted or not self.stages:
            return _end(action == self.wanted)
        observation, actions, self.wanted = self.stages.pop(0)
        return TimeStep(observation, actions)


ENVIRONMENTS = {kind.__name__.lower(): kind for kind in (Parcel, Password, Signal, Potion)}

"""Three more tasks of the kind in look_first.py. A model wrote them, without sight of the bonus."""

import random
from typing import ClassVar

from trl_agents import TimeStep

REQUEST_IDS = random.Random(0)


class Depot:
    """Unwrap the parcel, read its label, and ship it, which ends the episode at once. Guessing wins a quarter."""

    ROUTES = ("air", "rail", "road", "sea")
    LOOKS = ("weigh parcel", "unwrap parcel", "read label")
    ACTIONS = (*LOOKS, "ship by air", "ship by rail", "ship by road", "ship by sea")
    SENDERS = ("Abel", "Bea", "Cleo", "Dev", "Elsa", "Finn", "Gita", "Hugo")

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        sender = rng.choice(self.SENDERS)
        self.weight = rng.randrange(2, 30)
        self.route = self.ROUTES[seed % 4]
        self.unwrapped = False
        goal = "Ship the parcel the way its label says."
        return TimeStep(f"A wrapped parcel arrives from {sender}.", self.ACTIONS, goal=goal)

    def step(self, action: str) -> TimeStep:
        if action.startswith("ship by "):
            won = action == f"ship by {self.route}"
            return TimeStep("The parcel is gone.", reward=float(won), terminated=True, success=won)
        return TimeStep(self._answer(action), self.ACTIONS)

    def _answer(self, action: str) -> str:
        if action == "weigh parcel":
            return f"The parcel weighs {self.weight} kilos."
        if action == "unwrap parcel":
            self.unwrapped = True
            return "The wrapping is off."
        if action != "read label":
            return "Nothing happens."
        if not self.unwrapped:
            return "The wrapping hides the label."
        return f"The label says {self.route} freight."


class Greenhouse:
    """Take a sample, test it, give the care that its colour stands for, and leave. Guessing wins a third."""

    CARE: ClassVar = {"amber": "water plant", "violet": "feed plant", "grey": "repot plant"}
    COLOURS = tuple(CARE)
    FIRST_ACTIONS = ("take sample", "test sample", *CARE.values(), "leave")
    LATER_ACTIONS = ("take sample", "test sample", "sweep floor", "leave")
    PLANTS = ("basil", "fern", "fig", "lemon", "mint", "orchid", "pepper", "tomato")

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.plant = rng.choice(self.PLANTS)
        bench = rng.randrange(1, 20)
        self.colour = self.COLOURS[seed % 3]
        self.has_sample = False
        self.given: str | None = None
        goal = "Give the plant the one kind of care that its soil needs, then leave."
        return TimeStep(f"The {self.plant} on bench {bench} is wilting.", self.FIRST_ACTIONS, goal=goal)

    def step(self, action: str) -> TimeStep:
        if action == "leave":
            won = self.given == self.CARE[self.colour]
            return TimeStep("You shut the door.", reward=float(won), terminated=True, success=won)
        observation = self._answer(action)
        actions = self.LATER_ACTIONS if self.given else self.FIRST_ACTIONS
        return TimeStep(observation, actions)

    def _answer(self, action: str) -> str:
        if action == "take sample":
            self.has_sample = True
            return "You scoop some soil into a tube."
        if action == "test sample":
            return f"The strip turns {self.colour} in the tube." if self.has_sample else "The tube is empty."
        if action == "sweep floor":
            return "The floor is clean."
        if self.given or action not in self.CARE.values():
            return "Nothing happens."
        self.given = action
        return f"You have tended the {self.plant}."


class Release:
    """Look up the build and the region, stage the one and deploy to the other. Guessing wins a quarter."""

    BUILDS = ("stable", "nightly")
    REGIONS = ("east", "west")
    ACTIONS = ("get build", "get region", "stage stable", "stage nightly", "deploy east", "deploy west")
    SERVICES = ("auth", "billing", "cart", "chat", "feed", "mail", "maps", "search")

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        service = rng.choice(self.SERVICES)
        self.build = self.BUILDS[seed % 2]
        self.region = self.REGIONS[seed // 2 % 2]
        self.staged: str | None = None
        goal = "Stage the approved build, then deploy it to the scheduled region."
        return TimeStep(f"A release of {service} is due.", self.ACTIONS, goal=goal)

    def step(self, action: str) -> TimeStep:
        request = f"req-{REQUEST_IDS.randrange(16**6):06x}"
        if action.startswith("deploy ") and self.staged:
            won = self.staged == self.build and action == f"deploy {self.region}"
            return TimeStep(f"[{request}] Deployed.", reward=float(won), terminated=True, success=won)
        return TimeStep(f"[{request}] {self._answer(action)}", self.ACTIONS)

    def _answer(self, action: str) -> str:
        if action == "get build":
            return f"The {self.build} build is approved."
        if action == "get region":
            return f"The {self.region} region is scheduled."
        if action not in self.ACTIONS:
            return "Error: unknown command."
        if action.startswith("deploy "):
            return "Error: nothing is staged."
        self.staged = action.removeprefix("stage ")
        return f"The {self.staged} build is staged."

"""Three tasks of the kind in look_first.py, on which nothing was tuned. A model wrote them."""

import random
from typing import ClassVar

from trl_agents import TimeStep


class Junction:
    """Read the signpost, then take the road that leads to the village. Guessing wins a quarter."""

    DIRECTIONS: ClassVar = ["north", "east", "south", "west"]
    VILLAGES: ClassVar = ["Ashby", "Brindle", "Corfe", "Dunmow", "Elstow", "Farley", "Goring", "Hexham"]
    SKIES: ClassVar = ["Clouds are gathering.", "The sky is clear.", "A few crows pass overhead."]
    ACTIONS: ClassVar = ["read signpost", "look at sky", "rest", "walk north", "walk east", "walk south", "walk west"]

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.direction = self.DIRECTIONS[seed % 4]
        self.village = rng.choice(self.VILLAGES)
        self.miles = rng.randint(2, 9)
        self.sky = rng.choice(self.SKIES)
        observation = f"On your way to {self.village} you come to a junction with an old signpost."
        return TimeStep(observation, self.ACTIONS, goal="Take the road that leads to your village.")

    def step(self, action: str) -> TimeStep:
        if action not in self.ACTIONS:
            return TimeStep("You cannot do that here.", self.ACTIONS)
        if action == "read signpost":
            return TimeStep(f"{self.village} lies {self.direction} of here, {self.miles} miles away.", self.ACTIONS)
        if action == "look at sky":
            return TimeStep(self.sky, self.ACTIONS)
        if action == "rest":
            return TimeStep("You sit on the grass for a while.", self.ACTIONS)
        won = action == f"walk {self.direction}"
        text = f"You reach {self.village} before dark." if won else "Night falls and you are lost."
        return TimeStep(text, reward=float(won), terminated=True, success=won)


class Laundry:
    """Find the label, set the wash that its fabric calls for, and start the machine. Guessing wins a third."""

    PROGRAMS: ClassVar = ["cold", "warm", "hot"]
    FABRICS: ClassVar = {"cold": ["wool", "silk"], "warm": ["polyester", "nylon"], "hot": ["cotton", "linen"]}
    GARMENTS: ClassVar = ["shirt", "dress", "jacket", "skirt", "vest"]
    COLOURS: ClassVar = ["blue", "green", "grey", "red", "white"]
    COUNTRIES: ClassVar = ["India", "Italy", "Peru", "Portugal", "Vietnam"]
    GOAL = "Wash the garment: wool and silk go on cold, polyester and nylon on warm, cotton and linen on hot."
    ACTIONS: ClassVar = [
        "turn inside out",
        "read label",
        "check pockets",
        "set cold",
        "set warm",
        "set hot",
        "start machine",
    ]

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.program = self.PROGRAMS[seed % 3]
        self.fabric = rng.choice(self.FABRICS[self.program])
        self.garment = rng.choice(self.GARMENTS)
        self.size = rng.choice(["S", "M", "L"])
        self.country = rng.choice(self.COUNTRIES)
        self.turned = False
        self.dial: str | None = None
        observation = f"A {rng.choice(self.COLOURS)} {self.garment} lies next to the washing machine."
        return TimeStep(observation, self.ACTIONS, goal=self.GOAL)

    def step(self, action: str) -> TimeStep:
        if action not in self.ACTIONS:
            return TimeStep("Nothing happens.", self.ACTIONS)
        if action == "turn inside out":
            self.turned = True
            return TimeStep(f"The {self.garment} is now inside out. A label is sewn into the seam.", self.ACTIONS)
        if action == "read label":
            if not self.turned:
                return TimeStep("There is no label on the outside.", self.ACTIONS)
            return TimeStep(f"Size {self.size}. 100% {self.fabric}. Made in {self.country}.", self.ACTIONS)
        if action == "check pockets":
            return TimeStep("The pockets are empty.", self.ACTIONS)
        if action.startswith("set "):
            self.dial = action.removeprefix("set ")
            return TimeStep(f"The dial points to {self.dial}.", self.ACTIONS)
        if self.dial is None:
            return TimeStep("The machine beeps: no program is set.", self.ACTIONS)
        won = self.dial == self.program
        text = f"The {self.garment} comes out clean." if won else f"That was the wrong wash for the {self.garment}."
        return TimeStep(text, reward=float(won), terminated=True, success=won)


class Theatre:
    """Get the key, open the booth, read the cue sheet, and light the stage as it says. Guessing wins a third."""

    COLOURS: ClassVar = ["amber", "blue", "violet"]
    PLAYS: ClassVar = ["Hamlet", "Macbeth", "The Seagull", "The Tempest", "Peer Gynt", "Antigone"]
    ROLES: ClassVar = ["the messenger", "the lead", "the chorus", "the old servant"]
    CUES: ClassVar = [
        "Cue {number}: {colour} wash as {role} enters.",
        "Cue {number}: when {role} enters, bring the lights up in {colour}.",
        "Cue {number}: the director wants {colour} for {role}, not the {other} used in rehearsal.",
    ]
    ACTIONS: ClassVar = [
        "ask stage manager",
        "unlock booth",
        "read cue sheet",
        "read programme",
        "test microphone",
        "light amber",
        "light blue",
        "light violet",
    ]

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.colour = self.COLOURS[seed % 3]
        self.play = rng.choice(self.PLAYS)
        other = rng.choice([colour for colour in self.COLOURS if colour != self.colour])
        template = rng.choice(self.CUES)
        self.cue = template.format(
            number=rng.randint(1, 40), colour=self.colour, role=rng.choice(self.ROLES), other=other
        )
        self.has_key = False
        self.unlocked = False
        observation = f"The next scene of {self.play} is about to begin. You stand at the light board in the wings."
        return TimeStep(observation, self.ACTIONS, goal="Light the stage in the colour that the cue sheet gives.")

    def step(self, action: str) -> TimeStep:
        if action not in self.ACTIONS:
            return TimeStep("There is no time for that.", self.ACTIONS)
        if action == "ask stage manager":
            self.has_key = True
            return TimeStep("'The cue sheet is in the booth,' she whispers, and hands you the key.", self.ACTIONS)
        if action == "unlock booth":
            if not self.has_key:
                return TimeStep("You have no key.", self.ACTIONS)
            self.unlocked = True
            return TimeStep("The door opens. The cue sheet hangs on the wall.", self.ACTIONS)
        if action == "read cue sheet":
            return TimeStep(self.cue if self.unlocked else "The cue sheet is locked in the booth.", self.ACTIONS)
        if action == "read programme":
            return TimeStep(f"Tonight: {self.play}, with one interval of twenty minutes.", self.ACTIONS)
        if action == "test microphone":
            return TimeStep("The microphone works.", self.ACTIONS)
        won = action == f"light {self.colour}"
        text = "The scene opens just as planned." if won else "The director groans: wrong colour."
        return TimeStep(text, reward=float(won), terminated=True, success=won)

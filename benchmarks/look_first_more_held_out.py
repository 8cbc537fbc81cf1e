"""Six more tasks on which nothing was tuned. A model wrote them, and saw only the desk."""

import json
import random
from typing import ClassVar

from trl_agents import TimeStep


class Cafe:
    """Ask the customer which milk they want, then pour it. Guessing wins a quarter."""

    MILKS: ClassVar = ["whole", "oat", "soy", "almond"]
    ACTIONS: ClassVar = ["wipe the counter", "ask the customer", "check the fridge"] + [
        f"pour {m} milk" for m in MILKS
    ]

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.milk = rng.choice(self.MILKS)
        self.name = rng.choice(["Priya", "Tom", "Mei", "Oscar", "Fatima", "Luca"])
        drink = rng.choice(["latte", "flat white", "cappuccino", "mocha"])
        return TimeStep(
            f"{self.name} is waiting for a {drink}. The milk box on the cup is blank.",
            self.ACTIONS,
            goal="Finish the drink the way the customer likes it.",
        )

    def step(self, action: str) -> TimeStep:
        if action in self.ACTIONS and action.startswith("pour"):
            ok = action == f"pour {self.milk} milk"
            text = f"{self.name} takes a sip and " + ("smiles." if ok else "hands it back.")
            return TimeStep(text, self.ACTIONS, reward=float(ok), terminated=True, success=ok)
        replies = {
            "ask the customer": f'{self.name} says: "Could I have it with {self.milk} milk, please?"',
            "check the fridge": "Everything is in stock.",
            "wipe the counter": "The counter is clean.",
        }
        return TimeStep(replies.get(action, "You can't do that here."), self.ACTIONS)


class Tomb:
    """Walk to the crypt, read the inscription, walk back and pull the lever it names. Guessing wins a third."""

    LEVERS: ClassVar = ["iron", "bronze", "bone"]

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(f"tomb-{seed}")
        self.safe = rng.choice(self.LEVERS)
        self.way, self.back = rng.choice([("east", "west"), ("west", "east"), ("down", "up")])
        self.mood = rng.choice(["Water drips somewhere.", "Your torch gutters.", "The air smells of dust."])
        self.in_crypt = False
        return TimeStep(
            self._describe(), self._actions(), goal="Escape the tomb. One lever opens the gate; the others are traps."
        )

    def _describe(self) -> str:
        if self.in_crypt:
            return f"CRYPT\nA sarcophagus lies beneath a worn inscription. The way back is {self.back}."
        return f"GATE HALL\nThree levers jut from the wall by a shut gate. A passage leads {self.way}. {self.mood}"

    def _actions(self) -> list[str]:
        if self.in_crypt:
            return [f"go {self.back}", "open sarcophagus", "read inscription", "inventory"]
        return [f"go {self.way}", *(f"pull {x} lever" for x in self.LEVERS), "inventory"]

    def step(self, action: str) -> TimeStep:
        if action not in self._actions():
            text = "I don't understand that."
        elif action.startswith("go "):
            self.in_crypt = not self.in_crypt
            text = self._describe()
        elif action == "read inscription":
            text = f"The letters say: 'Only the hand on {self.safe} shall see daylight.'"
        elif action == "open sarcophagus":
            text = "The lid is far too heavy."
        elif action == "inventory":
            text = "You are carrying a torch."
        else:
            won = action == f"pull {self.safe} lever"
            text = "The gate grinds open. You are free!" if won else "The floor gives way. You have died."
            return TimeStep(text, self._actions(), reward=float(won), terminated=True, success=won)
        return TimeStep(text, self._actions())


class Shelter:
    """Scan the dog's chip, fetch that chip's record and feed the diet it lists. Guessing wins a fifth."""

    DIETS: ClassVar = ["standard", "renal", "diabetic", "hypoallergenic", "low_fat"]
    MAX_STEPS = 8

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(f"shelter-{seed}")
        self.diet = rng.choice(self.DIETS)
        self.dog = rng.choice(["Biscuit", "Nala", "Rex", "Pepper", "Moss", "Juno"])
        self.chip = rng.randrange(10000, 100000)
        self.kg = rng.randint(6, 38)
        self.scanned = False
        self.t = 0
        event = {"event": "meal_due", "dog": self.dog, "kennel": rng.randint(1, 24)}
        return TimeStep(
            json.dumps(event),
            self._tools(),
            goal="You are a shelter assistant. Use the tools to give this dog its prescribed food.",
        )

    def _tools(self) -> list[str]:
        tools = ["scan_chip()", "weigh()"]
        if self.scanned:
            tools.append(f"get_record({self.chip})")
        return tools + [f"feed({d})" for d in self.DIETS]

    def step(self, action: str) -> TimeStep:
        self.t += 1
        if action not in self._tools():
            result = {"error": "invalid call"}
        elif action == "scan_chip()":
            self.scanned = True
            result = {"chip": self.chip}
        elif action == "weigh()":
            result = {"weight_kg": self.kg}
        elif action.startswith("get_record"):
            result = {"name": self.dog, "vaccinated": True, "diet_plan": self.diet, "meals_per_day": 2}
        else:
            ok = action == f"feed({self.diet})"
            return TimeStep(
                json.dumps({"status": "fed"}), self._tools(), reward=float(ok), terminated=True, success=ok
            )
        return TimeStep(json.dumps(result), self._tools(), truncated=self.t >= self.MAX_STEPS)


class Berth:
    """Switch on the radio, call the harbour master, steer for the assigned pier and moor. Guessing wins a quarter."""

    PIERS: ClassVar = ["Alpha", "Bravo", "Charlie", "Delta"]
    ACTIONS: ClassVar = (
        ["Switch on radio", "Call harbour master", "Sound horn"] + [f"Steer for {p}" for p in PIERS] + ["Moor"]
    )

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(f"harbour-{seed}")
        self.pier = rng.choice(self.PIERS)
        self.boat = rng.choice(["Kittiwake", "Marigold", "Sea Otter", "Halcyon"])
        self.wind = rng.randint(3, 22)
        self.radio = False
        self.heading: str | None = None
        return TimeStep(
            self._panel("Entering the harbour."),
            self.ACTIONS,
            goal=f"Moor the {self.boat} at the pier the harbour master has reserved for her.",
        )

    def _panel(self, log: str) -> str:
        radio = "on" if self.radio else "off"
        return f"Wind: {self.wind} kn | Radio: {radio} | Course: {self.heading or 'none'}\nLog: {log}"

    def step(self, action: str) -> TimeStep:
        if action not in self.ACTIONS:
            log = "Order not understood."
        elif action == "Switch on radio":
            self.radio = True
            log = "The radio crackles."
        elif action == "Call harbour master":
            log = (
                f"'{self.boat}, you are cleared for pier {self.pier}, over.'" if self.radio else "The handset is dead."
            )
        elif action == "Sound horn":
            log = "Gulls scatter."
        elif action.startswith("Steer"):
            self.heading = action.split()[-1]
            log = "Course set."
        elif self.heading is None:
            log = "Still in open water; nothing to tie up to."
        else:
            ok = self.heading == self.pier
            log = "Lines secured." if ok else "Wrong pier. You are sent away."
            return TimeStep(self._panel(log), self.ACTIONS, reward=float(ok), terminated=True, success=ok)
        return TimeStep(self._panel(log), self.ACTIONS)


class Encoding:
    """List the folder, read the export's metadata file and load the data with its encoding. Guessing wins a third."""

    ENCODINGS: ClassVar = ["utf-8", "latin-1", "cp1251"]

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(f"csv-{seed}")
        self.encoding = rng.choice(self.ENCODINGS)
        self.stem = f"{rng.choice(['survey', 'census', 'rainfall', 'sales'])}_{rng.randint(2011, 2024)}"
        self.rows = rng.randint(200, 9000)
        self.listed = False
        return TimeStep(
            "analyst@box:~/incoming$",
            self._commands(),
            goal="Load the CSV in this folder without garbling its text. The load can only be run once.",
        )

    def _commands(self) -> list[str]:
        commands = ["ls", "pwd"] + [f"load --encoding {e}" for e in self.ENCODINGS]
        if self.listed:
            commands += [f"cat {self.stem}.meta", "cat todo.txt", f"wc -l {self.stem}.csv"]
        return sorted(commands)

    def step(self, action: str) -> TimeStep:
        if action not in self._commands():
            return TimeStep("sh: command not found", self._commands())
        if action.startswith("load"):
            ok = action.split()[-1] == self.encoding
            return TimeStep(
                f"{self.rows} rows loaded", self._commands(), reward=float(ok), terminated=True, success=ok
            )
        self.listed |= action == "ls"
        output = {
            "ls": f"{self.stem}.csv  {self.stem}.meta  todo.txt",
            "pwd": "/home/analyst/incoming",
            "cat todo.txt": "- book meeting room\n- redo the charts",
            f"cat {self.stem}.meta": f"rows={self.rows}\ncharset={self.encoding}\nheader=true",
            f"wc -l {self.stem}.csv": f"{self.rows + 1} {self.stem}.csv",
        }[action]
        return TimeStep(f"$ {action}\n{output}", self._commands())


class Wedding:
    """Ask the relative who holds the seating plan, and show the guest to that table. Guessing wins a fifth."""

    TABLES: ClassVar = ["Paris", "Rome", "Lisbon", "Vienna", "Oslo"]
    PEOPLE: ClassVar = ["the best man", "the bride's mother", "the groom's uncle"]

    def reset(self, seed: int) -> TimeStep:
        self.rng = random.Random(f"wedding-{seed}")
        self.table = self.rng.choice(self.TABLES)
        self.holder = self.rng.choice(self.PEOPLE)
        self.guest = self.rng.choice(["Mrs Okafor", "Mr Lindqvist", "Dr Rao", "Ms Duval", "Mr Tanaka"])
        self.minutes = 6
        return TimeStep(
            f"The reception is about to begin, and {self.guest} is hovering by the door without a place card. "
            "The tables are named after cities. Somebody in the family has the seating plan.",
            self._choices(),
            goal="You are the usher. Get the guest to the right table before the speeches start.",
        )

    def _choices(self) -> list[str]:
        choices = [f"Talk to {p}." for p in self.PEOPLE] + [f"Show the guest to the {t} table." for t in self.TABLES]
        self.rng.shuffle(choices)
        return choices

    def step(self, action: str) -> TimeStep:
        choices = self._choices()
        self.minutes -= 1
        if action not in choices:
            text = "You dither for a minute."
        elif action.startswith("Show"):
            ok = action == f"Show the guest to the {self.table} table."
            text = f"{self.guest} sits down among friends." if ok else "Every chair there is taken. How awkward."
            return TimeStep(text, choices, reward=float(ok), terminated=True, success=ok)
        elif action == f"Talk to {self.holder}.":
            text = f'A crumpled sheet is unfolded. "Let me see... we put {self.guest} on {self.table}, near the band."'
        else:
            text = f'"No idea, sorry. I last saw the plan with {self.holder}."'
        if self.minutes <= 0:
            return TimeStep(
                text + " The speeches begin; it is too late.", choices, reward=0.0, terminated=True, success=False
            )
        return TimeStep(text, choices)

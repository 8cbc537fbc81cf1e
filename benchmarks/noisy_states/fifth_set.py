"""Three small text environments that imitate noisy tools. All noise comes from the constructor's rng."""

import json
import random
from datetime import datetime, timedelta

from trl_agents import TimeStep


class NoisyTool:
    """A tool with a simulated clock, a limit of 8 steps, and calls that fail 15% of the time."""

    def __init__(self, rng):
        self.rng = rng

    def reset(self, seed, **_):
        self.steps = 0
        self.now = datetime(2025, 3, 1) + timedelta(seconds=self.rng.uniform(0, 2e7))
        goal = self.build(random.Random(seed))
        return TimeStep(self.show(), list(self.actions), goal=goal, state_key=self.key())

    def step(self, action):
        self.steps += 1
        self.now += timedelta(seconds=self.rng.uniform(0.4, 45))
        if action not in self.actions:
            text, key = f"unknown command: {action}", f"unknown command: {action}"
        elif self.rng.random() < 0.15:
            text, key = self.fail(action)
        else:
            self.apply(action)
            text, key = self.show(), self.key()
        won = self.won()
        over = won or self.steps >= 8
        return TimeStep(text, list(self.actions), reward=float(won), terminated=over, success=won, state_key=key)

    def hex(self, digits):
        return f"{self.rng.getrandbits(4 * digits):0{digits}x}"

    def shuffled(self, items):
        items = list(items)
        self.rng.shuffle(items)
        return items


class BatterySite(NoisyTool):
    """Set the discharge of two battery cabinets over JSON-RPC. A failed call shows no readings."""

    def build(self, task):
        self.site = task.choice(["harbour-east", "quarry-road", "mill-lane"])
        self.unit = task.choice([2.5, 7.5, 12.5])
        self.levels = {1: 0, 2: 0}
        self.target = dict(zip((1, 2), task.choice([(2, 1), (1, 2), (2, 0), (0, 2)]), strict=False))
        self.actions = [f"{verb} cabinet {n}" for n in (1, 2) for verb in ("raise", "lower")] + ["read site"]
        return "Discharge " + " and ".join(f"cabinet {n} at {v * self.unit} kW" for n, v in self.target.items()) + "."

    def apply(self, action):
        if action != "read site":
            verb, _, n = action.split()
            self.levels[int(n)] = min(2, max(0, self.levels[int(n)] + (1 if verb == "raise" else -1)))

    def won(self):
        return self.levels == self.target

    def key(self):
        return f"{self.site}: " + ", ".join(f"cabinet {n}={v * self.unit} kW" for n, v in self.levels.items())

    def scramble(self, value):
        if isinstance(value, dict):
            return {k: self.scramble(v) for k, v in self.shuffled(value.items())}
        return [self.scramble(v) for v in self.shuffled(value)] if isinstance(value, list) else value

    def reply(self, **body):
        meta = {"ts": int((self.now - datetime(1970, 1, 1)).total_seconds() * 1000)}
        meta |= {"traceparent": f"00-{self.hex(32)}-{self.hex(16)}-01", "took_ms": self.rng.randint(8, 240)}
        return json.dumps(self.scramble({"jsonrpc": "2.0", "id": self.rng.randint(1, 99999), "meta": meta, **body}))

    def show(self):
        cabinets = [
            {"name": f"cabinet {n}", "setpoint_kw": v * self.unit, "mode": "discharge" if v else "standby"}
            for n, v in self.levels.items()
        ]
        return self.reply(result={"site": self.site, "cabinets": cabinets, "cabinet_limit_kw": 2 * self.unit})

    def fail(self, action):
        error = {"code": -32003, "message": "inverter gateway did not answer", "data": {"call": action}}
        return self.reply(error=error), f"gateway error: {action}"


class TapeLibrary(NoisyTool):
    """Load cartridges into two drives from a console that prints tables. A failed call still lists the inventory."""

    def build(self, task):
        self.tapes = [f"BK{n:04d}L8" for n in task.sample(range(100, 9999), 3)]
        self.slots = dict(zip(self.tapes, task.sample(range(1, 25), 3), strict=False))
        self.drives = [None, None]
        self.target = task.sample(self.tapes, 2)
        self.actions = [f"load {tape}" for tape in self.tapes] + ["unload drive 0", "unload drive 1"]
        return (
            f"Get {self.target[0]} into drive 0 and {self.target[1]} into drive 1. A load uses the first free drive."
        )

    def apply(self, action):
        name = action.split()[-1]
        if action.startswith("unload"):
            self.drives[int(name)] = None
        elif name not in self.drives and None in self.drives:
            self.drives[self.drives.index(None)] = name

    def won(self):
        return self.drives == self.target

    def place(self, tape):
        return f"drive {self.drives.index(tape)}" if tape in self.drives else f"slot {self.slots[tape]}"

    def key(self):
        return ", ".join(f"{tape} in {self.place(tape)}" for tape in sorted(self.tapes))

    def show(self, error=None):
        rule = "+----------+----------+---------+"
        rows = [
            f"| {tape} | {self.place(tape):<8} | {'mounted' if tape in self.drives else 'stored':<7} |"
            for tape in self.shuffled(self.tapes)
        ]
        head = [f"Changer TL-24 inventory as of {self.now:%a %b %e %H:%M:%S %Y} (job {self.rng.randint(1000, 99999)})"]
        table = [rule, "| Barcode  | Location | Status  |", rule, *rows, rule]
        foot = f"3 volumes, {self.drives.count(None)} of 2 drives free ({self.rng.uniform(0.2, 19):.2f} sec)"
        return "\n".join(head + ([error] if error else []) + table + [foot])

    def fail(self, action):
        error = f"ERROR: '{action}' aborted, picker not ready (sense 02/04/01), event ref {self.hex(6).upper()}"
        return self.show(error), f"picker error: {action}; {self.key()}"


class FlySystem(NoisyTool):
    """Move the scenery bars of a theatre, which answer in log lines in whichever order their winches report."""

    def build(self, task):
        numbers = task.sample(range(1, 19), 3)
        self.loads = dict(
            zip(numbers, task.sample(["gauze", "chandelier", "forest-cloth", "mirror", "moon"], 3), strict=False)
        )
        self.trims = {n: (round(task.uniform(3, 6), 2), round(task.uniform(11, 15), 2)) for n in numbers}
        self.out = {n: task.randrange(2) for n in numbers}
        self.target = {n: v if n == numbers[0] else 1 - v for n, v in self.out.items()}
        self.brake = True
        self.actions = [f"fly bar {n}" for n in sorted(numbers)] + ["release brake", "apply brake"]
        wanted = ", ".join(f"bar {n} at {self.trims[n][v]:.2f} m" for n, v in sorted(self.target.items()))
        return f"Set the scene: {wanted}. Flying a bar swaps its trim, and works only with the brake released."

    def apply(self, action):
        if action.endswith("brake"):
            self.brake = action == "apply brake"
        elif not self.brake:
            self.out[int(action.split()[-1])] ^= 1

    def won(self):
        return self.out == self.target

    def facts(self):
        bars = [f"bar={n} piece={self.loads[n]} height={self.trims[n][v]:.2f}m" for n, v in sorted(self.out.items())]
        return [f"brake={'applied' if self.brake else 'released'}", *bars]

    def key(self):
        return "; ".join(self.facts())

    def log(self, level, messages):
        request, lines = "".join(self.rng.choices("abcdefghjkmnpqrstuvwxyz23456789", k=7)), []
        for message in messages:
            delay = self.rng.uniform(0.3, 60)
            self.now += timedelta(milliseconds=delay)
            stamp = self.now.isoformat(timespec="milliseconds")
            lines.append(f"{stamp}Z {level:<5} flyd [{request}] {message} rtt={delay:.1f}ms")
        return "\n".join(lines)

    def show(self):
        return self.log("INFO", self.shuffled(self.facts()))

    def fail(self, action):
        cause = self.rng.choice(["fieldbus frame lost", "winch controller busy"])
        message = f'cmd="{action}" err="{cause}" retry_in={self.rng.randint(100, 900)}ms'
        return self.log("ERROR", [message]), f"{cause}: {action}"


ENVIRONMENTS = {"battery_site": BatterySite, "tape_library": TapeLibrary, "fly_system": FlySystem}

"""Three small text environments that imitate noisy tools. The seed fixes the task; rng supplies all noise."""

import json
import random
import uuid
from datetime import datetime, timedelta

from trl_agents import TimeStep


class NoisyTool:
    """Shared plumbing: a simulated clock, shuffling, and calls that fail without changing anything."""

    def __init__(self, rng):
        self.rng = rng

    def reset(self, seed, **_):
        self.now = datetime(2025, 1, 1) + timedelta(seconds=self.rng.uniform(0, 3e7))
        goal = self.build(random.Random(seed))
        text, key = self.show(False)
        return TimeStep(text, list(self.actions), goal=goal, state_key=repr(key))

    def step(self, action):
        self.now += timedelta(seconds=self.rng.uniform(0.3, 50))
        failed = self.rng.random() < 0.15
        won, over = (False, False) if failed or action not in self.actions else self.apply(action)
        text, key = self.show(failed)
        return TimeStep(text, list(self.actions), reward=float(won), terminated=over, success=won, state_key=repr(key))

    def shuffled(self, items):
        items = list(items)
        self.rng.shuffle(items)
        return items


class Telescope(NoisyTool):
    """An observatory's JSON-RPC service. Choose the filter and open the shutter before frames run out."""

    FILTERS = ("Ha", "OIII", "SII")

    def build(self, task):
        self.target = f"NGC {task.choice([281, 2237, 6888, 6960, 7000])}"
        self.wanted, self.filter = task.sample(self.FILTERS, 2)
        self.open, self.frames, self.last = task.random() < 0.5, 3, None
        self.actions = [f"wheel.select {name}" for name in self.FILTERS] + ["dome.toggle_shutter", "camera.expose"]
        return f"Take a usable {self.wanted} frame of {self.target}. The disk has room for three frames."

    def apply(self, action):
        if action == "dome.toggle_shutter":
            self.open = not self.open
        elif action == "camera.expose":
            self.frames -= 1
            self.last = self.filter if self.open else "dark"
        else:
            self.filter = action.split()[1]
        won = self.last == self.wanted
        return won, won or self.frames == 0

    def scramble(self, value):
        if not isinstance(value, dict):
            return value
        return {name: self.scramble(item) for name, item in self.shuffled(value.items())}

    def show(self, failed):
        body = {"jsonrpc": "2.0", "id": str(uuid.UUID(int=self.rng.getrandbits(128), version=4))}
        body["meta"] = {
            "utc": self.now.isoformat(timespec="milliseconds") + "Z",
            "elapsed_ms": round(self.rng.lognormvariate(4, 1), 1),
        }
        if failed:
            body["error"] = {"code": -32003, "message": "Device busy; command not accepted"}
            return json.dumps(self.scramble(body)), "device busy"
        body["result"] = {
            "target": self.target,
            "dome": {"shutter": "open" if self.open else "closed"},
            "wheel": {"selected": self.filter, "installed": self.shuffled(self.FILTERS)},
            "camera": {"frames_left": self.frames, "last_frame": self.last},
        }
        return json.dumps(self.scramble(body)), (self.target, self.open, self.filter, self.frames, self.last)


class ColdStore(NoisyTool):
    """A vaccine store's fieldbus console, which prints tables. Bring two cabinets to their setpoints."""

    def build(self, task):
        self.wanted = {n: task.choice([3, 4, 5, 6]) for n in (1, 2, 3)}
        self.setpoints = dict(self.wanted)
        self.adjustable = sorted(task.sample([1, 2, 3], 2))
        for n in self.adjustable:
            self.setpoints[n] += task.choice([-1, 1])
        self.stock = {n: task.choice([40, 80, 120, 240]) for n in (1, 2, 3)}
        self.actions = [f"{verb} cabinet {n}" for n in self.adjustable for verb in ("raise", "lower")] + ["poll"]
        wishes = " and ".join(f"cabinet {n} to {self.wanted[n]} C" for n in self.adjustable)
        return f"Set {wishes}. A setpoint outside 2 to 8 C spoils the stock."

    def apply(self, action):
        if action != "poll":
            self.setpoints[int(action[-1])] += 1 if action.startswith("raise") else -1
        won = self.setpoints == self.wanted
        return won, won or any(not 2 <= value <= 8 for value in self.setpoints.values())

    def show(self, failed):
        lines = [f"coldctl 3.2 on rs485-0    {self.now:%a %b %d %H:%M:%S %Y}    txn 0x{self.rng.getrandbits(16):04X}"]
        if failed:
            lines.append(f"WARNING: no acknowledgement after {self.rng.randint(900, 1600)} ms, nothing was written")
        lines.append("UNIT        SETPOINT   DOSES   STATUS   RTT")
        for n, value in self.shuffled(self.setpoints.items()):
            status = "ok" if 2 <= value <= 8 else "ALARM"
            lines.append(
                f"cabinet {n}   {value:>4.1f} C     {self.stock[n]:<8}{status:<9}{self.rng.randint(6, 140)}ms"
            )
        lines.append(f"({len(self.setpoints)} units polled in {self.rng.uniform(0.42, 0.95):.3f} sec)")
        return "\n".join(lines), (failed, sorted(self.setpoints.items()), sorted(self.stock.items()))


class CanalLock(NoisyTool):
    """A canal lock's controller, which prints log lines. Move a boat through the chamber."""

    def build(self, task):
        self.boat, self.lock = task.choice(["Heron", "Marigold", "Otter", "Wren"]), task.randint(11, 19)
        self.start, self.end = task.sample(["upper", "lower"], 2)
        base = task.randint(20, 40)
        self.levels = {"lower": base + 0.2, "upper": base + 2.6}
        self.water, self.place, self.note = self.start, self.start, "controller ready"
        self.actions = ["fill chamber", "drain chamber", "signal boat ahead", "read gauges"]
        return f"Pass the boat {self.boat} through lock {self.lock} to the {self.end} reach."

    def apply(self, action):
        if action == "read gauges":
            self.note = "gauges read"
        elif action != "signal boat ahead":
            level = "upper" if action == "fill chamber" else "lower"
            self.note = "level unchanged" if level == self.water else "level equalised"
            self.water = level
        elif self.water == (self.end if self.place == "chamber" else self.start):
            self.place, self.note = self.end if self.place == "chamber" else "chamber", "vessel moved"
        else:
            self.note = "gate held by interlock"
        return self.place == self.end, self.place == self.end

    def show(self, failed):
        trace, pid = f"{self.rng.getrandbits(48):012x}", self.rng.randint(300, 32000)

        def line(level, text):
            self.now += timedelta(milliseconds=self.rng.randint(1, 400))
            stamp = f"{self.now:%b %d %H:%M:%S.%f}"[:-3]
            return f"{stamp} lock-{self.lock} lockd[{pid}]: level={level} trace={trace} {text}"

        if failed:
            text = line("error", f'msg="radio link timed out, command dropped" waited={self.rng.uniform(2, 5):.2f}s')
            return text, (self.lock, "radio timeout")
        gauges = {**self.levels, "chamber": self.levels[self.water]}
        facts = [f"gauge={name} height={height:.1f}m" for name, height in gauges.items()]
        facts.append(f"vessel={self.boat} position={self.place}")
        lines = [line("info", fact) for fact in self.shuffled(facts)]
        lines.append(line("info", f'msg="{self.note}" took={self.rng.randint(12, 2400)}ms'))
        return "\n".join(lines), (self.lock, sorted(facts), self.note)


ENVIRONMENTS = {"telescope": Telescope, "cold_store": ColdStore, "canal_lock": CanalLock}

"""Three small text environments that imitate noisy tools: a Wi-Fi controller, a pipetting rig and a mail server.

The seed fixes the task. The constructor's rng supplies all noise, including calls that fail and change nothing.
"""

import json
import random
from datetime import datetime, timedelta

from trl_agents import TimeStep


class _Tool:
    """Shared episode loop. Subclasses supply build, apply, won, facts and render."""

    max_steps = 8
    failure_rate = 0.15

    def __init__(self, rng):
        self.rng = rng

    def reset(self, seed, **_):
        self.steps = 0
        self.now = datetime(2025, 3, 1) + timedelta(seconds=self.rng.uniform(0, 90 * 86400))
        goal = self.build(random.Random(seed))
        return TimeStep(self.render(None), list(self.actions), goal=goal, state_key=self.facts())

    def step(self, action):
        self.steps += 1
        self.tick(0.4, 20)
        error = None
        if action not in self.actions:
            error = self.bad_command
        elif self.rng.random() < self.failure_rate:
            error = self.rng.choice(self.errors)
        else:
            self.apply(action)
        won = self.won()
        over = won or self.steps >= self.max_steps
        key = self.error_key(error) if error else self.facts()
        return TimeStep(
            self.render(error), list(self.actions), reward=float(won), terminated=over, success=won, state_key=key
        )

    def error_key(self, error):
        """By default a failed call shows its error and nothing about the state."""
        return f"error: {error}"

    def tick(self, low, high):
        self.now += timedelta(seconds=self.rng.uniform(low, high))
        return self.now

    def token(self, length, alphabet="0123456789abcdef"):
        return "".join(self.rng.choices(alphabet, k=length))

    def shuffled(self, items):
        items = list(items)
        self.rng.shuffle(items)
        return items


class WifiController(_Tool):
    """Move three access points onto separate channels through a controller's command line, which prints tables."""

    errors = ("Configuration database is locked by another session", "No response from access point")
    bad_command = "Invalid input detected"

    def build(self, task):
        wing = task.choice(["east", "west", "annex"])
        self.channels = dict.fromkeys((f"ap-{wing}-{n}" for n in (1, 2, 3)), task.choice([1, 6, 11]))
        self.clients = {name: task.randint(2, 30) for name in self.channels}
        self.actions = [f"ap {name} channel {way}" for name in list(self.channels)[:2] for way in ("next", "previous")]
        self.actions += [f"ap ap-{wing}-3 channel next", "show ap summary"]
        return f"Put each of the three {wing} access points on a different channel (1, 6, 11)."

    def apply(self, action):
        if action != "show ap summary":
            _, name, _, way = action.split()
            index = (1, 6, 11).index(self.channels[name]) + (1 if way == "next" else -1)
            self.channels[name] = (1, 6, 11)[min(2, index) if index >= 0 else 0]

    def won(self):
        return len(set(self.channels.values())) == 3

    def facts(self):
        return "; ".join(f"{name} channel={ch} clients={self.clients[name]}" for name, ch in self.channels.items())

    def render(self, error):
        head = f"Time source is NTP, {self.now:%H:%M:%S.%f}"[:-3] + f" UTC {self.now:%a %b %d %Y}"
        if error:
            return f"{head}\n% Error: {error} (txn {self.rng.randint(10000, 999999)})"
        lines = [head, "Number of APs: 3", "", f"{'AP Name':<14}{'Channel':>8}{'Clients':>9}{'RTT(ms)':>9}  State"]
        lines.append("-" * 52)
        for name, channel in self.shuffled(self.channels.items()):
            lines.append(f"{name:<14}{channel:>8}{self.clients[name]:>9}{self.rng.randint(1, 40):>9}  Registered")
        return "\n".join([*lines, "", f"Command completed in {self.rng.uniform(0.05, 2.5):.2f} sec"])


class PipettingRig(_Tool):
    """Fill two wells to exact volumes through an instrument that answers in JSON."""

    errors = ("TIP_PICKUP_FAILED", "PRESSURE_SENSOR_TIMEOUT")
    bad_command = "UNKNOWN_COMMAND"

    def build(self, task):
        self.plate = f"PL-{task.randint(1000, 9999)}"
        self.reagent = task.choice(["PBS", "Tris-HCl", "master mix"])
        first, second = task.choice([("A1", "A2"), ("B3", "B4"), ("C7", "D7")])
        self.volumes = {first: 0, second: 0}
        self.target = dict(zip(self.volumes, task.choice([(50, 25), (25, 50), (75, 25), (25, 75)]), strict=False))
        self.actions = [f"dispense {amount} uL into {well}" for well in self.volumes for amount in (25, 50)]
        self.actions += [f"empty {well}" for well in self.volumes]
        return f"Leave exactly {self.target[first]} uL in well {first} and {self.target[second]} uL in well {second}."

    def apply(self, action):
        words = action.split()
        well = words[-1]
        self.volumes[well] = 0 if words[0] == "empty" else min(100, self.volumes[well] + int(words[1]))

    def won(self):
        return self.volumes == self.target

    def facts(self):
        return f"{self.plate} {self.reagent} " + " ".join(f"{well}={ul}" for well, ul in self.volumes.items())

    def scramble(self, value):
        if isinstance(value, dict):
            return {key: self.scramble(item) for key, item in self.shuffled(value.items())}
        return [self.scramble(item) for item in self.shuffled(value)] if isinstance(value, list) else value

    def render(self, error):
        body = {
            "commandId": "-".join(self.token(n) for n in (8, 4, 4, 4, 12)),
            "completedAt": self.now.isoformat(timespec="milliseconds") + "Z",
            "durationMs": round(self.rng.lognormvariate(6.5, 0.6)),
            "status": "failed" if error else "succeeded",
        }
        if error:
            body["error"] = {"code": error, "traceId": self.token(32)}
        else:
            wells = [{"well": well, "volumeUl": ul, "capacityUl": 100} for well, ul in self.volumes.items()]
            body["result"] = {"plate": self.plate, "reagent": self.reagent, "wells": wells}
        return json.dumps(self.scramble(body))


class MailRelay(_Tool):
    """Drain a mail queue through the one relay that accepts mail, reading the daemon's log."""

    errors = ("lost connection with queue manager", "resource temporarily unavailable")
    bad_command = "unrecognized command"

    def build(self, task):
        self.queued = {domain: task.randint(2, 60) for domain in task.sample(["alder", "birch", "cedar", "elm"], 2)}
        self.held = {task.choice(list(self.queued))}
        self.relay, self.good = task.sample(["mx1", "mx2"], 2)
        self.actions = ["use relay mx1", "use relay mx2", "release held mail", "flush queue"]
        return "Deliver all queued mail. Held mail must be released first, and only one relay accepts mail."

    def apply(self, action):
        if action.startswith("use relay"):
            self.relay = action.split()[-1]
        elif action == "release held mail":
            self.held = set()
        elif self.relay == self.good:
            self.queued = {domain: count if domain in self.held else 0 for domain, count in self.queued.items()}

    def won(self):
        return not any(self.queued.values())

    def queues(self):
        return [
            f"domain={domain}.example, queue={'hold' if domain in self.held else 'deferred'}, messages={count}"
            for domain, count in self.queued.items()
        ]

    def facts(self):
        return f"relay={self.relay}; " + "; ".join(self.queues())

    def error_key(self, error):
        """The log lists the queues after an error too."""
        return f"error: {error}; {self.facts()}"

    def render(self, error):
        pid, request = self.rng.randint(900, 65000), self.token(10, "0123456789BCDFGHJKLMNPQRSTVWXYZbcdfghjk")
        messages = [f"warning: {error}; request dropped"] if error else []
        messages.append(f"relay={self.relay}.example:25, delay={self.rng.lognormvariate(-1, 1):.2g}")
        messages += self.shuffled(self.queues())
        return "\n".join(
            f"{self.tick(0, 0.6):%b %d %H:%M:%S} mail01 queuectl[{pid}]: {request}: {m}" for m in messages
        )


ENVIRONMENTS = {"wifi_controller": WifiController, "pipetting_rig": PipettingRig, "mail_relay": MailRelay}

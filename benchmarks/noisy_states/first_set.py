"""An order service, a shell and a warehouse robot. All their noise comes from the generator they are given."""

import json
import random
import string
import uuid
from datetime import datetime, timedelta

from trl_agents import TimeStep


class Service:
    """A simulated clock, and the sources of noise that the environments have in common."""

    def __init__(self, rng):
        self.rng = rng
        self.now = datetime(2025, 3, 3) + timedelta(seconds=rng.uniform(0, 30 * 86400))

    def wait(self, typical_ms):
        """Advances the clock by the agent's turn and one call, and returns the call's latency in milliseconds."""
        latency = typical_ms * self.rng.lognormvariate(0, 0.5)
        self.now += timedelta(seconds=self.rng.uniform(0.4, 6), milliseconds=latency)
        return latency

    def shuffled(self, value):
        if isinstance(value, dict):
            return {key: self.shuffled(value[key]) for key in self.shuffled(list(value))}
        if isinstance(value, list):
            return [self.shuffled(item) for item in self.rng.sample(value, len(value))]
        return value

    def result(self, observation, key, over=False, won=False, goal=""):
        return TimeStep(
            observation, self.actions, reward=float(won), terminated=over, success=won, goal=goal, state_key=key
        )


class OrderService(Service):
    """Correct a draft order and submit it, through a gateway that fails 15% of calls."""

    ERRORS = (
        ("502 Bad Gateway", "upstream connect error or disconnect/reset before headers"),
        ("503 Service Unavailable", "no healthy upstream"),
        ("429 Too Many Requests", "rate limit exceeded, try again shortly"),
    )

    def reset(self, seed, **_):
        task = random.Random(seed)
        self.number = task.randrange(40000, 99999)
        self.sku, self.other = (f"SKU-{number}" for number in task.sample(range(1000, 9999), 2))
        self.prices = {sku: task.randrange(4, 60) * 100 - 1 for sku in (self.sku, self.other)}
        self.quantities = {self.sku: task.randint(2, 5), self.other: task.randint(1, 4)}
        self.wanted = self.quantities[self.sku] + task.choice([-1, 1])
        self.stock = {sku: quantity + task.randint(2, 9) for sku, quantity in self.quantities.items()}
        self.status = "draft"
        path = f"/v1/orders/{self.number}"
        self.actions = [
            f"GET {path}",
            "GET /v1/inventory",
            f"POST {path}/items/{self.sku}/increment",
            f"POST {path}/items/{self.sku}/decrement",
            f"POST {path}/submit",
        ]
        goal = f"Submit order {self.number} with exactly {self.wanted} of {self.sku}."
        return self.respond("200 OK", self.order(), goal=goal)

    def step(self, action):
        if self.rng.random() < 0.15:
            status, message = self.rng.choice(self.ERRORS)
            return self.respond(status, {"error": message})
        show, inventory, more, fewer, submit = self.actions
        if action == show:
            return self.respond("200 OK", self.order())
        if action == inventory:
            levels = [{"sku": sku, "available": count} for sku, count in sorted(self.stock.items())]
            return self.respond("200 OK", {"inventory": levels})
        if action in (more, fewer):
            quantity = self.quantities[self.sku] + (1 if action == more else -1)
            if not 1 <= quantity <= self.stock[self.sku]:
                message = f"quantity must be between 1 and {self.stock[self.sku]}"
                return self.respond("422 Unprocessable Entity", {"error": message})
            self.quantities[self.sku] = quantity
            return self.respond("200 OK", self.order())
        if action == submit:
            self.status = "submitted"
            return self.respond("202 Accepted", self.order(), over=True, won=self.quantities[self.sku] == self.wanted)
        return self.respond("404 Not Found", {"error": "no such route"})

    def order(self):
        items = [
            {"sku": sku, "quantity": quantity, "unit_cents": self.prices[sku]}
            for sku, quantity in sorted(self.quantities.items())
        ]
        total = sum(item["quantity"] * item["unit_cents"] for item in items)
        return {"order": self.number, "status": self.status, "items": items, "total_cents": total}

    def respond(self, status, body, **outcome):
        latency = self.wait(45)
        meta = {"served_at": self.now.isoformat(timespec="milliseconds") + "Z", "took_ms": round(latency)}
        lines = [
            f"HTTP/1.1 {status}",
            f"Date: {self.now:%a, %d %b %Y %H:%M:%S} GMT",
            f"X-Request-Id: {uuid.UUID(int=self.rng.getrandbits(128), version=4)}",
            "",
            json.dumps(self.shuffled({**body, "meta": meta})),
        ]
        return self.result("\n".join(lines), f"{status}\n{json.dumps(body, sort_keys=True)}", **outcome)


class Shell(Service):
    """Bring back a daemon that has a full disk and no configuration."""

    def reset(self, seed, **_):
        task = random.Random(seed)
        self.unit = task.choice(["mailer", "indexer", "billingd", "thumbd"])
        self.host = f"app-{task.randint(1, 24):02d}"
        self.port = task.randrange(8000, 9000)
        self.core = f"core.{task.randrange(2000, 30000)}"
        self.files = {self.core: task.randint(900, 1800), "state.db": task.randint(100, 400)}
        self.files |= {f"segment-{number}.dat": task.randint(20, 90) for number in (1, 2)}
        self.capacity = sum(self.files.values())
        self.configured = False
        self.folder = f"/srv/{self.unit}"
        self.actions = [
            f"parallel du -m ::: {self.folder}/*",
            f"df -m {self.folder}",
            f"rm -v {self.folder}/{self.core}",
            f"cp -v /etc/{self.unit}.conf.bak /etc/{self.unit}.conf",
            f"time {self.unit} --daemon",
        ]
        self.wait(300)
        login = self.now - timedelta(seconds=self.rng.uniform(60, 9000))
        notice = f"*** {self.unit} is not running ***"
        text = f"Last login: {login:%a %b %d %H:%M:%S %Y}\n{notice}"
        return self.show(text, notice, goal=f"Get {self.unit} running on {self.host} again.")

    def step(self, action):
        latency = self.wait(120)
        usage, free, remove, restore, start = self.actions
        if action == usage:
            lines = [f"{size}\t{self.folder}/{name}" for name, size in sorted(self.files.items())]
            return self.show("\n".join(self.shuffled(lines)), "\n".join(lines))
        if action == start:
            return self.start(latency)
        if action == free:
            used = sum(self.files.values())
            text = "Filesystem 1M-blocks  Used Available Use% Mounted on\n"
            text += f"/dev/vdb1  {self.capacity:9} {used:5} {self.capacity - used:9} {used / self.capacity:4.0%} /srv"
        elif action == remove and self.core in self.files:
            del self.files[self.core]
            text = f"removed '{self.folder}/{self.core}'"
        elif action == remove:
            text = f"rm: cannot remove '{self.folder}/{self.core}': No such file or directory"
        elif action == restore:
            self.configured = True
            text = f"'/etc/{self.unit}.conf.bak' -> '/etc/{self.unit}.conf'"
        else:
            text = "bash: command not found"
        return self.show(text, text)

    def start(self, latency):
        won = self.configured and self.core not in self.files
        if won:
            message = f"INFO listening on port {self.port}"
        elif self.configured:
            message = f"FATAL write {self.folder}/state.db: No space left on device"
        else:
            message = f"FATAL open /etc/{self.unit}.conf: No such file or directory"
        source = f"{self.now:%b %d %H:%M:%S} {self.unit}[{self.rng.randrange(30000, 99999)}]"
        times = {"real": latency, "user": latency * self.rng.uniform(0.2, 0.6), "sys": self.rng.uniform(1, 12)}
        timing = "\n".join(f"{name}\t0m{ms / 1000:.3f}s" for name, ms in times.items())
        text = f"{source}: {message} run={self.rng.getrandbits(48):012x}\n\n{timing}"
        return self.show(text, f"{self.unit}: {message}", over=won, won=won)

    def show(self, text, key, **outcome):
        prompt = f"root@{self.host}:~#"
        return self.result(f"{text}\n[{self.now:%H:%M:%S}] {prompt}", f"{key}\n{prompt}", **outcome)


class WarehouseRobot(Service):
    """Drive to the cabinet that holds a part, and pick it. The map's rows run from north to south."""

    MOVES = (("north", -1, 0), ("south", 1, 0), ("west", 0, -1), ("east", 0, 1))

    def reset(self, seed, **_):
        task = random.Random(seed)
        cells = [(row, column) for row in range(2) for column in range(3)]
        self.position, first, second = task.sample(cells, 3)
        self.cabinets = {first: 1, second: 2}
        parts = [f"P-{number}" for number in task.sample(range(100, 999), 6)]
        self.bins = {number: {part: task.randint(1, 40) for part in parts[number - 1 :: 2]} for number in (1, 2)}
        self.part = task.choice(parts)
        self.name = f"amr-{task.randint(1, 12)}"
        self.actions = [f"move {name}" for name, *_ in self.MOVES] + [f"pick {self.part}"]
        return self.report("ready", goal=f"Find the cabinet that holds {self.part}, and pick one.")

    def step(self, action):
        for name, down, right in self.MOVES:
            if action == f"move {name}":
                row, column = self.position[0] + down, self.position[1] + right
                if not (0 <= row < 2 and 0 <= column < 3):
                    return self.report("aborted: wall ahead")
                self.position = (row, column)
                return self.report("waypoint reached")
        if action != f"pick {self.part}":
            return self.report("rejected: unknown command")
        cabinet = self.cabinets.get(self.position)
        if cabinet is None:
            return self.report("aborted: no cabinet in reach")
        if self.part not in self.bins[cabinet]:
            return self.report(f"aborted: {self.part} is not in cabinet {cabinet}")
        self.bins[cabinet][self.part] -= 1
        return self.report(f"picked 1 x {self.part} from cabinet {cabinet}", over=True, won=True)

    def report(self, event, **outcome):
        latency = self.wait(1800)
        marks = {**self.cabinets, self.position: "R"}
        rows = [" ".join(str(marks.get((row, column), ".")) for column in range(3)) for row in range(2)]
        view = "\n".join([f"cell: x={self.position[1]} y={self.position[0]}", *rows])
        cabinet = self.cabinets.get(self.position)
        tags = [f"{part} x{count}" for part, count in sorted(self.bins.get(cabinet, {}).items())]
        reader = f"rfid, cabinet {cabinet}: " if cabinet else "rfid: no tags"
        stamp = (self.now - datetime(1970, 1, 1)).total_seconds()
        command = "".join(self.rng.choices(string.digits + string.ascii_letters, k=11))
        header = f"[INFO] [{stamp:.6f}] [{self.name}]: {event} (cmd {command}, {latency / 1000:.2f} s)"
        text = f"{header}\n{view}\n{reader}{', '.join(self.shuffled(tags))}"
        return self.result(text, f"{self.name}: {event}\n{view}\n{reader}{', '.join(tags)}", **outcome)


ENVIRONMENTS = {"orders": OrderService, "shell": Shell, "warehouse": WarehouseRobot}

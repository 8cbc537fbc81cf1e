"""A help desk, a CI server and a booking site. All their noise comes from the generator they are given."""

import json
import random
import string
import uuid
from datetime import date, datetime, timedelta

from trl_agents import TimeStep


class Backend:
    """A simulated clock, and the sources of noise that the environments have in common."""

    def __init__(self, rng):
        self.rng = rng
        self.now = datetime(2025, 9, 1) + timedelta(seconds=rng.uniform(0, 20 * 86400))

    def elapse(self, typical_seconds):
        """Advances the clock by the agent's turn and one call, and returns the call's duration in seconds."""
        duration = typical_seconds * self.rng.lognormvariate(0, 0.4)
        self.now += timedelta(seconds=duration + self.rng.expovariate(1 / 4))
        return duration

    def mixed(self, items):
        return self.rng.sample(list(items), len(items))

    def token(self, length):
        return "".join(self.rng.choices(string.ascii_letters + string.digits, k=length))

    def result(self, observation, key, over=False, won=False, goal=""):
        return TimeStep(
            observation, self.actions, reward=float(won), terminated=over, success=won, goal=goal, state_key=key
        )


class HelpDesk(Backend):
    """Route one ticket to its team. Only the ticket at the front of the queue can be assigned."""

    SUBJECTS = (
        ("Charged twice for March", "billing"),
        ("Invoice has the wrong VAT number", "billing"),
        ("Refund has not arrived", "billing"),
        ("VPN drops every 10 minutes", "network"),
        ("No Wi-Fi on floor 3", "network"),
        ("DNS lookups time out", "network"),
    )

    def reset(self, seed, **_):
        task = random.Random(seed)
        first = task.randrange(10000, 90000)
        self.queue = [first + offset for offset in task.sample(range(40), 3)]
        self.tickets = dict(zip(self.queue, task.sample(self.SUBJECTS, 3), strict=True))
        self.watchers = {number: task.sample(["ana", "bo", "chidi", "dev", "eli"], 3) for number in self.queue}
        self.target = task.choice(self.queue[1:])
        self.actions = ["list_queue()", "get_front()", "defer_front()", 'assign("billing")', 'assign("network")']
        goal = f"Assign ticket {self.target} to the right team, and give no ticket to a wrong one."
        return self.reply({"ok": True, "queue": list(self.queue)}, goal=goal)

    def step(self, action):
        front = self.queue[0]
        subject, right_team = self.tickets[front]
        if action == "get_front()":
            return self.reply({"ok": True, "id": front, "subject": subject, "watchers": sorted(self.watchers[front])})
        if action not in self.actions:
            return self.reply({"ok": False, "error": "unknown_method"})
        if action == "defer_front()":
            self.queue.append(self.queue.pop(0))
        if not action.startswith("assign"):
            return self.reply({"ok": True, "queue": list(self.queue)})
        team = action.split('"')[1]
        self.queue.pop(0)
        body = {"ok": True, "id": front, "assigned_to": team, "queue": list(self.queue)}
        right = team == right_team
        return self.reply(body, over=front == self.target or not right, won=front == self.target and right)

    def reply(self, body, **outcome):
        duration = self.elapse(0.08)
        fields = {
            **body,
            "request_id": f"req_{self.token(14)}",
            "ts": int((self.now - datetime(1970, 1, 1)).total_seconds() * 1000),
            "duration": f"{duration * 1000:.1f}ms",
        }
        if "watchers" in fields:
            fields["watchers"] = self.mixed(fields["watchers"])
        text = json.dumps(dict(self.mixed(fields.items())), separators=(",", ":"))
        return self.result(text, json.dumps(body, sort_keys=True), **outcome)


class CIServer(Backend):
    """Get a merge request through its pipeline, with a client that fails in 15% of calls."""

    ERRORS = (
        "context deadline exceeded (Client.Timeout exceeded while awaiting headers)",
        "500 Internal Server Error",
        "read: connection reset by peer",
    )

    def reset(self, seed, **_):
        task = random.Random(seed)
        self.request = task.randrange(200, 4000)
        self.pipeline = task.randrange(700000, 999999)
        self.commit = f"{task.getrandbits(32):08x}"
        self.tests = {name: task.randint(8, 140) for name in task.sample(["api", "auth", "cli", "db", "mail"], 3)}
        self.size = task.randint(1200, 9000)
        self.jobs = dict.fromkeys(["build", "lint", "test"], "pending")
        self.jobs[task.choice(["build", "lint"])] = "passed"
        self.actions = ["ci status", "ci run lint", "ci run build", "ci run test", f"ci merge {self.request}"]
        return self.status(goal=f"Merge request !{self.request}. All its jobs have to pass first.")

    def step(self, action):
        if self.rng.random() < 0.15:
            return self.log([f"error: {self.rng.choice(self.ERRORS)}"], seconds=5)
        if action not in self.actions:
            return self.log(["error: unknown command"])
        if action == "ci status":
            return self.status()
        if action.startswith("ci run"):
            return self.run(action.split()[-1])
        waiting = [f"  {job}: {state}" for job, state in self.jobs.items() if state != "passed"]
        if waiting:
            return self.log([f"error: !{self.request} is blocked by required jobs"], waiting)
        return self.log([f"Merged !{self.request} ({self.commit}) into main"], over=True, won=True)

    def status(self, **outcome):
        jobs = [f"  {job}: {state}" for job, state in self.jobs.items()]
        return self.log([f"Pipeline #{self.pipeline} for !{self.request} at {self.commit}"], jobs, **outcome)

    def run(self, job):
        if job == "test" and self.jobs["build"] != "passed":
            return self.log(["error: job test needs the artifacts of job build"])
        self.jobs[job] = "passed"
        details = {
            "lint": ["0 errors, 0 warnings"],
            "build": [f"uploaded app-{self.commit}.tar.gz ({self.size} kB)"],
            "test": [f"tests/{name}: {count} passed" for name, count in self.tests.items()],
        }[job]
        heading = f"Job {job} of pipeline #{self.pipeline} passed"
        lines = [f"Running on runner-{self.token(8)} (slot {self.rng.randint(0, 3)})"]
        for detail in self.mixed(details):
            duration = self.elapse(12)
            lines.append(f"{self.now.isoformat(timespec='microseconds')}Z {detail} in {duration:.2f}s")
        lines += [heading, self.footer(0.3)]
        return self.result("\n".join(lines), "\n".join([*sorted(details), heading]))

    def log(self, lines, unordered=(), seconds=0.3, **outcome):
        text = "\n".join([*lines, *self.mixed(unordered), self.footer(seconds)])
        return self.result(text, "\n".join([*lines, *sorted(unordered)]), **outcome)

    def footer(self, seconds):
        duration = self.elapse(seconds)
        trace = f"{self.rng.getrandbits(128):032x}"
        return f"{self.now:%Y/%m/%d %H:%M:%S} trace_id={trace} elapsed={duration * 1000:.0f}ms"


class BookingSite(Backend):
    """Book a given room for a given number of nights, without going over a prepaid balance."""

    def reset(self, seed, **_):
        task = random.Random(seed)
        self.hotel = task.choice(["Harbour Inn", "Hotel Alpina", "The Old Mill", "Casa Verde"])
        self.arrival = date(2025, 11, 1) + timedelta(days=task.randrange(50))
        self.rates = {number: task.randrange(70, 130) for number in task.sample(range(101, 125), 2)}
        amenities = ["Wi-Fi", "balcony", "bathtub", "desk", "minibar", "safe"]
        self.amenities = {number: task.sample(amenities, 3) for number in self.rates}
        self.nights = 1
        self.wanted = (task.choice(list(self.rates)), task.randint(1, 2))
        self.balance = self.rates[self.wanted[0]] * self.wanted[1] + task.randrange(5, 60)
        self.room = None
        self.actions = [f"click[Room {number}]" for number in sorted(self.rates)]
        self.actions += ["click[Add a night]", "click[Remove a night]", "click[Book now]"]
        goal = f"Book room {self.wanted[0]} at {self.hotel} from {self.arrival} for {self.wanted[1]} night(s)."
        return self.page(goal=goal)

    def step(self, action):
        if action not in self.actions:
            return self.page("There is no such button.")
        if action == "click[Book now]":
            return self.book()
        if action == "click[Add a night]":
            self.nights = min(self.nights + 1, 3)
        elif action == "click[Remove a night]":
            self.nights = max(self.nights - 1, 1)
        else:
            self.room = sorted(self.rates)[self.actions.index(action)]
        return self.page()

    def book(self):
        if self.room is None:
            return self.page("Please choose a room first.")
        total = self.rates[self.room] * self.nights
        if total > self.balance:
            return self.page(f"Your balance is EUR {total - self.balance}.00 short.")
        self.balance -= total
        return self.page("Your booking is confirmed.", over=True, won=(self.room, self.nights) == self.wanted)

    def page(self, notice="", **outcome):
        duration = self.elapse(0.2)
        top = [f"{self.hotel} | Check-in {self.arrival:%d %b %Y} | Nights: {self.nights} (at most 3)"]
        top += [notice] if notice else []
        choice = f"room {self.room}, EUR {self.rates[self.room] * self.nights}.00" if self.room else "none"
        bottom = f"Your selection: {choice} | Prepaid balance: EUR {self.balance}.00"
        footer = [
            f"Prices as of {self.now:%I:%M %p}, held until {self.now + timedelta(minutes=15):%I:%M %p}.",
            f"Rendered in {duration:.3f} s. Reference: {uuid.UUID(int=self.rng.getrandbits(128), version=4)}",
        ]
        text = "\n".join([*top, *self.listing(self.mixed), bottom, *footer])
        return self.result(text, "\n".join([*top, *self.listing(sorted), bottom]), **outcome)

    def listing(self, arrange):
        return [
            f"* Room {number}: EUR {self.rates[number]}.00 a night ({', '.join(arrange(self.amenities[number]))})"
            for number in arrange(self.rates)
        ]


ENVIRONMENTS = {"helpdesk": HelpDesk, "ci": CIServer, "booking": BookingSite}

"""Tasks in which the right action has to be looked up first, so that guessing is all that pays at the start.

A task's `seed` decides its answer, and details that do not matter. No episode needs more than half of `STEP_LIMIT`.
"""

import random

from trl_agents import TimeStep

STEP_LIMIT = 10


class Desk:
    """Read the ticket, look up its order, do what the record says, and close. Guessing wins a third."""

    FIXES = ("refund", "replace", "escalate")
    ACTIONS = ("read ticket", "look up order", *FIXES, "close ticket")
    CUSTOMERS = ("Ana", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ivy", "Jo", "Kim", "Lee")

    def reset(self, seed: int) -> TimeStep:
        rng = random.Random(seed)
        self.customer = rng.choice(self.CUSTOMERS)
        self.order = rng.randrange(100, 999)
        self.fix = self.FIXES[seed % 3]
        self.has_read = False
        self.done: str | None = None
        goal = "Resolve the ticket as the order record says, then close it."
        return TimeStep(f"New ticket from {self.customer}.", self.ACTIONS, goal=goal)

    def step(self, action: str) -> TimeStep:
        if action == "close ticket":
            won = self.done == self.fix
            return TimeStep("Closed.", reward=float(won), terminated=True, success=won)
        return TimeStep(self._answer(action), self.ACTIONS)

    def _answer(self, action: str) -> str:
        if action == "read ticket":
            self.has_read = True
            return f"{self.customer}: there is a problem with order {self.order}."
        if action == "look up order":
            return f"Order {self.order}: policy says {self.fix}." if self.has_read else "Error: no order number known."
        if self.done:
            return "Error: already handled."
        self.done = action
        return f"Done: {action}."

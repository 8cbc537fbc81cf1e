"""An expert that searches for objects, as a policy must. An expert that knows their places cannot be imitated."""

import random
from collections.abc import Iterable, Sequence

from trl_agents.envs.alfworld.engine import Fact
from trl_agents.envs.alfworld.expert import Expert, Goal


class SearchingExpert:
    """Chooses the expert's actions in one episode. It knows where an object is only once the agent has looked there.

    Args:
        seed: The seed for the order in which places are searched.
    """

    def __init__(self, goal: Goal, seed: int) -> None:
        self._goal = goal
        self._seed = seed
        self._searched: set[str] = set()

    def action(self, facts: Iterable[Fact], commands: Sequence[str]) -> str | None:
        """Return the advised action. Call this in every state, whether or not the agent follows the advice."""
        facts = set(facts)
        # A place can be examined only while the agent is at it.
        here = {command.removeprefix("examine ") for command in commands if command.startswith("examine ")}
        self._searched |= {place for place in here if f"open {place}" not in commands}
        known = [fact for fact in facts if fact[0] != "inreceptacle" or fact[2] in self._searched]
        return Expert(self._goal, known, commands).action() or self._search(facts, commands)

    def _search(self, facts: set[Fact], commands: Sequence[str]) -> str | None:
        """Return a move to an unsearched place, preferring the types that can hold the missing object."""
        holding = any(fact[0] == "holds" for fact in facts)
        missing = self._goal.lamp if holding and self._goal.lamp else self._goal.thing
        kinds = {fact[1]: fact[2] for fact in sorted(facts) if fact[0] == "receptacletype"}
        places = list(kinds)
        random.Random(self._seed).shuffle(places)
        left = [place for place in places if place not in self._searched]
        likely = [place for place in left if ("cancontain", kinds[place], missing) in facts] or left
        moves = (f"{verb} {place}" for verb in ("open", "go to") for place in likely)
        return next((move for move in moves if move in commands), None)

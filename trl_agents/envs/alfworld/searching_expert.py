"""An expert that has to find things, as a policy does. One that walks straight to them cannot be imitated."""

import random
from collections.abc import Iterable, Sequence

from trl_agents.envs.alfworld.engine import Fact
from trl_agents.envs.alfworld.expert import Expert, Goal


class SearchingExpert:
    """Advice for one episode. It knows where a thing is only once the agent has looked there.

    Args:
        seed: Decides the order in which places are searched.
    """

    def __init__(self, goal: Goal, seed: int) -> None:
        self._goal, self._seed = goal, seed
        self._searched: set[str] = set()

    def action(self, facts: Iterable[Fact], commands: Sequence[str]) -> str | None:
        """Call this in every state of the episode, whether or not the agent follows the advice."""
        facts = set(facts)
        # A place can be examined only from in front of it.
        here = {command.removeprefix("examine ") for command in commands if command.startswith("examine ")}
        self._searched |= {place for place in here if f"open {place}" not in commands}
        known = [fact for fact in facts if fact[0] != "inreceptacle" or fact[2] in self._searched]
        return Expert(self._goal, known, commands).action() or self._search(facts, commands)

    def _search(self, facts: set[Fact], commands: Sequence[str]) -> str | None:
        """Go on to a place that has not been searched, first among the kinds that can hold what is missing."""
        holding = any(fact[0] == "holds" for fact in facts)
        missing = self._goal.lamp if holding and self._goal.lamp else self._goal.thing
        kinds = {fact[1]: fact[2] for fact in sorted(facts) if fact[0] == "receptacletype"}
        places = list(kinds)
        random.Random(self._seed).shuffle(places)
        left = [place for place in places if place not in self._searched]
        likely = [place for place in left if ("cancontain", kinds[place], missing) in facts] or left
        moves = (f"{verb} {place}" for verb in ("open", "go to") for place in likely)
        return next((move for move in moves if move in commands), None)

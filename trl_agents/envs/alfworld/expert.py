"""An expert for ALFWorld's six task types. It reads the hidden state, so it needs no planner and no history."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trl_agents.envs.alfworld.engine import Fact

# For each state that a goal can ask for: the verb that causes it, and the receptacle types where that verb works.
_TREATMENTS = {
    "isclean": ("clean", ("sinktype", "sinkbasintype")),
    "ishot": ("heat", ("microwavetype",)),
    "iscool": ("cool", ("fridgetype",)),
}


@dataclass(frozen=True)
class Goal:
    """Objects of type `thing`, in `state` if it is set, must be in one `receptacle` or held under a `lamp`."""

    thing: str
    state: str | None
    receptacle: str | None
    lamp: str | None


def read_goal(problem: str) -> Goal | None:
    """Return the goal of a PDDL problem, or None if it is not one of ALFWorld's task types."""
    text = problem.lower().partition("(:goal")[2]
    things = dict(re.findall(r"\(objecttype\s+(\?\S+)\s+([^\s)]+)", text))
    receptacle = re.search(r"\(receptacletype\s+\?\S+\s+([^\s)]+)", text)
    toggled = re.search(r"\(istoggled\s+(\?[^\s)]+)", text)
    lamp = things.pop(toggled[1], None) if toggled else None
    if len(set(things.values())) != 1 or not (receptacle or lamp):
        return None
    state = next((state for state in _TREATMENTS if f"({state} " in text), None)
    return Goal(next(iter(things.values())), state, receptacle[1] if receptacle else None, lamp)


class Expert:
    """Chooses the expert's action in one state."""

    def __init__(self, goal: Goal, facts: Iterable[Fact], commands: Sequence[str]) -> None:
        self._goal = goal
        self._commands = commands
        self._facts: dict[str, list[Fact]] = defaultdict(list)
        for predicate, *arguments in sorted(facts):
            self._facts[predicate].append(tuple(arguments))
        self._held = next((thing for _, thing in self._facts["holds"]), None)
        self._wanted = self._left("objecttype", goal.thing)

    def describe(self) -> str:
        """Describe what the agent holds and where the task's objects are."""
        lines = [f"You hold the {self._held}." if self._held else "You hold nothing."]
        for thing in [*self._wanted, *self._left("objecttype", self._goal.lamp)]:
            lines += [f"The {thing} is at the {place}." for place in self._right("inreceptacle", thing)]
            lines += [f"The {thing} is {state[2:]}." for state in _TREATMENTS if (thing,) in self._facts[state]]
        return " ".join(lines)

    def action(self) -> str | None:
        goal = self._goal
        held = self._held
        targets = self._left("receptacletype", goal.receptacle)
        # Two objects must end up in the same receptacle, so prefer the receptacle that already has the most.
        most = max(map(len, map(self._delivered, targets)), default=0)
        targets = [target for target in targets if len(self._delivered(target)) == most]

        if held is None:
            done = self._delivered(targets[0]) if targets else []
            spots = [(t, p) for t in self._wanted if t not in done for p in self._right("inreceptacle", t)]
            return self._do([(place, [f"take {thing} from {place}"]) for thing, place in spots])
        if held not in self._wanted:
            kinds = [k for kind in self._right("objecttype", held) for k in self._left("cancontain", kind)]
            return self._put_down(held, [place for kind in kinds for place in self._left("receptacletype", kind)])
        if goal.lamp:
            lamps = self._left("objecttype", goal.lamp)
            return self._do([(p, [f"use {lamp}"]) for lamp in lamps for p in self._right("inreceptacle", lamp)])
        if goal.state and (held,) not in self._facts[goal.state]:
            verb, kinds_of_place = _TREATMENTS[goal.state]
            places = [place for kind in kinds_of_place for place in self._left("receptacletype", kind)]
            return self._do([(place, [f"{verb} {held} with {place}"]) for place in places])
        return self._put_down(held, targets)

    def _delivered(self, target: str) -> list[str]:
        state = self._goal.state
        ready = [thing for thing in self._wanted if state is None or (thing,) in self._facts[state]]
        return [thing for thing in ready if target in self._right("inreceptacle", thing)]

    def _put_down(self, thing: str, places: Iterable[str]) -> str | None:
        return self._do([(place, [f"move {thing} to {place}", f"put {thing} in/on {place}"]) for place in places])

    def _do(self, options: Sequence[tuple[str, list[str]]]) -> str | None:
        """Return an option's command if one is admissible, or else a command that opens or goes to its place.

        Each option is a place and the possible wordings of the command to give there.
        """
        here = {location for _, location in self._facts["atlocation"]}
        away = [place for place, _ in options if here.isdisjoint(self._right("receptacleatlocation", place))]
        candidates = [
            *(command for _, commands in options for command in commands),
            *(f"open {place}" for place, _ in options),
            *(f"go to {place}" for place in away),
        ]
        return next((command for command in candidates if command in self._commands), None)

    def _left(self, predicate: str, right: str | None) -> list[str]:
        return [a for a, b in self._facts[predicate] if b == right]

    def _right(self, predicate: str, left: str) -> list[str]:
        return [b for a, b in self._facts[predicate] if a == left]

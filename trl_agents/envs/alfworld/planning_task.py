"""A translated planning task in Fast Downward's SAS format. A state is the bits of one integer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

# A variable and its value. Value 0 is an atom and 1 its negation, since translation generates no invariants.
Assignment = tuple[int, int]
_STATE_CACHE_SIZE = 512


class Condition(NamedTuple):
    """A condition that holds in a state if `state & mask == bits`."""

    mask: int
    bits: int

    @classmethod
    def of(cls, assignments: Iterable[Assignment]) -> "Condition":
        mask = 0
        bits = 0
        for variable, value in assignments:
            mask |= 1 << variable
            bits |= value << variable
        return cls(mask, bits)


class Effect(NamedTuple):
    condition: Condition
    variable: int
    value: int


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    effects: tuple[Effect, ...]


class PlanningTask:
    """The operators, axioms and goal of one game. It is stateless, so any number of episodes can share it.

    Attributes:
        atoms: For each variable, its atom, as in "opened(fridge)".
    """

    def __init__(self, sas: str) -> None:
        self.atoms: list[str] = []
        self._layers: list[int] = []
        operators = []
        axioms = []
        for kind, lines in _sections(sas):
            if kind == "variable":
                _, layer, _, *values = lines
                if len(values) != 2 or values[1] != f"Negated{values[0]}":
                    raise ValueError("its goal is met from the start, or can never be met")
                self._layers.append(int(layer))
                self.atoms.append(values[0].removeprefix("Atom "))
            elif kind == "state":
                self._first = Condition.of(enumerate(map(int, lines))).bits
            elif kind == "goal":
                self._goal = Condition.of(_pairs(lines[1:]))
            elif kind == "operator":
                operators.append(_read_operator(lines))
            elif kind == "rule":
                variable, _, value = map(int, lines[-1].split())
                axioms.append(Effect(Condition.of(_pairs(lines[1:-1])), variable, value))

        # Sort in the order in which the planner lists applicable operators, because the first one is taken when two
        # operators have the same command.
        operators.sort(key=lambda pair: pair[0])
        self._operators = [operator for _, operator in operators]
        self._guarded = _by_guard([preconditions for preconditions, _ in operators])
        self._derived = Condition.of((i, 0) for i, layer in enumerate(self._layers) if layer >= 0).mask
        self._axioms = [
            [a for a in axioms if self._layers[a.variable] == layer and a.value != self._first >> a.variable & 1]
            for layer in range(max(self._layers) + 1)
        ]
        self.start = self._derive(self._first)
        self.applicable = lru_cache(maxsize=_STATE_CACHE_SIZE)(self._applicable)

    def _applicable(self, state: int) -> list[Operator]:
        candidates = (members for (mask, bits), members in self._guarded if state & mask == bits)
        numbers = [number for members in candidates for mask, bits, number in members if state & mask == bits]
        return [self._operators[number] for number in sorted(numbers)]

    def successor(self, state: int, operator: Operator) -> int:
        return self._derive(_apply(state, operator.effects))

    def is_goal(self, state: int) -> bool:
        return state & self._goal.mask == self._goal.bits

    def _derive(self, state: int) -> int:
        """Reset the derived variables to their defaults, then apply each layer's axioms until nothing changes."""
        state = state & ~self._derived | self._first & self._derived
        for layer in self._axioms:
            while True:
                changed = _apply(state, layer)
                if changed == state:
                    break
                state = changed
        return state


def _by_guard(preconditions: list[list[Assignment]]) -> list[tuple[Condition, list[tuple[int, int, int]]]]:
    """Group each operator's condition and number by its guard: its most widely needed atom, such as a location.

    Few guards hold in any one state, so most of the thousands of operators are never checked.
    """
    uses = Counter(pair for pairs in preconditions for pair in pairs if pair[1] == 0)
    groups = defaultdict(list)
    for number, pairs in enumerate(preconditions):
        guard = (max(pairs, key=uses.__getitem__),) if pairs else ()
        groups[guard].append((*Condition.of(pairs), number))
    return [(Condition.of(guard), members) for guard, members in groups.items()]


def _apply(state: int, effects: Iterable[Effect]) -> int:
    after = state
    for (mask, bits), variable, value in effects:
        if state & mask == bits:
            after = after & ~(1 << variable) | value << variable
    return after


def _sections(sas: str) -> Iterator[tuple[str, list[str]]]:
    for section in f"\n{sas}".split("\nbegin_")[1:]:
        kind, *lines = section.partition("\nend_")[0].split("\n")
        yield kind, lines


def _pairs(lines: Iterable[str]) -> list[Assignment]:
    return [(int(variable), int(value)) for variable, value in map(str.split, lines)]


def _read_operator(lines: list[str]) -> tuple[list[Assignment], Operator]:
    """Parse an operator. Its lines are a name, counted prevail conditions, counted effects and a cost."""
    count = int(lines[1])
    preconditions = _pairs(lines[2 : 2 + count])
    effects = []
    for line in lines[3 + count : -1]:
        _, *conditions, variable, before, after = map(int, line.split())
        effects.append(Effect(Condition.of(zip(conditions[::2], conditions[1::2], strict=True)), variable, after))
        if before != -1:
            preconditions.append((variable, before))
    return sorted(preconditions), Operator(lines[0], tuple(effects))

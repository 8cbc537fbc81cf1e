"""Worlds so small that the true advantage of an action can be computed, and episodes in them."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache

from trl_agents.episodes import Decision, Episode, Step

REWARD = 10.0
# A probability, the next hidden state or None at the end, and the reward.
Outcome = tuple[float, Hashable | None, float]
# From the hidden state, and what an agent with a short memory knows, to the probability of each action.
Policy = Callable[[Hashable, Hashable], Sequence[float]]


class World(ABC):
    start: Hashable
    limit: int
    actions: tuple[str, ...]

    @abstractmethod
    def observe(self, state: Hashable) -> str: ...

    @abstractmethod
    def outcomes(self, state: Hashable, action: str) -> list[Outcome]: ...


class Shop(World):
    """The item page of the paper's Figure 2. It never shows the picked options, and buying needs both right."""

    start, limit = ("", ""), 6
    actions = ("blue", "teal", "large", "small", "buy")

    def observe(self, state):
        return "item page"

    def outcomes(self, state, action):
        if action == "buy":
            return [(1.0, None, REWARD * (state == ("blue", "large")))]
        return [(1.0, (action, state[1]) if action in ("blue", "teal") else (state[0], action), 0.0)]


@dataclass(frozen=True)
class KeyAndDoor(World):
    """Three rooms in a row. "use" takes the key in the first, and opens the door in the last if the key is held.

    With the chance `slip`, an action does nothing.
    """

    key_is_shown: bool = False
    slip: float = 0.0
    start, limit = (1, False), 12
    actions = ("left", "right", "use")

    def observe(self, state):
        room, has_key = state
        return f"room {room}" + " with the key" * (has_key and self.key_is_shown)

    def outcomes(self, state, action):
        room, has_key = state
        after = (
            min(max(room + {"left": -1, "right": 1}.get(action, 0), 0), 2),
            has_key or (action, room) == ("use", 0),
        )
        won = (action, room, has_key) == ("use", 2, True)
        return [(1 - self.slip, None if won else after, REWARD * won), (self.slip, state, 0.0)]


def action_values(world: World, gamma: float, policy: Callable[[Hashable], Sequence[float]] | None = None) -> Callable:
    """Q(hidden state, step) for each action, by dynamic programming: of the policy, or of the best one if None."""

    @cache
    def q(state: Hashable, t: int) -> list[float]:
        outcomes = (world.outcomes(state, action) for action in world.actions)
        return [sum(p * (reward + gamma * v(after, t + 1)) for p, after, reward in some) for some in outcomes]

    def v(state: Hashable | None, t: int) -> float:
        if state is None or t == world.limit:
            return 0.0
        values = q(state, t)
        return (
            max(values) if policy is None else sum(p * value for p, value in zip(policy(state), values, strict=True))
        )

    return q


def play(world: World, policy: Policy, index: int, rng: random.Random) -> tuple[Episode, list[tuple]]:
    """An episode, and for each step its hidden state, what the agent knew, and the number of its action."""
    state, steps, trace = world.start, [], []
    while state is not None and len(steps) < world.limit:
        # As with the trainers' default `history_length`.
        known = (world.observe(state), *((step.observation, step.action) for step in steps[-2:]))
        (choice,) = rng.choices(range(len(world.actions)), policy(state, known))
        outcomes = world.outcomes(state, world.actions[choice])
        ((_, after, reward),) = rng.choices(outcomes, [p for p, _, _ in outcomes])
        ended, cut_off = after is None, len(steps) + 1 == world.limit
        seen, decision = "" if ended else world.observe(after), Decision(world.actions[choice])
        steps.append(Step(known[0], world.actions, decision, reward, ended, cut_off, seen, world.actions))
        trace.append((state, known, choice))
        state = after
    return Episode(0, index, tuple(steps), success=steps[-1].reward > 0), trace

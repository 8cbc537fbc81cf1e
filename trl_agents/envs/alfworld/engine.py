"""The interface of a game engine, and the stock engine: textworld's `PddlEnv` with alfworld's entity names."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from trl_agents.envs.alfworld.games import Game

# A predicate and its arguments, by the names that the agent sees.
Fact = tuple[str, ...]


class View(NamedTuple):
    text: str
    commands: tuple[str, ...]
    won: bool


class Engine(Protocol):
    def start(self, game: Game) -> View: ...

    def step(self, command: str) -> View: ...

    def facts(self) -> Iterable[Fact]:
        """Return the facts that hold in the current state, for an expert."""

    def close(self) -> None: ...


@contextmanager
def keeping_argv() -> Iterator[None]:
    """Restore `sys.argv` after the block, because the PDDL translator overwrites it."""
    argv = sys.argv
    try:
        yield
    finally:
        sys.argv = argv


# Each `PddlEnv` keeps a copy of the planner's library on disk until the process ends, so closed ones are reused.
_spare: dict[bool, list[Any]] = {False: [], True: []}


class StockEngine:
    def __init__(self, with_facts: bool = False) -> None:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        self._spare = _spare[with_facts]
        infos = textworld.EnvInfos(won=True, admissible_commands=True, facts=with_facts)
        self._env = self._spare.pop() if self._spare else AlfredDemangler(textworld.envs.PddlEnv(infos))
        self._game: Game | None = None

    def start(self, game: Game) -> View:
        with keeping_argv():
            if game != self._game:
                self._env.load({"pddl_domain": game.domain, "grammar": game.grammar, "pddl_problem": game.problem})
                self._game = game
            return self._view(self._env.reset())

    def step(self, command: str) -> View:
        return self._view(self._env.step(command)[0])

    def facts(self) -> Iterable[Fact]:
        return [(fact.name, *(name.strip() for name in fact.names)) for fact in self._state["facts"]]

    def close(self) -> None:
        if self._env is not None:
            self._spare.append(self._env)
        self._env = None

    def _view(self, state: Any) -> View:
        self._state = state
        return View(state.feedback, tuple(state["admissible_commands"]), bool(state["won"]))

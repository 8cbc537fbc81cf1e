"""What the trainers ask of an environment."""

from collections.abc import Callable
from typing import Any, Protocol

from trl_agents.episodes import TimeStep

# What the built-in suites pay for a solved task, as in the SHADOW paper's runs.
SUCCESS_REWARD = 10.0


class Environment(Protocol):
    """Two methods, on text. An instance is reset many times; a `close()` method, if there is one, is called last."""

    def reset(self, *args: Any, **task: Any) -> TimeStep:
        """Start an episode. The keywords are the columns of one row of the task dataset."""

    def step(self, action: str) -> TimeStep:
        """Take an action, which need not be admissible when the model writes its own."""


EnvironmentFactory = Callable[[], Environment]

"""The ALFWorld suite: a set of games, their tasks, and a factory of environments."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from datasets import Dataset

from trl_agents._utils.checks import check_choice, check_count
from trl_agents._utils.extras import require
from trl_agents._utils.hashing import checksum
from trl_agents.envs.alfworld.demo_games import DemoGames
from trl_agents.envs.alfworld.engine import StockEngine
from trl_agents.envs.alfworld.environment import ALFWorldEnvironment
from trl_agents.envs.alfworld.fast_engine import GAMES_IN_MEMORY, FastEngine, unknown_versions
from trl_agents.envs.alfworld.games import SPLITS, TASK_TYPES, GameFolder, Games, playable, task_type
from trl_agents.envs.caches import cache_folder
from trl_agents.envs.suite import Suite

logger = logging.getLogger(__name__)


class ALFWorld(Suite):
    """ALFWorld's text games: a factory of environments, and their tasks.

    Args:
        data_dir: The folder that holds `json_2.1.1`. By default `$ALFWORLD_DATA`, or else `~/.cache/alfworld`.
        engine: "fast", or "stock" for textworld's own. Both give the same text. The fast engine needs the textworld
            version in constraints.txt, and otherwise the stock one is used.
        expert: "knowing" walks straight to what the task needs. "searching" has to find it, so it can be imitated.
        cache_dir: Where the fast engine caches compiled games. By default `~/.cache/trl_agents/alfworld`.
        games_in_memory: How many compiled games each process keeps. Raise it if few games are played many times.

    Attributes:
        engine: The engine in use. It is "stock" if the fast engine does not support the installed textworld.
    """

    # Loading a game takes a large fraction of a second, so the trainers use worker processes.
    slow = True
    # The SHADOW and GiGPO papers report valid_seen.
    split_names: ClassVar[Mapping[str, str]] = {"test": "valid_seen", "validation": "valid_unseen"}

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        engine: str = "fast",
        expert: str = "knowing",
        cache_dir: str | Path | None = None,
        games_in_memory: int = GAMES_IN_MEMORY,
    ) -> None:
        check_count("games_in_memory", games_in_memory)
        self._set_options(engine, expert)
        self._games_in_memory = games_in_memory
        self._cache_dir: Path | None = cache_folder("alfworld", cache_dir)
        self.games: Games = GameFolder(data_dir)

    @classmethod
    def demo(cls, *, engine: str = "fast", expert: str = "knowing") -> "ALFWorld":
        """Return a built-in kitchen with games of all six types, under the real rules. It needs no download."""
        suite = cls.__new__(cls)
        suite._set_options(engine, expert)
        suite.games = DemoGames()
        suite._cache_dir = None
        suite._games_in_memory = GAMES_IN_MEMORY
        return suite

    def __repr__(self) -> str:
        return "ALFWorld.demo()" if isinstance(self.games, DemoGames) else "ALFWorld()"

    def __call__(self) -> ALFWorldEnvironment:
        is_fast = self.engine == "fast"
        engine = FastEngine(self._cache_dir, self._games_in_memory) if is_fast else StockEngine(self.wants_expert)
        return ALFWorldEnvironment(self.games, engine, self.wants_expert, self._searching)

    def tasks(self, split: str, task_types: Sequence[str] | str = TASK_TYPES) -> Dataset:
        """Return the games that the official loader keeps, sorted, with their `task_type` and `wording`.

        Args:
            split: An official name, or "test" for valid_seen and "validation" for valid_unseen.
            task_types: Which of the six task types to keep.
        """
        check_choice("split", split, [*SPLITS, *self.split_names])
        kinds = [task_types] if isinstance(task_types, str) else task_types
        for kind in kinds:
            check_choice("task_types", kind, TASK_TYPES)
        wordings = playable(self.games, self.split_names.get(split, split), kinds)
        if len(set(wordings.values())) > 1:
            logger.warning(
                f'The split {split!r} mixes games that say "put X in/on Y" with games that say "move X to Y". An '
                "agent that learns one fails on the other. The column `wording` tells them apart."
            )
        types = [task_type(task_id) for task_id in wordings]
        return Dataset.from_dict({"task_id": list(wordings), "task_type": types, "wording": list(wordings.values())})

    def data_version(self, tasks: Iterable[Mapping[str, Any]]) -> str:
        """Return a checksum of these tasks' games."""
        games = (self.games.read(task["task_id"]) for task in tasks)
        return checksum(text for game in games for text in (game.domain, game.grammar, game.problem))

    def _set_options(self, engine: str, expert: str) -> None:
        check_choice("expert", expert, ("knowing", "searching"))
        check_choice("engine", engine, ("fast", "stock"))
        require("ALFWorld", "alfworld", "alfworld", "textworld", "fast_downward")
        unknown = unknown_versions() if engine == "fast" else []
        if unknown:
            logger.warning(
                f"ALFWorld's fast engine has not been checked against {' and '.join(unknown)}, so the stock engine is "
                "used. The text is the same, but it is many times slower. constraints.txt has the known versions."
            )
            engine = "stock"
        self.engine = engine
        self._searching = expert == "searching"

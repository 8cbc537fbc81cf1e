"""The TextWorld suite: a set of games, their tasks, and a factory of environments."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset

from trl_agents._utils.checks import check_count
from trl_agents._utils.extras import require
from trl_agents._utils.hashing import checksum
from trl_agents.envs.caches import cache_folder
from trl_agents.envs.suite import Suite
from trl_agents.envs.textworld.environment import TextWorldEnvironment
from trl_agents.envs.textworld.games import GameFolder, Games, GeneratedGames


class TextWorld(Suite):
    """TextWorld's games: a factory of environments, and their tasks.

    Args:
        data_dir: A folder of your own games, with a subfolder for each split. If None, games are generated.
        rooms, objects, quest_length: The size of a generated game: 3, 6 and 3 if unset.
        cache_dir: Where generated games are cached. By default `~/.cache/trl_agents/textworld`.
    """

    # Building a game takes seconds, so the trainers use worker processes.
    slow = True

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        rooms: int | None = None,
        objects: int | None = None,
        quest_length: int | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        require("TextWorld", "textworld", "textworld")
        sizes = {"rooms": rooms, "objects": objects, "quest_length": quest_length}
        given = {name: size for name, size in sizes.items() if size is not None}
        for name, size in given.items():
            check_count(name, size)
        if data_dir is not None and (given or cache_dir):
            raise ValueError(f"`{next(iter(given), 'cache_dir')}` is for generated games, but `data_dir` is set.")
        generated = GeneratedGames(
            rooms=rooms or 3,
            objects=objects or 6,
            quest_length=quest_length or 3,
            cache_dir=cache_folder("textworld", cache_dir),
        )
        self._games: Games = generated if data_dir is None else GameFolder(data_dir)

    def __repr__(self) -> str:
        games = self._games
        if not isinstance(games, GeneratedGames):
            return "TextWorld(data_dir=...)"
        return f"TextWorld(rooms={games.rooms}, objects={games.objects}, quest_length={games.quest_length})"

    def __call__(self) -> TextWorldEnvironment:
        return TextWorldEnvironment(self._games, self.wants_expert)

    def tasks(self, split: str) -> Dataset:
        """Return the seeds of "train", "validation" or "test", or with `data_dir` the games in that subfolder.

        There are 1,000 training seeds and 100 of each other split, and no seed is in two splits. Games directly in
        `data_dir` are "train".
        """
        return Dataset.from_dict(self._games.tasks(split))

    def data_version(self, tasks: Iterable[Mapping[str, Any]]) -> str:
        """Return a checksum of these tasks' games, or "generated" if their seeds determine them."""
        if isinstance(self._games, GeneratedGames):
            return "generated"
        return checksum(self._games.file(**task).read_bytes() for task in tasks)

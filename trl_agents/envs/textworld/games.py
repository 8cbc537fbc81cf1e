"""The two sources of TextWorld games: the generator, and a folder of game files."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from trl_agents._utils.checks import check_choice

_SEEDS = {
    "train": range(1, 1_001),
    "validation": range(1_000_000, 1_000_100),
    "test": range(2_000_000, 2_000_100),
}
_GENERATOR = """
import sys, textworld
options = textworld.GameOptions()
options.nb_rooms, options.nb_objects, options.quest_length, options.seeds = map(int, sys.argv[1:5])
options.path = sys.argv[5]
textworld.make(options)
"""


class Games(Protocol):
    def tasks(self, split: str) -> dict[str, list[Any]]:
        """Return the task columns of a split."""

    def file(self, **task: Any) -> Path:
        """Return the `.z8` file of a task."""


@dataclass(frozen=True)
class GeneratedGames:
    """Builds each game when it is first played, and caches it on disk."""

    rooms: int
    objects: int
    quest_length: int
    cache_dir: Path

    @property
    def name(self) -> str:
        return f"rooms{self.rooms}-objects{self.objects}-quest{self.quest_length}"

    def tasks(self, split: str) -> dict[str, list[Any]]:
        check_choice("split", split, _SEEDS)
        return {"task_id": [f"{self.name}/{seed:07d}" for seed in _SEEDS[split]], "seed": list(_SEEDS[split])}

    def file(self, **task: Any) -> Path:
        path = self.cache_dir / version("textworld") / self.name / f"{int(task['seed'])}.z8"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    self._build(int(task["seed"]), path)
        return path

    def _build(self, seed: int, path: Path) -> None:
        with tempfile.TemporaryDirectory(prefix=".building-", dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            arguments = map(str, (self.rooms, self.objects, self.quest_length, seed, built))
            # Use a subprocess, because textworld never frees the facts that its generator has considered.
            result = subprocess.run(
                [sys.executable, "-P", "-c", _GENERATOR, *arguments],
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise RuntimeError(f"TextWorld could not build {self.name} with seed {seed}:\n{result.stderr[-2000:]}")
            # The `.z8` file is moved last, since its presence marks a game as built.
            for suffix in (".json", ".z8"):
                os.replace(built.with_suffix(suffix), path.with_suffix(suffix))


class GameFolder:
    """Games made by `tw-make`. Each subfolder is a split, and games in the folder itself are the split "train"."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._splits: dict[str, list[str]] = {}
        for path in sorted(self._folder.rglob("*.z8")):
            parts = path.relative_to(self._folder).with_suffix("").parts
            if not any(part.startswith(".") for part in parts):
                self._splits.setdefault(parts[0] if len(parts) > 1 else "train", []).append("/".join(parts))
                self.file(task_id="/".join(parts))
        if not self._splits:
            raise FileNotFoundError(f"`data_dir` is {str(folder)!r}, which holds no .z8 games. `tw-make` builds them.")

    def tasks(self, split: str) -> dict[str, list[Any]]:
        check_choice("split", split, self._splits)
        return {"task_id": sorted(self._splits[split])}

    def file(self, **task: Any) -> Path:
        path = self._folder / f"{task['task_id']}.z8"
        for needed in (path, path.with_suffix(".json")):
            if not needed.is_file():
                raise FileNotFoundError(
                    f"{needed} is missing. A game needs the .z8 and the .json that `tw-make` wrote."
                )
        # A truncated story file makes the interpreter exit the whole process, so check the length in its header.
        with path.open("rb") as story:
            header = story.read(64)
        if len(header) < 64 or header[0] != 8 or path.stat().st_size < int.from_bytes(header[26:28]) * 8:
            raise ValueError(f"{path} is cut short, or is not a version 8 story file. Build or copy it again.")
        return path

"""ALFWorld's game files, and the folder that holds them."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

ROOT = "json_2.1.1"
GAME_FILE = "game.tw-pddl"
TASK_TYPES = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
SPLITS = ("train", "valid_seen", "valid_unseen", "valid_train")

_TEXT_FIELDS = ("pddl_domain", "grammar", "pddl_problem")


@dataclass(frozen=True)
class Game:
    """The contents of a game file that an engine needs."""

    domain: str
    grammar: str
    problem: str
    solvable: bool = True
    walkthrough: tuple[str, ...] = ()

    @property
    def wording(self) -> str:
        """The verb for putting objects down: "put" in the 2021 game files, and "move" in later ones."""
        return "move" if '"move {o} to {r}"' in self.grammar else "put"


class Games(Protocol):
    def task_ids(self, split: str) -> list[str]:
        """Return the ids of the split's games, solvable or not, each as `<split>/<task>/<trial>`."""

    def read(self, task_id: str) -> Game: ...


def task_type(task_id: str) -> str:
    return task_id.split("/")[1].partition("-")[0]


def default_folder() -> Path:
    """Return the folder where the alfworld package keeps its data."""
    return Path(os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()


def root_of(folder: Path) -> Path:
    """Return the folder that holds the splits: `json_2.1.1` inside `folder`, or else `folder` itself."""
    named_directly = folder.name == ROOT or any((folder / split).is_dir() for split in SPLITS)
    return folder if named_directly and not (folder / ROOT).is_dir() else folder / ROOT


class GameFolder:
    """Reads games from a folder in the official layout."""

    def __init__(self, folder: str | Path | None) -> None:
        top = (default_folder() if folder is None else Path(folder).expanduser()).absolute()
        self.root = root_of(top)
        self._fix = f"`trl-agents data alfworld{'' if folder is None else f' --data_dir {folder}'}` fetches them"
        if not any((self.root / split).is_dir() for split in SPLITS):
            raise FileNotFoundError(
                f"{top} holds no ALFWorld games, which would be in {ROOT}/<split>/<task>/<trial>/{GAME_FILE}. "
                f"{self._fix}. Or name their folder with `data_dir` or $ALFWORLD_DATA, or try `ALFWorld.demo()`."
            )

    def task_ids(self, split: str) -> list[str]:
        found = [path.parent.relative_to(self.root).as_posix() for path in self.root.glob(f"{split}/*/*/{GAME_FILE}")]
        if not found:
            raise FileNotFoundError(f"{self.root / split} holds no games. {self._fix}.")
        return found

    def read(self, task_id: str) -> Game:
        path = self.root / task_id / GAME_FILE
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise FileNotFoundError(f"The task {task_id!r} has no game: {path} is missing.") from None
        except ValueError as error:
            raise ValueError(
                f"{path} is not valid JSON ({error}). If it was cut short, delete it and fetch it again."
            ) from None
        for name in _TEXT_FIELDS:
            if not isinstance(content, dict) or not isinstance(content.get(name), str):
                raise ValueError(f"{path} is not an ALFWorld game: it has no text in `{name}`.")
        domain, grammar, problem = (content[name] for name in _TEXT_FIELDS)
        solvable = re.fullmatch(r"true|1(\.0)?", str(content.get("solvable")).strip().lower()) is not None
        return Game(domain, grammar, problem, solvable, tuple(content.get("walkthrough") or ()))


def playable(games: Games, split: str, task_types: Collection[str] = TASK_TYPES) -> dict[str, str]:
    """Return the wording of each game that the official loader keeps, sorted by task id."""
    # The official loader searches the whole path for these words, so a parent folder's name can hide every game. Only
    # the id is searched here.
    ids = [i for i in games.task_ids(split) if task_type(i) in task_types and not re.search("movable|Sliced", i)]
    loaded = ((task_id, games.read(task_id)) for task_id in sorted(ids))
    return {task_id: game.wording for task_id, game in loaded if game.solvable}

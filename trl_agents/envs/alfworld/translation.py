"""Translates a game's PDDL, which is nearly all the cost of loading it, and caches the result on disk."""

import gc
import gzip
import json
import logging
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from trl_agents._utils.files import replacing
from trl_agents._utils.hashing import checksum
from trl_agents.envs.alfworld.engine import keeping_argv
from trl_agents.envs.alfworld.games import Game

logger = logging.getLogger(__name__)

# The cache version. Increment it when the fields of `Translation` change their meaning.
_CACHE_VERSION = 1


@dataclass(frozen=True)
class Translation:
    """The translator's output for a domain and a problem. It is plain data, and is stored as JSON.

    Attributes:
        sas: The grounded task, in Fast Downward's format.
        parameters: For each action, the name and the type of each parameter.
        supertypes: The supertypes of each type.
        entities: The type of each entity.
        facts: The initial facts, each as a predicate followed by its arguments.
    """

    sas: str
    parameters: dict[str, list[list[str]]]
    supertypes: dict[str, list[str]]
    entities: dict[str, str]
    facts: list[list[str]]


def cached_translation(game: Game, folder: Path) -> Translation:
    """Return a game's translation from the cache in `folder`. A missing or damaged file is rebuilt."""
    path = folder / _versions() / f"{checksum([game.domain, game.problem])}.json.gz"
    with suppress(OSError, EOFError, zlib.error, ValueError, TypeError):
        return Translation(**json.loads(gzip.decompress(path.read_bytes())))
    translation = translate(game)
    try:
        # Several workers may be translating the same game.
        with replacing(path, writer=str(os.getpid())) as partial:
            partial.write_bytes(gzip.compress(json.dumps(vars(translation)).encode(), compresslevel=4))
    except OSError as error:
        _warn_once(f"Compiled games cannot be kept in {folder} ({error.strerror}). Name another `cache_dir`.")
    return translation


def translate(game: Game) -> Translation:
    import fast_downward

    # Translation creates hundreds of thousands of objects, and each garbage collection would scan the whole heap.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with keeping_argv():
            pddl, sas = fast_downward.pddl2sas(game.domain, game.problem)
    finally:
        if collecting:
            gc.enable()
    return Translation(
        sas,
        parameters={a.name: [[p.name.strip("?"), p.type_name] for p in a.parameters] for a in pddl.actions},
        # ALFWorld's domain declares `object` a second time, as its own subtype.
        supertypes={kind.name: list(kind.supertype_names) for kind in reversed(pddl.types)},
        entities={entity.name: entity.type_name for entity in pddl.objects},
        facts=[[atom.predicate, *atom.args] for atom in pddl.init if getattr(atom, "predicate", "=") != "="],
    )


@cache
def _versions() -> str:
    return f"{_CACHE_VERSION}-{version('fast-downward-textworld')}"


@cache
def _warn_once(text: str) -> None:
    logger.warning(text)

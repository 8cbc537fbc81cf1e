"""Downloading ALFWorld's game files."""

import os
import shutil
import tempfile
import urllib.parse
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path

from trl_agents.envs.alfworld.games import GAME_FILE, SPLITS
from trl_agents.envs.error_texts import without_credentials

# The archive that `alfworld-download` 0.4.2 takes the games from. Its other downloads are for the 3D version.
URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
OFFICIAL_COUNTS = {"train": 3553, "valid_seen": 140, "valid_unseen": 134}


def fetch_games(folder: Path, source: str = URL) -> int:
    """Unpack an archive's games into the splits' folder, and return how many were new. Existing files are kept."""
    shown = without_credentials(source)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        archive = _download(source, Path(scratch, "games.zip")) if "://" in source else Path(source).expanduser()
        try:
            with zipfile.ZipFile(archive) as zipped:
                members = {}
                for name in zipped.namelist():
                    parts = name.split("/")
                    if len(parts) >= 4 and parts[-4] in SPLITS and parts[-1] == GAME_FILE and ".." not in parts:
                        members[Path(folder, *parts[-4:])] = name
                missing = {path: name for path, name in members.items() if not path.exists()}
                for path, name in missing.items():
                    # Reading verifies the archive's checksum, and the rename makes each write atomic.
                    Path(scratch, GAME_FILE).write_bytes(zipped.read(name))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(Path(scratch, GAME_FILE), path)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{shown} is damaged or is not a zip archive ({error}). Fetch it again.") from None
    if not members:
        raise ValueError(f"{shown} holds no <split>/<task>/<trial>/{GAME_FILE}.")
    return len(missing)


def _download(url: str, path: Path) -> Path:
    # urllib would parse the password as a port, and quote it in its error.
    if "@" in urllib.parse.urlsplit(url).netloc:
        raise ValueError("`--source` has a user name, which is not supported. Fetch the archive, and name its path.")
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, HTTPException) as error:
        cause = without_credentials(f"{url} ({error})")
        raise OSError(f"Could not download {cause}. If you have the archive, name it with --source.") from None
    return path

"""`trl-agents data`: download and verify a benchmark's files."""

import argparse
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from trl_agents._utils.files import replacing
from trl_agents.envs.error_texts import without_credentials


def add_command(commands: Any) -> None:
    parser = commands.add_parser("data", help="download and verify the files of ALFWorld or WebShop")
    parser.add_argument("benchmark", choices=("alfworld", "webshop"))
    parser.add_argument("--data_dir", type=Path, help="the folder for the files (default: the suite's default)")
    parser.add_argument("--check", action="store_true", help="verify the existing files and download nothing")
    parser.add_argument("--source", help="ALFWorld: the path or URL of the games' archive, if not the official one")
    parser.add_argument(
        "--full", action="store_true", help="WebShop: all 1.18 million products (5.7 GB), and their index"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.source and (options.check or options.benchmark != "alfworld"):
        raise ValueError("`--source` is only for fetching ALFWorld.")
    if options.full and options.benchmark != "webshop":
        raise ValueError("`--full` is only for WebShop.")
    folder = options.data_dir.expanduser() if options.data_dir else None
    if options.benchmark == "alfworld":
        _alfworld(folder, options.check, options.source)
    else:
        _webshop(folder, options.check, "full" if options.full else "small")


def _alfworld(folder: Path | None, only_check: bool, source: str | None) -> None:
    from trl_agents.envs.alfworld import download, games

    top = folder or games.default_folder()
    root = games.root_of(top)
    found = {split: len(list(root.glob(f"{split}/*/*/{games.GAME_FILE}"))) for split in download.OFFICIAL_COUNTS}
    if not only_check and (source or any(found[split] < count for split, count in download.OFFICIAL_COUNTS.items())):
        print(without_credentials(f"Fetching {source or download.URL}"), flush=True)
        print(f"{download.fetch_games(root, source or download.URL)} new games.")

    files = games.GameFolder(folder)
    if not any(root.glob(f"*/*/*/{games.GAME_FILE}")):
        raise FileNotFoundError(f"{root} holds no games. Run this again without --check to fetch them.")
    for split, official in download.OFFICIAL_COUNTS.items():
        wordings = Counter(games.playable(files, split).values() if any(root.glob(f"{split}/*/*/*")) else ())
        kinds = "".join(f', {count} say "{wording}"' for wording, count in wordings.items())
        print(f"{split}: {wordings.total()} games (the official set has about {official}){kinds}")
    print(f"All games in {root} can be read.")


def _webshop(folder: Path | None, only_check: bool, catalogue: str) -> None:
    from trl_agents.envs.webshop import WebShop, files

    for name in (*files.CATALOGUES[catalogue], files.HUMAN_INSTRUCTIONS):
        if folder is None:
            path = files.cached(name) if only_check else files.download(name)
        else:
            path = folder / name
            if not path.exists() and not only_check:
                downloaded = files.download(name)
                with replacing(path) as partial:
                    shutil.copyfile(downloaded, partial)
        if path is None or not path.is_file():
            if name != files.HUMAN_INSTRUCTIONS:
                raise FileNotFoundError(f"{name} is missing. Run this again without --check to fetch it.")
            print(f'{name}: missing; only goals="human" needs it')
        else:
            same = files.has_published_checksum(path, name)
            print(f"{path}: {'the published file' if same else 'differs from the published file'}")
    shop = WebShop(folder, catalogue=catalogue)
    # The full catalogue has millions of training goals, which are generated only on demand.
    splits = ("validation", "test") if catalogue == "full" else ("train", "validation", "test")
    print(", ".join(f"{split}: {len(shop.tasks(split))} goals" for split in splits))

"""Finding, downloading and reading WebShop's data files."""

import codecs
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from trl_agents.envs.caches import cache_folder

PRODUCTS = "items_shuffle_1000.json"
ATTRIBUTES = "items_ins_v2_1000.json"
FULL_PRODUCTS = "items_shuffle.json"
FULL_ATTRIBUTES = "items_ins_v2.json"
# The products and their attributes, for each `catalogue`.
CATALOGUES = {"small": (PRODUCTS, ATTRIBUTES), "full": (FULL_PRODUCTS, FULL_ATTRIBUTES)}
HUMAN_INSTRUCTIONS = "items_human_ins.json"
TITLE_NOUNS = "title_nouns.json"

# Third-party copies on the Hub, as (dataset, revision). Downloads are verified, so the two are interchangeable.
MIRRORS = (
    ("YWZBrandon/webshop-data", "ce990fff5aee388db2706f07820c578ab68e0453"),
    ("HongbangYuan/webshop", "0129d4a81dbdb827e76afd20a1e2c38b61098613"),
)
SHA256 = {
    PRODUCTS: "30a4765c3a327af72d9a9a95a6b2486d516f0fa1d3ecd83681901ce82a21b269",
    ATTRIBUTES: "f88a36314a397b53b3d9c3fa5878e5f7b26d35019a51ec83fbedeca61a948f6f",
    FULL_PRODUCTS: "2ef591d65df3af89e972ab72468eb82cbf124d876552d9f3678667edd620a6c8",
    FULL_ATTRIBUTES: "1d36af476bdb8f82a5da62bd8acdabe54cd8de2fa84010d37da5c4890feb447e",
    HUMAN_INSTRUCTIONS: "cf78667548a71786e1d9049c24b802e48e1084ad4bb021cae56ce1f6d96954a3",
}
_LARGE = 100_000_000


def locate(name: str, data_dir: Path | None) -> Path:
    """Return the file in `data_dir`, without verifying it, or a verified download if `data_dir` is None."""
    if data_dir is None:
        return download(name)
    if not data_dir.is_dir():
        raise FileNotFoundError(f"`data_dir` is {str(data_dir)!r}, which is not a folder.")
    if not (data_dir / name).is_file():
        raise FileNotFoundError(f"{data_dir} has no {name}. Put it there, or leave `data_dir` unset to download it.")
    return data_dir / name


def download(name: str) -> Path:
    """Download a file into the Hub's cache, from the first mirror whose copy has the right checksum."""
    failures = []
    for repository, revision in MIRRORS:
        try:
            # The retry replaces a cached copy that is damaged.
            for again in (False, True):
                path = hf_hub_download(repository, name, repo_type="dataset", revision=revision, force_download=again)
                if _checked_once(Path(path), name):
                    return Path(path)
            failures.append(f"{repository}: the file has the wrong checksum")
        except Exception as error:  # The client's errors and its HTTP library's have no common base.
            failures.append(f"{repository}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    raise OSError(
        f"Could not download WebShop's {name} ({'; '.join(failures)}). Pass a folder with the files as `data_dir`, or "
        "try the small built-in shop, `WebShop.demo()`."
    )


def cached(name: str) -> Path | None:
    """Return the file's path if it has been downloaded, or else None."""
    paths = (try_to_load_from_cache(repo, name, revision=revision, repo_type="dataset") for repo, revision in MIRRORS)
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def has_published_checksum(path: Path, name: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == SHA256[name]


def _checked_once(path: Path, name: str) -> bool:
    """Verify the file's checksum. The result is cached for a large file, since hashing it would dominate start-up."""
    status = path.stat()
    if status.st_size < _LARGE:
        return has_published_checksum(path, name)
    note = cache_folder("webshop") / f"{SHA256[name]}-{status.st_size}-{status.st_mtime_ns}.checked"
    if not note.exists() and has_published_checksum(path, name):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()
    return note.exists()


def read_json(path: Path, expected: type[list] | type[dict]) -> Any:
    """Read JSON in any Unicode encoding, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). If it was cut short, download it again.") from None
    if not isinstance(content, expected):
        raise ValueError(f"{path} must hold a JSON {'list' if expected is list else 'object'}.")
    return content


def stream_list(path: Path) -> Iterator[Any]:
    """Yield the items of a JSON list without loading the whole file."""
    import ijson

    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield from ijson.items(file, "item", use_float=True)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(
                f"{path} is not a valid JSON list in UTF-8 ({cause:.60}). If it was cut short, download it again."
            ) from None

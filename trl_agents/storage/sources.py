"""Rows from wherever they were logged: Parquet, JSON Lines, JSON, CSV, or a Dataset that is saved or on the Hub."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, load_dataset, load_from_disk

from trl_agents._utils.checks import check_version
from trl_agents.storage.chats.messages import is_chat
from trl_agents.storage.chats.padding import is_padded
from trl_agents.storage.format import EPISODE_FOLDER, FORMAT_VERSION, METADATA_KEY, ROLLOUT_FOLDER
from trl_agents.storage.rows import Rows
from trl_agents.storage.text_files import CSV_SUFFIXES, LINE_SUFFIXES, text_rows

logger = logging.getLogger(__name__)

_SUFFIXES = (".parquet", *LINE_SUFFIXES, ".json", *CSV_SUFFIXES)
_RUN_FILES = ("agent_config.json", "evaluation.json", "progress.jsonl")
_INDEX = "__index_level_"


def data_files(path: Path) -> list[Path]:
    """Return the file itself, or the sorted data files of a folder, a run or an evaluation."""
    if path.is_file():
        return [path]
    for folder in (path / ROLLOUT_FOLDER, path / EPISODE_FOLDER, path):
        for suffix in _SUFFIXES:
            # A run's own JSON files hold no episodes.
            if suffix != ".parquet" and folder == path and any((path / name).exists() for name in _RUN_FILES):
                continue
            files = sorted(file for file in folder.glob(f"*{suffix}") if not file.name.startswith("."))
            if files:
                return files
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    raise FileNotFoundError(f"{path} holds no rollouts. A trainer writes them unless `save_rollouts` is False.")


def own_files(source: str | Path) -> list[Path]:
    """Return the source's files if this library wrote them all, so that they need no validation, or else []."""
    path = Path(source).expanduser()
    if not path.exists() or _is_saved_dataset(path):
        return []
    files = data_files(path.absolute())
    ours = all(_is_parquet(file) and METADATA_KEY in _metadata(file) for file in files)
    return files if ours else []


def stored_credit_settings(source: str | Path) -> dict[str, Any]:
    """Return the credit settings of the source's last file, or {} if this library did not write it."""
    files = own_files(source)
    return (json.loads(_metadata(files[-1])[METADATA_KEY])["credit"] or {}) if files else {}


def _metadata(path: Path) -> dict[bytes, bytes]:
    return read_parquet(path, []).schema.metadata or {}


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    with _opened(path) as file:
        return file.read(columns).replace_schema_metadata(file.schema_arrow.metadata)


def parquet_batches(path: Path, rows: int) -> Iterator[pa.RecordBatch]:
    with _opened(path) as file:
        yield from file.iter_batches(rows)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path.absolute()) as file:
            versions = file.read(["format_version"]).to_pydict().get("format_version", [])
            check_version(path, max((v for v in set(versions) if isinstance(v, int)), default=0), FORMAT_VERSION)
            yield file
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(
            f"{path} is not a whole Parquet file ({error}). If it was cut short, copy it again."
        ) from None


def read_source(source: str | Path, split: str | None = None, are_tasks: bool = False) -> Rows:
    """Return the rows as they were logged, without any index that pandas saved with them."""
    path = Path(source).expanduser()
    if _is_saved_dataset(path) or _is_hub_name(str(source)):
        loaded = load_from_disk(str(path.absolute())) if _is_saved_dataset(path) else _from_hub(str(source))
        dataset = _split_of(loaded, str(source), split)
        pairs = [(f"{source}, row {number}", row) for number, row in enumerate(dataset.to_list())]
        are_padded = is_padded(dataset.data.schema)
    elif split:
        raise ValueError(f"`split` is {split!r}, but {source} is no Dataset with splits.")
    else:
        files = data_files(path)
        if files[0].parent == path:
            others = [file for file in path.glob("[!.]*") if file.suffix in _SUFFIXES and file not in files]
            if others:
                logger.warning(f"Only the {files[0].suffix} files of {path} are read, and not {min(others).name}.")
        pairs = [pair for file in files for pair in _file_rows(file, are_tasks)]
        are_padded = any(_is_parquet(file) and is_padded(pq.read_schema(file.absolute())) for file in files)
    if not pairs:
        raise ValueError(f"{source} has no rows.")
    for place, row in pairs:
        if not isinstance(row, dict):
            raise ValueError(f"{place} is {row!r:.60}, but must be an object with a value for each column.")
    rows = [{name: value for name, value in row.items() if not name.startswith(_INDEX)} for _, row in pairs]
    return Rows(rows, [place for place, _ in pairs], are_padded)


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def _is_hub_name(name: str) -> bool:
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", name)
    return match is not None and not name.lower().endswith(_SUFFIXES) and not Path(match[1]).exists()


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def _from_hub(name: str) -> Any:
    try:
        return load_dataset(name)
    except OSError as error:
        raise FileNotFoundError(f"{name} is no file here, and could not be had from the Hub: {error}") from error


def _split_of(loaded: Any, name: str, split: str | None) -> Dataset:
    splits = {"train": loaded} if isinstance(loaded, Dataset) else loaded
    if split not in splits and (split or len(splits) > 1):
        raise ValueError(f"{name} has the splits {', '.join(splits)}. Name one of them as `split`.")
    return splits[split or next(iter(splits))]


def _file_rows(path: Path, are_tasks: bool) -> list[tuple[str, Any]]:
    if _is_parquet(path):
        return [(f"{path}, row {number}", row) for number, row in enumerate(read_parquet(path).to_pylist())]
    pairs = list(text_rows(path, are_tasks))
    if are_tasks:
        return pairs
    # A file, or each of its lines, may be a bare list of messages.
    rows = [row for _, row in pairs]
    if is_chat(rows) and "action" not in rows[0] and rows[0].keys() & {"content", "value"}:
        return [(str(path), {"messages": rows})]
    return [(place, {"messages": row} if isinstance(row, list) and is_chat(row) else row) for place, row in pairs]

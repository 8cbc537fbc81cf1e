"""Logged episodes as a Dataset, and a Dataset as a file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from trl_agents._utils.files import replacing
from trl_agents.episodes import Episode
from trl_agents.storage.foreign import standardise
from trl_agents.storage.rows import Row, Rows, episodes_from_rows
from trl_agents.storage.sources import data_files, own_files, read_parquet, read_source
from trl_agents.storage.transcripts import CHAT_COLUMNS

_OUTPUT_SUFFIXES = (".parquet", ".jsonl", ".json")


def load_rollouts(path: str | Path, *, columns: Mapping[str, str] | None = None, split: str | None = None) -> Dataset:
    """Read logged episodes into memory, in the rollout format.

    Args:
        path: The folder of a run or an evaluation. Or another framework's log: a file or a folder of Parquet, JSON
            Lines or JSON, a Dataset from `save_to_disk`, or the name of one on the Hub.
        columns: The log's names for our columns, such as `{"observation": "obs", "success": "info.won"}`.
        split: Which one, if a Dataset has several.

    Returns:
        A Dataset with one row for each step.
    """
    if not (columns or split) and (files := own_files(path)):
        return Dataset(pa.concat_tables(map(read_parquet, files), promote_options="permissive"))
    return Dataset(table_of(standardise(read_source(path, split), columns or {})))


def episodes_from_rollouts(rollouts: Dataset | Iterable[Row]) -> list[Episode]:
    """Rebuild episodes from rows in the rollout format.

    Args:
        rollouts: A Dataset or a list of rows, one for each step, in any order. Or one for each episode, with its
            chat or its list of steps.

    Returns:
        The episodes, in the order of their first rows, each with its task, its replies and its outcome.
    """
    rows = Rows(listed_rows(rollouts))
    if rows.rows[0].keys() & {"steps", *CHAT_COLUMNS} and "action" not in rows.rows[0]:
        rows = Rows(standardise(rows, {}))
    return episodes_from_rows(rows, whole=True)[0]


def listed_rows(rollouts: Dataset | Iterable[Row]) -> list[Row]:
    if isinstance(rollouts, Mapping | str | Path):
        raise TypeError(
            f"`rollouts` is a {type(rollouts).__name__}. Pass a list of rows or one Dataset, such as "
            '`load_rollouts("out")`.'
        )
    rows = rollouts.to_list() if isinstance(rollouts, Dataset) else list(rollouts)
    if not rows:
        raise ValueError("`rollouts` has no rows.")
    if not isinstance(rows[0], Mapping):
        raise TypeError(f"`rollouts` holds a {type(rows[0]).__name__}. Pass rows, with one dict for each step.")
    return rows


def table_of(rows: Sequence[Row]) -> pa.Table:
    """With every column that any row has. One whose values have no common type holds them as JSON."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def check_output(path: Path, source: str | Path) -> None:
    if path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise ValueError(f"The output is {path}. Name a file that ends in one of {', '.join(_OUTPUT_SUFFIXES)}.")
    read, written = Path(source).expanduser().resolve(), path.resolve()
    if written == read or (read.is_dir() and written.parent == data_files(read)[0].parent):
        raise ValueError(f"The output {path} would replace the input, or be read as part of it. Name another place.")


def save_table(table: pa.Table, path: Path, metadata: Mapping[bytes, bytes]) -> None:
    """In the format that the name ends with. Only Parquet has room for the metadata."""
    if path.suffix.lower() != ".parquet":
        return save_as_json(table.to_pylist(), path)
    with replacing(path) as partial:
        pq.write_table(table.replace_schema_metadata(metadata), partial, compression="zstd")


def save_as_json(rows: Sequence[Row], path: Path) -> None:
    """`Dataset.to_json` would round numbers to ten digits."""
    lines = [json.dumps(row, ensure_ascii=False, default=str) for row in rows]
    with replacing(path) as partial:
        text = "\n".join(lines) if path.suffix.lower() == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
        partial.write_text(text + "\n", encoding="utf-8")


def _column(values: list[Any]) -> pa.Array:
    try:
        array = pa.array(values)
        # Parquet has no type for an object without fields.
        if "struct<>" not in str(array.type):
            return array
    except UnicodeEncodeError:
        return _column(json.loads(json.dumps(values, ensure_ascii=False).encode(errors="replace")))
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([None if value is None else json.dumps(value, default=str) for value in values], pa.string())

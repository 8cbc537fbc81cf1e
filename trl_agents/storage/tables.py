"""Logged episodes as a Dataset, and a Dataset as a file."""

import json
import mmap
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features, Json, List, Value
from datasets.fingerprint import generate_random_fingerprint

from trl_agents._utils.files import replacing
from trl_agents._utils.images import data_url
from trl_agents._utils.messages import as_json
from trl_agents.episodes import Episode
from trl_agents.storage.chats.padding import is_padded
from trl_agents.storage.foreign import standardise
from trl_agents.storage.format import write_table
from trl_agents.storage.image_columns import IMAGE_FEATURES
from trl_agents.storage.rows import Row, Rows, episodes_from_rows
from trl_agents.storage.sources import data_files, own_files, parquet_batches, read_source

_OUTPUT_SUFFIXES = (".parquet", ".jsonl", ".json")
_BATCH_ROWS = 1024


def load_rollouts(path: str | Path, *, columns: Mapping[str, str] | None = None, split: str | None = None) -> Dataset:
    """Load logged episodes as a Dataset in the rollout format.

    This library's own files are memory-mapped from a temporary file. Other frameworks' logs are read into memory. Text
    files may be UTF-8 or UTF-16, and lists in CSV cells must be JSON.

    Args:
        path: The folder of a run or an evaluation. Or another framework's log: a file or a folder of Parquet, JSON
            Lines, JSON or CSV, a Dataset from `save_to_disk`, or the name of one on the Hub.
        columns: The log's names for our columns, such as `{"observation": "obs", "success": "info.won"}`.
        split: The split to load, if a Dataset has several.

    Returns:
        A Dataset with one row for each step.
    """
    files = [] if columns or split else own_files(path)
    if files:
        # Without a fingerprint, `datasets` would make one from a copy of all the data.
        return Dataset(_mapped(files), fingerprint=generate_random_fingerprint())
    return Dataset(table_of(standardise(read_source(path, split), columns or {})))


def episodes_from_rollouts(rollouts: Dataset | Iterable[Row]) -> list[Episode]:
    """Rebuild episodes from rows in the rollout format.

    Args:
        rollouts: A Dataset or a list of rows, one for each step, in any order. Or one for each episode, with its
            chat or its list of steps.

    Returns:
        The episodes, in the order of their first rows, each with its task, its replies and its outcome.
    """
    are_padded = isinstance(rollouts, Dataset) and is_padded(rollouts.data.schema)
    rows = Rows(listed_rows(rollouts), are_padded=are_padded)
    if "action" not in rows.rows[0]:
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


def rows_by(rollouts: Dataset | Sequence[Row], column: str) -> Iterator[tuple[list[int], Rows]]:
    """Yield the row numbers and rows of each "group" or "rollout". A Dataset is read one part at a time.

    A group is never split: it belongs to the rollout of its first row. Without that column, all are one rollout.
    """
    if isinstance(rollouts, Dataset) and "group" in rollouts.column_names and len(rollouts):
        rollouts = rollouts.with_format("arrow")
        labels = rollouts.select_columns(sorted({"group", column} & set(rollouts.column_names)))[:].to_pylist()
    else:
        rollouts = listed_rows(rollouts)
        labels = rollouts
    part_of_group: dict[str, str] = {}
    parts = defaultdict(list)
    for number, row in enumerate(labels):
        parts[part_of_group.setdefault(str(row.get("group")), str(row.get(column)))].append(number)
    if not isinstance(rollouts, Dataset):
        for numbers in parts.values() if column == "rollout" else [list(range(len(rollouts)))]:
            yield numbers, Rows([rollouts[number] for number in numbers], [f"Row {number}" for number in numbers])
        return
    for numbers in parts.values():
        is_a_run = numbers[-1] - numbers[0] < len(numbers)
        table = rollouts[numbers[0] : numbers[-1] + 1] if is_a_run else rollouts[numbers]
        yield numbers, Rows(table.to_pylist(), [f"Row {number}" for number in numbers])


def table_of(rows: Sequence[Row]) -> pa.Table:
    """Return a table with every column that any row has. A column without a common type is stored as JSON."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names}, metadata=IMAGE_FEATURES)


def check_output(path: Path, source: str | Path) -> None:
    if path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise ValueError(f"The output is {path}. Name a file that ends in one of {', '.join(_OUTPUT_SUFFIXES)}.")
    read = Path(source).expanduser().resolve()
    written = path.resolve()
    if written == read or (read.is_dir() and written.parent == data_files(read)[0].parent):
        raise ValueError(f"The output {path} would replace the input, or be read as part of it. Name another place.")


def save_table(table: pa.Table, path: Path, metadata: Mapping[bytes, bytes]) -> None:
    """Save a table in the format given by the file's suffix. Only Parquet keeps the metadata."""
    if path.suffix.lower() != ".parquet":
        return save_as_json((row for part in table.to_batches(_BATCH_ROWS) for row in part.to_pylist()), path)
    write_table(table.replace_schema_metadata(metadata), path, 8 * _BATCH_ROWS)


def save_as_json(rows: Iterable[Row], path: Path) -> None:
    """Save rows as JSON or JSON Lines. `Dataset.to_json` would round numbers to ten digits."""
    is_lines = path.suffix.lower() == ".jsonl"
    opening = "" if is_lines else "[\n"
    between = "\n" if is_lines else ",\n"
    closing = "\n" if is_lines else "\n]\n"
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(opening)
        for number, row in enumerate(rows):
            if number:
                file.write(between)
            file.write(json.dumps(row, ensure_ascii=False, default=_as_text))
        file.write(closing)


def _as_text(value: Any) -> str:
    is_image = isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8\xff"))
    return data_url(value) if is_image else str(value)


def save_chats_as_parquet(rows: Sequence[Row], path: Path) -> None:
    """Save chats with each message and tool as JSON. As structs, calls would get each other's arguments."""
    features = Features(messages=List(Json()), tools=List(Json()), task_id=Value("string"), reward=Value("float64"))
    columns = {name: [row[name] for row in rows] for name in features}
    for name in ("messages", "tools"):
        encoded = [list(map(as_json, items)) if items else items for items in columns[name]]
        columns[name] = pa.array(encoded, pa.list_(pa.string()))
    save_table(pa.table(columns).cast(features.arrow_schema), path, features.arrow_schema.metadata)


def _mapped(files: Sequence[Path]) -> pa.Table:
    """Memory-map the files' rows from an unnamed temporary file, which is freed however the process ends."""
    schema = pa.unify_schemas(list(map(pq.read_schema, files)), promote_options="permissive")
    schema = Features.from_arrow_schema(schema).arrow_schema
    with tempfile.TemporaryFile() as scratch:
        try:
            with pa.ipc.new_stream(scratch, schema) as writer:
                for batch in (batch for path in files for batch in parquet_batches(path, _BATCH_ROWS)):
                    columns = (batch[n] if n in batch.schema.names else pa.nulls(len(batch)) for n in schema.names)
                    writer.write(pa.record_batch(list(columns), schema.names).cast(schema))
            scratch.flush()
        except OSError as error:
            place = tempfile.gettempdir()
            raise OSError(
                f"The rollouts could not be unpacked in {place} ({error}). Set TMPDIR to a larger disk."
            ) from None
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(scratch.fileno(), 0, access=mmap.ACCESS_READ))).read_all()


def _column(values: list[Any]) -> pa.Array:
    try:
        array = pa.array(values)
        # Parquet has no type for an object without fields.
        if "struct<>" not in str(array.type):
            castable = _with_typed_nulls(array.type) if array.type.num_fields else array.type
            return array if castable == array.type else pa.array(values, castable)
    except UnicodeEncodeError:
        return _column(json.loads(json.dumps(values, ensure_ascii=False).encode(errors="replace")))
    except (pa.ArrowException, OverflowError):
        pass
    return pa.array([None if value is None else json.dumps(value, default=str) for value in values], pa.string())


def _with_typed_nulls(kind: pa.DataType) -> pa.DataType:
    """Replace null types with strings.

    `datasets` casts every column, and Arrow's cast breaks a list that has the null type anywhere inside.
    """
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_typed_nulls(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_with_typed_nulls(kind.value_type))
    return pa.string() if pa.types.is_null(kind) else kind

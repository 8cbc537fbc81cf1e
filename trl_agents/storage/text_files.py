"""Rows from JSON Lines, JSON and CSV, each with the place in the file that it came from."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_agents.storage.transcripts import chat_in

LINE_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson"), (".csv", ".tsv")
# An object with a plain value under one of these is a row, whatever else it holds.
_OF_A_ROW = ("task_id", "observation", "action")
_LISTS, _MAY_BE_EMPTY = ("actions", "next_actions"), ("observation", "action")
_LONGEST_CELL = 2**31 - 1

Placed = Iterator[tuple[str, Any]]


def text_rows(path: Path, are_tasks: bool) -> Placed:
    """A task may hold anything, so of tasks, each line of JSON Lines is one."""
    content, suffix = path.read_bytes(), path.suffix.lower()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is neither Parquet, nor JSON or CSV in UTF-8 ({error}).") from None
    if suffix in CSV_SUFFIXES:
        return _csv_rows(text, path)
    # Either name is used for either form. `Dataset.to_json` writes lines, for one.
    documents = list(_json_documents(text, path))
    is_a_line = are_tasks and suffix in LINE_SUFFIXES and all(isinstance(one, dict) for _, one in documents)
    if len(documents) == 1 and not is_a_line and (rows := _listed_rows(documents[0][1])) is not None:
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows))
    return ((f"{path}, line {line}", row) for line, row in documents)


def _json_documents(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """The JSON values that follow each other in a text, each with the line on which it starts."""
    decoder, something, line, start, end = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), 1, 0, 0
    while found := something.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, is not valid JSON ({error.msg}, column {error.colno}). The formats are "
                "Parquet, JSON Lines, JSON and, if so named, CSV. If the file was cut short, copy it again."
            ) from None
        yield line, value


def _listed_rows(document: Any) -> list[Any] | None:
    """The rows of a list, of an object that wraps one list of rows, of an object of columns, or of a pandas frame."""
    if not isinstance(document, dict) or _is_a_row(document):
        return document if isinstance(document, list) else None
    if (rows := _frame_rows(document)) is not None:
        return rows
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == len(document) > 1 and len(set(map(len, lists))) == 1:
        return [dict(zip(document, values, strict=True)) for values in zip(*lists, strict=True)]
    wrapped = [value for value in lists if value and isinstance(value[0], dict)]
    return wrapped[0] if len(wrapped) == 1 else None


def _is_a_row(document: dict[str, Any]) -> bool:
    lists = [value for value in document.values() if isinstance(value, list)]
    wraps_steps = any(value and isinstance(value[0], dict) and "action" in value[0] for value in lists)
    is_named = any(isinstance(document.get(name), str | int | float) for name in _OF_A_ROW)
    return "steps" in document or any(map(chat_in, lists)) or (is_named and not wraps_steps)


def _frame_rows(document: dict[str, Any]) -> list[Any] | None:
    """What `DataFrame.to_json` writes with an `orient` of "split", "table", "index" or, by default, "columns"."""
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(names, row, strict=False)) for row in rows]
        case {"schema": {"primaryKey": ["index"]}, "data": list(rows)}:
            return [{name: value for name, value in row.items() if name != "index"} for row in rows]
    inner = list(document.values())
    if not inner or not all(isinstance(one, dict) and one and one.keys() == inner[0].keys() for one in inner):
        return None
    if all(map(str.isdecimal, document)):
        return inner
    if all(map(str.isdecimal, inner[0])) or document.keys() & {*_OF_A_ROW}:
        return [{name: column[label] for name, column in document.items()} for label in inner[0]]
    return None


def _csv_rows(text: str, path: Path) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    text = text.lstrip("\ufeff\r\n")
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=max(",;\t", key=text.partition("\n")[0].count), strict=True
    )
    try:
        names, lines = next(reader, []), [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}, is not valid CSV ({error}).") from None
    for line, cells in lines:
        if len(cells) != len(names):
            raise ValueError(f"{path}, line {line}, has {len(cells)} cells, and the CSV header has {len(names)}.")
    # pandas writes its index in a column without a name.
    columns = {
        name.strip(): _typed(name, [cells[place] for _, cells in lines]) for place, name in enumerate(names) if name
    }
    for name in _LISTS:
        if wrong := [value for value in columns.get(name, ()) if isinstance(value, str)]:
            raise ValueError(
                f"{path}: `{name}` is {wrong[0]!r:.60}, but in CSV a list must be written as JSON. Save the table as "
                "Parquet or JSON Lines."
            )
    for number, (line, _) in enumerate(lines):
        yield f"{path}, line {line}", {name: values[number] for name, values in columns.items()}


def _typed(name: str, cells: Sequence[str]) -> list[Any]:
    """A column stays text unless all of it is numbers, booleans or JSON. So "007" keeps its zeros."""
    if name not in _MAY_BE_EMPTY:
        with suppress(ValueError):
            values = [
                json.loads(cell.lower() if cell.lower() in ("true", "false") else cell or "null") for cell in cells
            ]
            if not any(isinstance(value, str) for value in values):
                return values
    return [cell or ("" if name in _MAY_BE_EMPTY else None) for cell in cells]

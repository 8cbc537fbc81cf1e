"""Rows from JSON Lines, JSON and CSV, each with the place in the file that it came from."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trl_agents.storage.chats.messages import is_chat

logger = logging.getLogger(__name__)

LINE_SUFFIXES = (".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
_LISTS = ("actions", "next_actions")
_MAY_BE_EMPTY = ("observation", "action")
_DELIMITERS = ",;\t"
_LONGEST_CELL = 2**31 - 1
_TABLE_ADVICE = 'Save a table as a list of rows or as JSON Lines, as pandas does with `orient="records"`.'

Placed = Iterator[tuple[str, Any]]


def text_rows(path: Path, are_tasks: bool) -> Placed:
    """Return a text file's rows with their locations.

    JSON may be a list of rows, one row per line, a table from pandas or `datasets`, or a single row.
    """
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(
            f'{path} is neither Parquet nor text in UTF-8 ({error}). Save it as UTF-8, which Excel calls "CSV UTF-8".'
        ) from None
    suffix = path.suffix.lower()
    if suffix in CSV_SUFFIXES:
        return _csv_rows(text, path)
    # Either suffix may hold either format. For example, `Dataset.to_json` writes JSON Lines.
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        return _json_lines(text, path, error)
    if isinstance(document, dict) and suffix in LINE_SUFFIXES:
        return iter([(f"{path}, line 1", document)])
    rows = _table_rows(document) if isinstance(document, dict) else document
    if isinstance(rows, list):
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows))
    if are_tasks and isinstance(document, dict):
        _check_lone_task(document, path)
    return iter([(f"{path} (read as one row, since it is no list of rows)", document)])


def _table_rows(document: dict[str, Any]) -> list[Any] | None:
    """Return the rows of an object that can only be a table, or else None.

    It must have one of pandas' layouts, or a list or a dict as `task_id` or `action`.
    """
    values = list(document.values())
    are_all_objects = bool(values) and all(isinstance(value, dict) and value for value in values)
    has_key_column = any(isinstance(document.get(name), list | dict) for name in ("task_id", "action"))
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(names, row, strict=False)) for row in rows]
        case {"schema": {"primaryKey": ["index"]}, "data": list(rows)}:
            return [{name: value for name, value in row.items() if name != "index"} for row in rows]
    if are_all_objects and all(map(str.isdecimal, document)):
        return values
    if are_all_objects and (has_key_column or all(label.isdecimal() for value in values for label in value)):
        return [{name: column.get(label) for name, column in document.items()} for label in values[0]]
    if has_key_column and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _json_lines(text: str, path: Path, error_of_whole: json.JSONDecodeError) -> Placed:
    # Files that were joined keep their byte-order marks.
    lines = [line.strip().removeprefix("\ufeff") for line in io.StringIO(text, newline=None)]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    for number, line in numbered:
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            # Unless the first line is a value, the file is one document, and its mistake may be further down.
            is_first = number == numbered[0][0]
            cause = error_of_whole if is_first else error
            raise ValueError(
                f"{path}, line {cause.lineno if is_first else number}, is not valid JSON ({cause.msg}, column "
                f"{cause.colno}). The formats are Parquet, JSON Lines, JSON and, if so named, CSV. If the file was "
                "cut short, copy it again."
            ) from None
        yield f"{path}, line {number}", row


def _check_lone_task(task: dict[str, Any], path: Path) -> None:
    """Reject an object that may be a table of tasks. A task may have any columns, so no later check would notice."""
    if isinstance(task.get("task_id"), str | int | float) or isinstance(task.get("prompt"), str):
        return
    lists = [value for value in task.values() if isinstance(value, list) and value]
    has_rows = any(isinstance(value[0], dict) and not is_chat(value) for value in lists)
    is_keyed = bool(task) and all(isinstance(value, dict) for value in task.values())
    has_many_names = isinstance(task.get("task_id"), list | dict)
    has_many_prompts = isinstance(task.get("prompt"), list) and not is_chat(task["prompt"])
    if has_rows or is_keyed or has_many_names or has_many_prompts:
        raise ValueError(
            f"{path} holds one JSON object, which could be one task or a table of tasks. {_TABLE_ADVICE} Put one task "
            "in a list too."
        )
    if lists and len(lists) == len(task):
        logger.warning(f"{path} is read as one task, whose values are lists. {_TABLE_ADVICE}")


def _csv_rows(text: str, path: Path) -> Placed:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    text = text.lstrip("\ufeff")
    header = text.lstrip("\r\n").partition("\n")[0]
    has_columns = not set(header).isdisjoint(_DELIMITERS)
    try:
        delimiter = csv.Sniffer().sniff(header, _DELIMITERS).delimiter if has_columns else ","
    except csv.Error:
        raise ValueError(f"{path} has the header {header!r:.60}. Separate its cells by commas or by tabs.") from None
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}, is not valid CSV ({error}).") from None
    if not lines:
        return
    names = [name.strip() for name in lines.pop(0)[1]]
    for line, cells in lines:
        if len(cells) != len(names):
            raise ValueError(
                f"{path}, line {line}, has {len(cells)} cells, and the CSV header has {len(names)}. The first line "
                "must name the columns."
            )
    columns = _named_columns(names, [cells for _, cells in lines], path)
    for number, (line, _) in enumerate(lines):
        yield f"{path}, line {line}", {name: values[number] for name, values in columns.items()}


def _named_columns(names: Sequence[str], rows: Sequence[Sequence[str]], path: Path) -> dict[str, list[Any]]:
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}. Give each a name of its own.")
    columns = {}
    for place, name in enumerate(names):
        cells = [row[place] for row in rows]
        if name:
            columns[name] = _typed(name, cells)
        # pandas writes its index in a first column without a name.
        elif place > 0 and any(map(str.strip, cells)):
            raise ValueError(
                f"{path} has no name for column {place + 1}. The first line must name the columns, with no title "
                "above it."
            )
    for name in _LISTS:
        wrong = [value for value in columns.get(name, ()) if isinstance(value, str)]
        if wrong:
            raise ValueError(
                f"{path}: `{name}` is {wrong[0]!r:.60}, but in CSV a list must be written as JSON. Save the table as "
                "Parquet or JSON Lines."
            )
    return columns


def _typed(name: str, cells: Sequence[str]) -> list[Any]:
    """Parse a column's cells. They stay text unless all are numbers, booleans or JSON, so "007" keeps its zeros."""
    if name not in _MAY_BE_EMPTY:
        with suppress(ValueError):
            literals = [cell.lower() if cell.lower() in ("true", "false") else cell for cell in cells]
            values = [json.loads(literal or "null") for literal in literals]
            if not any(isinstance(value, str) for value in values):
                return values
    return [cell or ("" if name in _MAY_BE_EMPTY else None) for cell in cells]

"""A benchmark's results file, in which each run is one line of JSON."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def find_records(path: Path, **wanted: Any) -> list[Record]:
    """Return the records that have all of the `wanted` values."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]


def add_record(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")

"""The rollout format: episodes as one row per step, and those rows as Parquet files."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trl_agents.episodes import Decision, Episode, Step

FORMAT_VERSION = 1
ROLLOUT_FOLDER = "rollouts"

Row = Mapping[str, Any]

# Fixed types, so that files agree even where one rollout has only nulls or empty lists in a column.
_SCHEMA = pa.schema(
    {
        "rollout": pa.int64(),
        "group": pa.int64(),
        "episode": pa.int64(),
        "step": pa.int64(),
        "task_id": pa.string(),
        "goal": pa.string(),
        "observation": pa.string(),
        "actions": pa.list_(pa.string()),
        "prompt": pa.string(),
        "completion": pa.string(),
        "action": pa.string(),
        "well_formed": pa.bool_(),
        "reward": pa.float64(),
        "terminated": pa.bool_(),
        "truncated": pa.bool_(),
        "next_observation": pa.string(),
        "next_actions": pa.list_(pa.string()),
        "state_key": pa.string(),
        "next_state_key": pa.string(),
        "success": pa.bool_(),
        "score": pa.float64(),
        "ending": pa.string(),
        "format_version": pa.int64(),
    }
)


def write_rollout(folder: Path, rollout: int, episodes: Iterable[Episode], columns: Mapping[str, Any]) -> Path:
    """Write one rollout's file, whole or not at all. `columns` holds a trainer's own values, one for each step."""
    rows = [
        {
            "rollout": rollout,
            "group": episode.group,
            "episode": episode.index,
            "step": t,
            "task_id": episode.task_id,
            "goal": episode.goal,
            "observation": step.observation,
            "actions": step.actions,
            "prompt": step.decision.prompt,
            "completion": step.decision.completion,
            "action": step.action,
            "well_formed": step.decision.well_formed,
            "reward": step.reward,
            "terminated": step.terminated,
            "truncated": step.truncated,
            "next_observation": step.next_observation,
            "next_actions": step.next_actions,
            "state_key": step.state_key,
            "next_state_key": step.next_state_key,
            "success": episode.success,
            "score": episode.score,
            "ending": episode.ending,
            "format_version": FORMAT_VERSION,
        }
        for episode in episodes
        for t, step in enumerate(episode.steps)
    ]
    table = pa.Table.from_pylist(rows, schema=_SCHEMA)
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rollout-{rollout:06d}.parquet"
    # `datasets` skips hidden files, so an interrupted write cannot spoil the folder.
    partial = folder / f".{path.stem}.partial"
    pq.write_table(table, partial, compression="zstd")
    os.replace(partial, path)
    return path


def episodes_from_rows(rows: Sequence[Row]) -> tuple[list[Episode], list[int]]:
    """Rebuild episodes from rows in any order. Also returns the row number of each step, episode after episode."""
    found: dict[tuple[Any, Any], dict[int, int]] = defaultdict(dict)
    for number, row in enumerate(rows):
        version = _read(row, number, "format_version", _whole, default=FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"Row {number} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade trl-agents."
            )
        group, index = _read(row, number, "group", _label), _read(row, number, "episode", _label)
        t = _read(row, number, "step", _whole)
        if (first := found[group, index].setdefault(t, number)) != number:
            raise ValueError(
                f"Rows {first} and {number} are both step {t} of episode {index!r} in group {group!r}. "
                "If the rows come from several runs, give each run its own `group` values."
            )

    episodes, order = [], []
    for (group, index), numbers in found.items():
        if missing := set(range(len(numbers))) - set(numbers):
            raise ValueError(f"Episode {index!r} in group {group!r} has no step {min(missing)}. Steps count from 0.")
        steps = tuple(_step_from_row(rows[numbers[t]], numbers[t]) for t in range(len(numbers)))
        for t, step in enumerate(steps[:-1]):
            if step.terminated or step.truncated:
                raise ValueError(f"Row {numbers[t]} ends episode {index!r} in group {group!r}, but more steps follow.")
        episodes.append(Episode(group, index, steps))
        order += [numbers[t] for t in range(len(numbers))]
    return episodes, order


def _step_from_row(row: Row, number: int) -> Step:
    return Step(
        observation=_read(row, number, "observation", _text),
        actions=_read(row, number, "actions", _texts),
        decision=Decision(_read(row, number, "action", _text), _read(row, number, "well_formed", _flag, default=True)),
        reward=_read(row, number, "reward", _finite),
        terminated=_read(row, number, "terminated", _flag),
        truncated=_read(row, number, "truncated", _flag),
        next_observation=_read(row, number, "next_observation", _text),
        next_actions=_read(row, number, "next_actions", _texts),
        state_key=_read(row, number, "state_key", _text, default=None),
        next_state_key=_read(row, number, "next_state_key", _text, default=None),
    )


_REQUIRED = object()


def _read(row: Row, number: int, column: str, convert: Callable[[Any], Any], default: Any = _REQUIRED) -> Any:
    value = row.get(column)
    # pandas writes NaN where a value is absent.
    if default is not _REQUIRED and (value is None or (isinstance(value, float) and math.isnan(value))):
        return default
    if column not in row:
        raise ValueError(f"Row {number} has no column `{column}`. It has: {', '.join(map(str, row))}.")
    try:
        return convert(value)
    except (TypeError, ValueError, KeyError):
        raise ValueError(f"Row {number}: `{column}` is {value!r:.80}, but must be {_EXPECTED[convert]}.") from None


def _label(value: Any) -> Any:
    return value if isinstance(value, str) else _whole(value)


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _texts(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        raise TypeError
    return () if value is None else tuple(map(str, value))


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if not _finite(value).is_integer():
        raise ValueError
    return int(float(value)) if isinstance(value, str) else int(value)


def _flag(value: Any) -> bool:
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}[str(value).strip().lower()]


_EXPECTED: dict[Callable[[Any], Any], str] = {
    _label: "text or a whole number",
    _texts: "a list of strings",
    _finite: "a finite number",
    _whole: "a whole number",
    _flag: "true or false",
}

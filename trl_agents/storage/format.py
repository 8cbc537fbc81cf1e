"""The rollout format: episodes as one row per step, and those rows as Parquet files."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trl_agents._utils.files import replacing
from trl_agents._utils.images import as_text
from trl_agents.episodes import Episode
from trl_agents.storage.image_columns import IMAGE_FEATURES, IMAGE_FIELDS, image_columns
from trl_agents.storage.message_columns import MESSAGE_COLUMNS, message_columns

FORMAT_VERSION = 1
ROLLOUT_FOLDER = "rollouts"
# Beside a saved model: the `task_key` of each task that it or its predecessors were trained on.
TRAINED_TASKS_FILE = "trained_tasks.json"
# The folder that holds an evaluation's episodes.
EPISODE_FOLDER = "episodes"
# The Parquet metadata key that holds the credit settings, as JSON.
METADATA_KEY = b"trl_agents"
_LARGEST_DICTIONARY = 2**30
# One Arrow array holds at most 2 GB, and a row may have large images.
_ROWS_IN_AN_ARRAY = 64

CREDIT_COLUMNS = ("value", "step_advantage", "episode_advantage", "advantage")

# Fixed types, so that files agree even where one rollout has only nulls or empty lists in a column.
_SCHEMA = pa.schema(
    {
        "rollout": pa.int64(),
        "group": pa.int64(),
        "episode": pa.int64(),
        "step": pa.int64(),
        "task_id": pa.string(),
        "task_row": pa.string(),
        "goal": pa.string(),
        "rules": pa.string(),
        "observation": pa.string(),
        "actions": pa.list_(pa.string()),
        "free_form": pa.bool_(),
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
        "privileged": pa.string(),
        "expert_action": pa.string(),
        "random_action": pa.bool_(),
        "prompt_shortened": pa.bool_(),
        "success": pa.bool_(),
        "score": pa.float64(),
        "ending": pa.string(),
        "tools": pa.string(),
        "remark": pa.string(),
        "environment_reward": pa.float64(),
        "judgements": pa.string(),
        "reward_known": pa.bool_(),
        "imputed_reward": pa.float64(),
        "parent_step": pa.int64(),
        "format_version": pa.int64(),
        **dict.fromkeys(MESSAGE_COLUMNS, pa.string()),
        **IMAGE_FIELDS,
    },
    metadata=IMAGE_FEATURES,
)
COLUMNS = frozenset(_SCHEMA.names)


def rollout_path(output_dir: Path, rollout: int) -> Path:
    return output_dir / ROLLOUT_FOLDER / f"rollout-{rollout:06d}.parquet"


def metadata_of(credit: Mapping[str, Any] | None) -> dict[bytes, bytes]:
    return {METADATA_KEY: json.dumps({"credit": credit}, default=float).encode(), **IMAGE_FEATURES}


def write_episodes(
    path: Path,
    rollout: int,
    episodes: Iterable[Episode],
    columns: Mapping[str, Any],
    credit: Mapping[str, Any] | None = None,
) -> None:
    """Write the episodes to a Parquet file atomically.

    Args:
        columns: Extra columns, with one value per step.
        credit: The arguments of `assign_credit` that produced the credit columns.
    """
    table = episode_table(rollout, episodes, columns).replace_schema_metadata(metadata_of(credit))
    _widen_earlier_files(path)
    write_table(table, path)


def _widen_earlier_files(path: Path) -> None:
    """Add missing columns to the folder's earlier files.

    `datasets` needs all files to have the same columns, and version 0.1.0 wrote fewer.
    """
    files = sorted(path.parent.glob(f"{path.name.partition('-')[0]}-*.parquet"))
    # The newest file is widened last, so if it has all the columns, so do the others.
    if not files or not _missing_columns(files[-1]):
        return
    for earlier in files:
        lacking = _missing_columns(earlier)
        if lacking:
            table = pq.ParquetFile(earlier).read()
            for column in lacking:
                table = table.append_column(column, pa.nulls(len(table), column.type))
            write_table(table.replace_schema_metadata(table.schema.metadata | IMAGE_FEATURES), earlier)


def _missing_columns(path: Path) -> list[pa.Field]:
    """Return the columns that a file lacks. A damaged or foreign file gives none, so it is left unchanged."""
    try:
        schema = pq.read_schema(path)
    except pa.ArrowInvalid:
        return []
    return [
        column for column in _SCHEMA if column.name not in schema.names and METADATA_KEY in (schema.metadata or {})
    ]


def write_table(table: pa.Table, path: Path, rows_at_once: int | None = None) -> None:
    """Write a table atomically. With images, the dictionary limit is raised so that each image is stored once."""
    has_images = "images" in table.column_names and table["images"].null_count < len(table)
    limit = _LARGEST_DICTIONARY if has_images else None
    with replacing(path) as partial:
        pq.write_table(table, partial, rows_at_once, compression="zstd", dictionary_pagesize_limit=limit)


def episode_table(rollout: int, episodes: Iterable[Episode], columns: Mapping[str, Any]) -> pa.Table:
    """Return a table with one row per step, and the extra `columns`."""
    episodes = list(episodes)
    rows = [
        {
            "rollout": rollout,
            "group": episode.group,
            "episode": episode.index,
            "step": t,
            "task_id": episode.task_id,
            "task_row": None if t else json.dumps(_as_json(episode.task)),
            "goal": episode.goal,
            "rules": step.rules or episode.rules,
            "observation": step.observation,
            "actions": step.actions,
            "free_form": step.free_form,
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
            "privileged": step.privileged,
            "expert_action": step.expert_action,
            "random_action": step.decision.random,
            "prompt_shortened": step.decision.prompt_shortened,
            "success": episode.success,
            "score": episode.score,
            "ending": episode.ending,
            "tools": _changed_tools(episode, t),
            "remark": step.decision.remark,
            "environment_reward": step.environment_reward,
            "judgements": json.dumps(episode.rewards) if episode.rewards and not t else None,
            "reward_known": episode.reward_known,
            "imputed_reward": episode.imputed_reward,
            "parent_step": step.parent,
            "format_version": FORMAT_VERSION,
            **messages,
        }
        for episode in episodes
        for t, (step, messages) in enumerate(zip(episode.steps, message_columns(episode.steps), strict=True))
    ]
    for number, images in image_columns(episodes):
        rows[number] |= images
    size = _ROWS_IN_AN_ARRAY if any("images" in row for row in rows) else max(len(rows), 1)
    parts = [pa.Table.from_pylist(rows[at : at + size], schema=_SCHEMA) for at in range(0, max(len(rows), 1), size)]
    table = pa.concat_tables(parts)
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    return table


def _changed_tools(episode: Episode, t: int) -> str | None:
    tools = episode.steps[t].tools if t else episode.tools
    before = episode.steps[t - 1].tools if t else ()
    return None if tuple(tools) == tuple(before) else json.dumps(tools)


def _as_json(value: Any) -> Any:
    """Make a task JSON-serializable. Arrays become lists, and other unsupported values become text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _as_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, str | int | float | None) else as_text(value)

"""A run's rollout files as a Dataset, here or on the Hub."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, DatasetCardData, HfApi

from trl_agents.cards import plain, table
from trl_agents.rollout_format import FORMAT_VERSION, ROLLOUT_FOLDER

_PATTERN = "rollout-*.parquet"


def rollout_files(path: str | Path) -> list[Path]:
    """The files of a run's output folder or of its `rollouts/`, in order."""
    folder = Path(path).expanduser()
    files = sorted((folder / ROLLOUT_FOLDER).glob(_PATTERN)) or sorted(folder.glob(_PATTERN))
    if not files:
        raise FileNotFoundError(f"{folder} holds no rollouts. A trainer writes them unless `save_rollouts` is False.")
    return files


def read_rollout(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        file = pq.ParquetFile(path)
        versions = file.read(["format_version"]).to_pydict().get("format_version") or [FORMAT_VERSION]
        rows = file.read(columns)
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(
            f"{path} is not a whole Parquet file ({error}). If it was cut short, copy it again."
        ) from None
    if (version := max(versions)) > FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}; this release reads up to {FORMAT_VERSION}. Upgrade.")
    return rows


def load_rollouts(path: str | Path) -> Dataset:
    """All rollouts of a run, in memory, with one row for each step."""
    return Dataset(pa.concat_tables(map(read_rollout, rollout_files(path)), promote_options="permissive"))


def push_rollouts(path: str | Path, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
    """Upload a run's rollouts as a dataset with a card, in place of any that it held, and return its address.

    Args:
        private: Unless it is False, a public repository is refused. Rollouts may hold private text.
    """
    files, api = rollout_files(path), HfApi(token=token)
    url = api.create_repo(repo_id, repo_type="dataset", private=private, exist_ok=True)
    if private and not api.dataset_info(url.repo_id).private:
        raise ValueError(f"The dataset {url.repo_id} exists and is public. Pass `private=False`, or another name.")
    names = {f"data/{file.name}": file for file in files}
    present = api.list_repo_files(url.repo_id, repo_type="dataset")
    operations: list[Any] = [
        CommitOperationAdd("README.md", _card(files, url.repo_id).encode()),
        *(CommitOperationAdd(name, file) for name, file in names.items()),
        *(
            CommitOperationDelete(name)
            for name in present
            if Path(name).match(f"data/{_PATTERN}") and name not in names
        ),
    ]
    api.create_commit(url.repo_id, operations, commit_message=f"Upload {len(files)} rollouts", repo_type="dataset")
    return str(url)


def _card(files: list[Path], repo_id: str) -> str:
    rows = [row for file in files for row in read_rollout(file, ["step", "task_id", "success"]).to_pylist()]
    episodes = [row for row in rows if row["step"] == 0]
    columns = pq.read_schema(files[0]).names
    header = DatasetCardData(
        task_categories=["reinforcement-learning"],
        tags=["trl-agents"],
        configs=[{"config_name": "default", "data_files": [{"split": "train", "path": f"data/{_PATTERN}"}]}],
    )
    facts = {
        "rollouts": len(files),
        "tasks": len({row["task_id"] for row in episodes}),
        "episodes": len(episodes),
        "steps": len(rows),
        "episodes that succeeded": sum(bool(row["success"]) for row in episodes),
        "format version": FORMAT_VERSION,
    }
    return f"""---
{header.to_yaml()}
---

# Agent rollouts

Episodes that a language model played while it was trained with trl_agents, as one row for each step. The policy
changes from one `rollout` to the next. The episodes of a `group` had the same task.

{table(("", "count"), facts.items())}

Columns: {plain(", ".join(columns))}.

```python
from datasets import load_dataset

steps = load_dataset("{repo_id}", split="train")
```
"""

"""A run's rollouts as a dataset on the Hub."""

from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, DatasetCardData, HfApi

from trl_agents._utils.cards import plain, table
from trl_agents.storage.format import FORMAT_VERSION
from trl_agents.storage.sources import data_files, read_parquet

_PATTERN = "rollout-*.parquet"


def push_rollouts(path: str | Path, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
    """Upload a run's rollouts as a dataset with a card, replacing any earlier rollouts, and return its URL.

    Args:
        path: The run's folder.
        repo_id: The dataset's name on the Hub.
        token: The Hub token. By default, the one that you are logged in with.
        private: Unless it is False, a public repository is refused. Rollouts may hold private text.
    """
    files = [file for file in data_files(Path(path).expanduser()) if file.match(_PATTERN)]
    api = HfApi(token=token)
    if not files:
        raise FileNotFoundError(f"{path} holds no rollouts of a trainer, which are named {_PATTERN}.")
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
    rows = [row for file in files for row in read_parquet(file, ["step", "task_id", "success"]).to_pylist()]
    episodes = [row for row in rows if row["step"] == 0]
    successes = [row["success"] for row in episodes if row["success"] is not None]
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
        "episodes that succeeded": sum(successes) if successes else "unknown",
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

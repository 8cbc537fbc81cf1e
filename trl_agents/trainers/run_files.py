"""What a run keeps in its output folder, beside what `Trainer` saves."""

import json
from pathlib import Path

from trl_agents.trainers.agent_config import AgentConfig

ROLLOUT_FOLDER = "rollouts"
AGENT_FILE = "agent_config.json"
FORMAT_VERSION = 1

_ACTING_SETTINGS = (
    "action_mode",
    "history_length",
    "max_episode_steps",
    "max_prompt_length",
    "max_completion_length",
    "eval_temperature",
    "chat_template_kwargs",
)


def write_agent_file(folder: Path, args: AgentConfig, rollouts: int) -> None:
    """Record how the saved model was made to act, and how many rollouts it has learnt from."""
    settings = {name: getattr(args, name) for name in _ACTING_SETTINGS}
    content = {"format_version": FORMAT_VERSION, "rollouts": rollouts, **settings}
    (folder / AGENT_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_rollout_count(checkpoint: Path) -> int:
    path = checkpoint / AGENT_FILE
    try:
        content = json.loads(path.read_bytes())
        version, rollouts = int(content["format_version"]), int(content["rollouts"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot resume from {checkpoint}: its {AGENT_FILE} is missing or damaged.") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version}; this release reads up to {FORMAT_VERSION}. Upgrade.")
    return rollouts


def holds_a_run(folder: Path) -> bool:
    patterns = (f"{ROLLOUT_FOLDER}/*.parquet", "checkpoint-*")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def unused_folder(stem: str) -> str:
    """`stem`, or the first of `stem-2`, `stem-3`, … that holds no run."""
    folder, number = stem, 1
    while holds_a_run(Path(folder)):
        number += 1
        folder = f"{stem}-{number}"
    return folder

"""What a run keeps in its output folder, beside what `Trainer` saves."""

import json
from dataclasses import asdict
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from trl_agents.policy.settings import AGENT_FILE, FORMAT_VERSION, ActingSettings, read_agent_file
from trl_agents.trainers.agent_config import AgentConfig

ROLLOUT_FOLDER = "rollouts"


def write_agent_file(folder: Path, args: AgentConfig, rollouts: int, steps: int) -> None:
    """Record how the saved model was made to act, and how far it was trained."""
    settings = asdict(ActingSettings().updated(vars(args)))
    content = {"format_version": FORMAT_VERSION, "rollouts": rollouts, "steps": steps, **settings}
    content["tasks_per_rollout"] = args.tasks_per_rollout
    (folder / AGENT_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_position(checkpoint: Path, args: AgentConfig) -> tuple[int, int]:
    """The rollouts and the optimizer steps behind a checkpoint."""
    content = read_agent_file(checkpoint / AGENT_FILE)
    try:
        rollouts, steps, tasks = (int(content[name]) for name in ("rollouts", "steps", "tasks_per_rollout"))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot resume from {checkpoint}: its {AGENT_FILE} is damaged.") from error
    if tasks != args.tasks_per_rollout:
        raise ValueError(
            f"`tasks_per_rollout` is {args.tasks_per_rollout}, but {checkpoint} was trained with {tasks}, and the "
            "order of the tasks follows from it. Keep it, or start a new run with the checkpoint as its `model`."
        )
    return rollouts, steps


def starting_checkpoint(output_dir: Path, resume: str | Path | bool | None) -> Path | None:
    """The checkpoint that a run starts from, or None for a new run, which must not be mixed with an earlier one."""
    # From the command line, True and False arrive as text.
    if not resume or str(resume).lower() == "false":
        if holds_a_run(output_dir):
            other_way = "set `resume_from_checkpoint` to True" if get_last_checkpoint(output_dir) else "delete it"
            raise FileExistsError(f"{output_dir} already holds a run. Choose another `output_dir`, or {other_way}.")
        return None
    checkpoint = get_last_checkpoint(output_dir) if str(resume).lower() == "true" else resume
    if checkpoint is None:
        raise ValueError(f"`resume_from_checkpoint` is set, but {output_dir} holds no checkpoint.")
    if not Path(str(checkpoint), TRAINER_STATE_NAME).is_file():
        raise ValueError(f"Cannot resume from {checkpoint}: it has no {TRAINER_STATE_NAME}. Name a whole checkpoint.")
    return Path(str(checkpoint))


def holds_a_run(folder: Path) -> bool:
    patterns = (f"{ROLLOUT_FOLDER}/*.parquet", "checkpoint-*", AGENT_FILE)
    return any(any(folder.glob(pattern)) for pattern in patterns)


def unused_folder(stem: str) -> str:
    """`stem`, or the first of `stem-2`, `stem-3`, … that holds no run."""
    folder, number = stem, 1
    while holds_a_run(Path(folder)):
        number += 1
        folder = f"{stem}-{number}"
    return folder

"""Handles `train` on a run that has already trained, by the same trainer or by a job that restarts after its end."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from trl_agents._utils.files import write_json
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.files import Position
from trl_agents.trainers.run.plan import RunPlan

_FINISHED = "finished.json"


class Length(NamedTuple):
    """A run's limits. None and -1 are no limit."""

    rollouts: int | None = None
    steps: int = -1
    minutes: float | None = None


def is_over(plan: RunPlan, position: Position) -> bool:
    if plan.is_out_of_time(position.seconds) and not position.pending:
        return True
    return plan.expected_steps(position.rollouts, position.steps + len(position.pending), 1) <= position.steps


def lengthen(args: AgentConfig, first: Length, position: Position, rollouts: int | None) -> str:
    """Extend each limit that the run has reached by its `first` length. Return a message that says so."""
    if rollouts is not None and position.rollouts >= rollouts and not position.pending:
        args.max_rollouts = position.rollouts + (first.rollouts or rollouts)
    if 0 < args.max_steps <= position.steps:
        args.max_steps = position.steps + (first.steps if first.steps > 0 else args.max_steps)
    if args.max_minutes:
        args.max_minutes = math.ceil(position.seconds) / 60 + (first.minutes or args.max_minutes)
    limits = {
        "max_rollouts": args.max_rollouts or 0,
        "max_steps": args.max_steps,
        "max_minutes": args.max_minutes or 0,
    }
    listed = ", ".join(f"`{name}` is now {round(limit, 2)}" for name, limit in limits.items() if limit > 0)
    return f"This trainer has already had {position.rollouts} rollouts, and trains as long again: {listed}."


def mark_finished(folder: Path, position: Position) -> None:
    """Record where the run ended. If only the best checkpoint is kept, no other file says how far it went."""
    write_json(
        folder / _FINISHED, {"rollouts": position.rollouts, "steps": position.steps, "seconds": position.seconds}
    )


def finished_at(folder: Path) -> Position | None:
    try:
        content = json.loads((folder / _FINISHED).read_bytes())
        return Position(int(content["rollouts"]), int(content["steps"]), seconds=float(content.get("seconds", 0)))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / _FINISHED} is damaged. Delete it to go on from the last checkpoint.") from None


def unmark_finished(folder: Path) -> None:
    (folder / _FINISHED).unlink(missing_ok=True)

"""`train` on a run that has been trained: by the same trainer, or by a job that starts again after its end."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_agents._utils.files import write_json
from trl_agents.trainers.agent_config import AgentConfig
from trl_agents.trainers.run.files import Position
from trl_agents.trainers.run.plan import RunPlan

_FINISHED = "finished.json"
# The trainer has built its parts from these, and from all that begin with "vllm_".
_SET_ONCE = (
    *(
        "use_vllm",
        "reward_weights",
        "success_reward",
        "model_init_kwargs",
        "disable_dropout",
        "use_cpu",
        "bf16",
        "fp16",
    ),
    *("deepspeed", "report_to", "vf_coef", "separate_value_model", "value_learning_rate"),
)


def set_once(args: AgentConfig) -> dict[str, Any]:
    return {name: repr(value) for name, value in vars(args).items() if name in _SET_ONCE or name.startswith("vllm_")}


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name, value in before.items():
        if now[name] != value:
            raise ValueError(f"`{name}` was {value} when the trainer was made. Make a new one to change it.")


def is_over(plan: RunPlan, position: Position) -> bool:
    return plan.expected_steps(position.rollouts, position.steps + len(position.pending), 1) <= position.steps


def lengthen(args: AgentConfig, first: tuple[int | None, int], position: Position, rollouts: int | None) -> str:
    """Raise each limit that has been reached by the `first` run's rollouts or steps. Return that in words."""
    if rollouts is not None and position.rollouts >= rollouts and not position.pending:
        args.max_rollouts = position.rollouts + (first[0] or rollouts)
    if 0 < args.max_steps <= position.steps:
        args.max_steps = position.steps + (first[1] if first[1] > 0 else args.max_steps)
    limits = [
        f"`{name}` is now {limit}" for name in ("max_rollouts", "max_steps") if (limit := getattr(args, name) or 0) > 0
    ]
    return f"This trainer has already had {position.rollouts} rollouts, and trains as long again: {', '.join(limits)}."


def mark_finished(folder: Path, position: Position) -> None:
    """Where only the best checkpoint is kept, no other file says how far the run went."""
    write_json(folder / _FINISHED, {"rollouts": position.rollouts, "steps": position.steps})


def finished_at(folder: Path) -> Position | None:
    try:
        content = json.loads((folder / _FINISHED).read_bytes())
        return Position(int(content["rollouts"]), int(content["steps"]))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / _FINISHED} is damaged. Delete it to go on from the last checkpoint.") from None


def unmark_finished(folder: Path) -> None:
    (folder / _FINISHED).unlink(missing_ok=True)

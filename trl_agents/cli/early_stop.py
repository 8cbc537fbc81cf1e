"""The demo's early-stopping callback."""

from statistics import fmean
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState


class StopAtSuccess(TrainerCallback):
    """Stops training once the recent success rate reaches `target`. It reads the logs, so set `logging_steps=1`."""

    def __init__(self, target: float, over_rollouts: int) -> None:
        self._target = target
        self._window = over_rollouts

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        recent = [line["success_rate"] for line in state.log_history if "success_rate" in line][-self._window :]
        if len(recent) == self._window and fmean(recent) >= self._target:
            control.should_training_stop = True

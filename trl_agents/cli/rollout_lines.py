"""The demo's progress report and stopping rule."""

import time
from statistics import fmean
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState


class RolloutLines(TrainerCallback):
    """Prints a line for each rollout, and stops the run once the last few solved enough of their training tasks.

    It reads the logs, so it needs `logging_steps=1`.
    """

    def __init__(self, stop_at_success: float, over_rollouts: int) -> None:
        self._target = stop_at_success
        self._window = over_rollouts
        self._success_rates: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict, **_: Any) -> None:
        if "success_rate" not in logs:
            return
        self._success_rates.append(logs["success_rate"])
        if state.is_world_process_zero:
            print(
                f"rollout {len(self._success_rates):3}   training success {logs['success_rate']:.2f}   "
                f"steps an episode {logs['episode_length']:4.1f}   {time.perf_counter() - self._start:4.0f} s",
                flush=True,
            )
        recent = self._success_rates[-self._window :]
        if len(recent) == self._window and fmean(recent) >= self._target:
            control.should_training_stop = True

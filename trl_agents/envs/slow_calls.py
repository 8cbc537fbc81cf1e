"""Warnings about calls to an environment that do not return."""

import logging
import os
import threading
import time
from dataclasses import dataclass, field
from functools import cache

from trl_agents._utils.texts import printable

logger = logging.getLogger(__name__)

FIRST_WARNING_SECONDS = 30.0
# After a warning, the threshold for that name is this multiple of the wait, so a merely slow tool stops warning.
_BACK_OFF = 4
_CHECK_SECONDS = 0.5


@dataclass(eq=False)
class WatchedCall:
    """A call that a background thread warns about if too much time passes between `begin` and `end`.

    Attributes:
        name: What was called, such as "the tool `search`".
        patience: The warning threshold in seconds for each name that has had a warning. A pool's calls share it.
    """

    name: str
    task_id: str | None = None
    patience: dict[str, float] = field(default_factory=dict)
    _began: float = 0.0

    def begin(self) -> None:
        self._began = time.monotonic()
        _running_calls(os.getpid())[self] = None

    def end(self) -> None:
        _running_calls(os.getpid()).pop(self, None)

    def warn_if_slow(self) -> None:
        self.warn_after(time.monotonic() - self._began)

    def warn_after(self, seconds: float) -> None:
        """Warn if `seconds` has reached the threshold for this call's name."""
        if seconds < self.patience.get(self.name, FIRST_WARNING_SECONDS):
            return
        self.patience[self.name] = seconds * _BACK_OFF
        if self.task_id is None:
            logger.warning(printable(f"Still waiting for {self.name}, after {seconds:.0f} s."))
            return
        logger.warning(
            printable(
                f"Still waiting for {self.name} on task {self.task_id!r}, after {seconds:.0f} s. If it hangs, set "
                "`environment_timeout` to the seconds after which such an episode is dropped."
            )
        )


@cache
def _running_calls(process: int) -> dict[WatchedCall, None]:
    """Return the running calls, oldest first. The cache is per process, since a fork does not inherit the thread."""
    calls: dict[WatchedCall, None] = {}
    threading.Thread(target=_watch, args=(calls,), name="trl_agents slow calls", daemon=True).start()
    return calls


def _watch(calls: dict[WatchedCall, None]) -> None:
    while True:
        time.sleep(_CHECK_SECONDS)
        for call in calls.copy():
            call.warn_if_slow()

"""Starts child processes so that neither they nor their descendants outlive this process."""

import contextlib
import os
import signal
import subprocess
import weakref
from collections.abc import Sequence
from typing import Any

import psutil

# Its input ends when the trainer's process does, however that happens. It then kills its own process group.
_GUARD = ["/bin/sh", "-c", "read line; kill -s KILL 0"]


class ProcessGroup:
    """A separate process group. Ctrl-C does not reach it, so the trainer can shut it down cleanly."""

    def __init__(self) -> None:
        guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self.id = guard.pid
        self._children: list[subprocess.Popen] = []
        self._descendants: list[psutil.Process] = []
        self._kill = weakref.finalize(self, _kill, os.getpid(), guard, self._children, self._descendants)

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen:
        self._children.append(subprocess.Popen(command, process_group=self.id, **options))
        return self._children[-1]

    def note_descendants(self, pid: int) -> None:
        """Record the descendants of a live member. Some may have left the group, and can be found only through it."""
        with contextlib.suppress(psutil.Error):
            self._descendants += psutil.Process(pid).children(recursive=True)

    def kill(self) -> None:
        self._kill()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"signal {-code}, {signal.strsignal(-code)}{hint}"


def _kill(
    owner: int, guard: subprocess.Popen, children: list[subprocess.Popen], descendants: list[psutil.Process]
) -> None:
    # A fork of the trainer, such as one that `Dataset.map` makes, inherits this finalizer.
    if os.getpid() != owner:
        return
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(guard.pid, signal.SIGKILL)
    for child in children:
        child.kill()
        child.wait()
    guard.communicate()

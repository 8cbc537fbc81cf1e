"""One worker process, as the trainer's process sees it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from multiprocessing import Pipe
from typing import IO

import psutil

# Started afresh: a fork is unsafe beside CUDA and threads, and multiprocessing's spawn would run the user's script
# again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; descriptors = map(int, sys.argv[1:3]); del sys.argv[1:]\n"
    "from trl_agents.rollout.worker_main import serve; serve(*descriptors)"
)
# Its input ends when the trainer's process does, however that happens. It then kills its own process group.
_GUARD = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
_CLOSING_SECONDS = 10
# Some environments draw from a set of strings. With one hash seed, a task is the same in every worker of every run.
_DEFAULT_VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class Worker:
    """A process that never outlives this one, nor does anything that it starts.

    It has a process group of its own, so Ctrl-C reaches only the trainer, which then closes it in good order.
    """

    def __init__(self) -> None:
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        self.connection, other_end = Pipe()
        descriptors = other_end.fileno(), self._stack_file.fileno()
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=guard.pid,
                env={**_DEFAULT_VARIABLES, **os.environ, "PYTHONUNBUFFERED": "1"},
            )
        self._descendants: list[psutil.Process] = []
        self._kill = weakref.finalize(
            self, _kill, os.getpid(), guard, self._process, self._descendants, self._stack_file
        )

    def kill(self) -> None:
        self._note_descendants()
        self._kill()
        self.connection.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode
        if code is None:
            return "a closed connection"
        if code >= 0:
            return f"exit code {code}"
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        return f"signal {-code}, {signal.strsignal(-code)}{hint}"

    def stack(self) -> str:
        """Where it is now, or where it was when it crashed."""
        if self.alive:
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
        self._stack_file.seek(0)
        return self._stack_file.read().decode(errors="replace")

    def _note_descendants(self) -> None:
        """Some may have left the process group. They can be found only while the worker lives."""
        if self.alive:
            with contextlib.suppress(psutil.Error):
                self._descendants += psutil.Process(self._process.pid).children(recursive=True)

    def ask_to_close(self) -> None:
        self._note_descendants()
        with contextlib.suppress(OSError):
            self.connection.send(None)

    def wait_until_closed(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)


def _kill(
    owner: int,
    guard: subprocess.Popen,
    process: subprocess.Popen,
    descendants: list[psutil.Process],
    stack_file: IO[bytes],
) -> None:
    # A fork of the trainer, such as one that `Dataset.map` makes, inherits this finalizer.
    if os.getpid() != owner:
        return
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(guard.pid, signal.SIGKILL)
    process.kill()
    process.wait()
    guard.communicate()
    stack_file.close()

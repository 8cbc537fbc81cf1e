"""The trainer's handle on one worker process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from multiprocessing import Pipe

from trl_agents.rollout.process_group import ProcessGroup, describe_exit

# Workers start a fresh interpreter: forking is unsafe with CUDA and threads, and multiprocessing's spawn would run the
# user's script again.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; descriptors = map(int, sys.argv[1:3]); del sys.argv[1:]\n"
    "from {module} import serve; serve(*descriptors)"
)
_CLOSING_SECONDS = 10
# Some environments draw from a set of strings. With one hash seed, a task is the same in every worker of every run.
_DEFAULT_VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class Worker:
    """A process that runs the function `serve` of a `module`, in a `ProcessGroup` of its own."""

    def __init__(self, module: str = "trl_agents.rollout.worker_main") -> None:
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._close_stack_file = weakref.finalize(self, self._stack_file.close)
        self._group = ProcessGroup()
        self.connection, other_end = Pipe()
        descriptors = (other_end.fileno(), self._stack_file.fileno())
        with other_end:
            self._process = self._group.start(
                [sys.executable, "-c", _PROGRAM.format(module=module), *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_DEFAULT_VARIABLES, **os.environ, "PYTHONUNBUFFERED": "1"},
            )

    def kill(self) -> None:
        self._note_descendants()
        self._group.kill()
        self._close_stack_file()
        self.connection.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode
        return "a closed connection" if code is None else describe_exit(code)

    def stack(self) -> str:
        """Return the worker's current stack trace, or the one from its crash."""
        if self.alive:
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
        self._stack_file.seek(0)
        return self._stack_file.read().decode(errors="replace")

    def _note_descendants(self) -> None:
        if self.alive:
            self._group.note_descendants(self._process.pid)

    def ask_to_close(self) -> None:
        self._note_descendants()
        with contextlib.suppress(OSError):
            self.connection.send(None)

    def wait_until_closed(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)

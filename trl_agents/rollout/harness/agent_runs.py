"""One run of an agent: a function in a thread or in a forked process, or a command."""

import asyncio
import contextlib
import copy
import ctypes
import inspect
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import IO, Any, Protocol

import cloudpickle
import psutil

from trl_agents._utils.images import json_form
from trl_agents.envs.adapters.awaiting import Awaiter
from trl_agents.envs.error_texts import without_credentials
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.runner import Fault
from trl_agents.rollout.harness.results import AgentResult, bind, result_of_call
from trl_agents.rollout.process_group import ProcessGroup, describe_exit
from trl_agents.rollout.worker import Worker

# The grace period for an agent to end by itself, and to clean up after each interruption.
_INTERRUPTION_SECONDS = 0.3
_BYTES_SHOWN = 4000
_MAX_LAST_LINE_BYTES = 2**20


class AgentRun(Protocol):
    def start(self) -> None:
        """Start the run. This is separate from `__init__`, so that a run interrupted here can still be stopped."""

    def result(self) -> AgentResult | None:
        """Return the run's result, or None if it is still running."""

    def whereabouts(self) -> str:
        """Return a stack trace or error output that shows where the run hangs, if there is any."""

    def stop(self) -> bool:
        """Try to stop the run and all that it started, without waiting. Return whether it has ended."""


class ThreadRun:
    """Runs a function in a thread. Python can interrupt a thread only between instructions, not in a blocking call."""

    def __init__(self, agent: Callable[..., Any], base_url: str, api_key: str, task: Mapping[str, Any]) -> None:
        # The episodes of a group share a row, so an agent that edits its task must get a copy.
        call = bind(agent, base_url, api_key, copy.deepcopy(dict(task)))
        self._result: AgentResult | None = None
        self._task: asyncio.Task | None = None
        self._next_interruption: float | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name="trl_agents agent", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def result(self) -> AgentResult | None:
        return self._result

    def whereabouts(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = traceback.extract_stack(frame) if frame and not self._task else ()
        return "".join(f'  File "{one.filename}", line {one.lineno}, in {one.name}\n' for one in frames)

    def stop(self) -> bool:
        now = time.monotonic()
        if self._next_interruption is None or now >= self._next_interruption:
            if self._next_interruption is not None:
                self._interrupt()
            self._next_interruption = now + _INTERRUPTION_SECONDS
        return not self._thread.is_alive() and (self._task is None or self._task.done())

    def _interrupt(self) -> None:
        if self._task:
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        elif self._result is None and self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))

    def _run(self, call: Callable[[], Any]) -> None:
        with contextlib.suppress(SystemExit):
            if self._next_interruption is None:
                self._result = result_of_call(call, self._wait_for)
        _close_thread_event_loop()

    def _wait_for(self, value: Any) -> Any:
        return Awaiter()(self._as_the_task(value)) if inspect.isawaitable(value) else value

    async def _as_the_task(self, awaitable: Awaitable[Any]) -> Any:
        self._task = asyncio.current_task()
        return await awaitable


class CommandRun:
    def __init__(self, command: Sequence[str], base_url: str, api_key: str, task: Mapping[str, Any]) -> None:
        variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": api_key}
        # The OpenAI Agents SDK would send its traces to OpenAI, under the episode's key.
        variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
        self._command = command
        self._variables = os.environ | variables
        self._task = task
        self._files = contextlib.ExitStack()
        self._output = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._errors = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._group = ProcessGroup()
        self._process: subprocess.Popen | None = None

    def start(self) -> None:
        with tempfile.TemporaryFile("w+") as given:
            print(json.dumps(dict(self._task), default=json_form), file=given, flush=True)
            given.seek(0)
            try:
                self._process = self._group.start(
                    self._command, stdin=given, stdout=self._output, stderr=self._errors, env=self._variables
                )
            except OSError as error:
                program = self._command[0]
                raise ContractError(f"The agent's command {program!r} cannot be run: {error.strerror}.") from None

    def result(self) -> AgentResult | None:
        code = self._process.poll() if self._process else None
        if code is None:
            return None
        if code:
            return AgentResult(fault=Fault(f"ended with {describe_exit(code)}", self.whereabouts()))
        return AgentResult(last_line=_tail(self._output, _MAX_LAST_LINE_BYTES).strip().rpartition("\n")[2])

    def whereabouts(self) -> str:
        return without_credentials(_tail(self._errors, _BYTES_SHOWN))

    def stop(self) -> bool:
        if self._process and self._process.poll() is None:
            self._group.note_descendants(self._process.pid)
        self._group.kill()
        self._files.close()
        return True


class ForkServer:
    """A worker that loads the agent once and forks for each episode, so that episodes do not repeat the imports."""

    def __init__(self, pickled_agent: bytes) -> None:
        self._worker = Worker("trl_agents.rollout.harness.fork_main")
        try:
            self._worker.connection.send_bytes(pickled_agent)
            self._receive()
        except BaseException:
            self.close()
            raise

    def fork(self, group: ProcessGroup, arguments: tuple[Any, ...], results: Connection) -> int:
        """Start the agent in the group, with the `arguments` of `bind`, and return the process's id."""
        self._worker.connection.send_bytes(cloudpickle.dumps((group.id, *arguments)))
        send_handle(self._worker.connection, results.fileno(), None)
        return self._receive()

    def close(self) -> None:
        self._worker.kill()

    def _receive(self) -> Any:
        try:
            message = self._worker.connection.recv()
        except (EOFError, OSError):
            message = ContractError(f"The agent's worker process ended ({self._worker.cause_of_death()}).")
        if isinstance(message, ContractError):
            raise message
        return message


class ForkedRun:
    def __init__(self, server: ForkServer, base_url: str, api_key: str, task: Mapping[str, Any]) -> None:
        self._server = server
        self._arguments = (base_url, api_key, dict(task))
        self._group = ProcessGroup()
        self._results, self._other_end = Pipe(duplex=False)
        self._pid: int | None = None

    def start(self) -> None:
        with self._other_end:
            self._pid = self._server.fork(self._group, self._arguments, self._other_end)

    def result(self) -> AgentResult | None:
        # A process that the agent forked can keep the pipe open.
        is_alive = self._is_alive()
        if self._results.poll():
            with contextlib.suppress(EOFError):
                return self._results.recv()
        elif is_alive:
            return None
        return AgentResult(fault=Fault("ended its process without returning"))

    def whereabouts(self) -> str:
        return ""

    def stop(self) -> bool:
        if self._pid and not self._results.closed:
            self._group.note_descendants(self._pid)
        self._group.kill()
        self._results.close()
        return not self._is_alive()

    def _is_alive(self) -> bool:
        return self._pid is not None and psutil.pid_exists(self._pid)


def _close_thread_event_loop() -> None:
    """Close the loop that a framework's `run_sync` leaves open, with its descriptors and executor threads."""
    with contextlib.suppress(RuntimeError, SystemExit):
        loop = asyncio.get_event_loop()
        with asyncio.Runner(loop_factory=lambda: loop):
            pass


def _tail(file: IO[bytes], most_bytes: int) -> str:
    """Return the end of the file without moving its offset, which the child process shares."""
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), most_bytes, max(size - most_bytes, 0)).decode(errors="replace")

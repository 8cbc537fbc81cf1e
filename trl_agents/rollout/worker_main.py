"""The entry point of a worker process: a `LocalPool` that reads its requests from a socket."""

import faulthandler
import importlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from trl_agents.envs import slow_calls
from trl_agents.envs.error_texts import traceback_text
from trl_agents.envs.protocol import ContractError
from trl_agents.rollout.pool import LocalPool

# How often to poll for new requests while async calls are in progress.
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class ImportBegan:
    """Tells the trainer's process to pause the timeout while the worker imports a module."""


@dataclass(frozen=True)
class ImportEnded:
    seconds: float


@dataclass(frozen=True)
class SlowCall:
    """A warning for the trainer's log."""

    text: str


def serve(descriptor: int, stack_file: int) -> None:
    connection = Connection(descriptor)
    # A stack trace is the only clue to an environment that hangs, or crashes in compiled code.
    faulthandler.enable(stack_file)
    faulthandler.register(signal.SIGUSR1, stack_file)
    try:
        pool = LocalPool(pickle.loads(connection.recv_bytes()))
    except Exception as error:
        connection.send(
            ContractError(
                f"A worker process could not load `environment_factory`:\n{traceback_text(error)}"
                "Set `environment_workers=0` to play in the trainer's process."
            )
        )
        return
    outbox = _Outbox(connection)
    slow_calls.logger.addHandler(outbox)
    slow_calls.logger.propagate = False
    _report_imports(outbox)
    outbox.send(None)
    while True:
        if pool.is_waiting and not connection.poll():
            events = pool.resume(_POLL_SECONDS)
        else:
            requests = connection.recv()
            if requests is None:
                break
            events = pool.start(requests)
        try:
            for event in events:
                outbox.send(event)
        except ValueError as error:
            outbox.send(ContractError(str(error)))
    pool.close()
    sys.stdout.flush()


class _Outbox(logging.Handler):
    """Sends messages and log records to the trainer's process, from any thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.Lock()
        self._owner = os.getpid()

    def send(self, message: object) -> None:
        # A process that the environment forks inherits this object.
        if os.getpid() == self._owner:
            data = pickle.dumps(message)
            with self._sending:
                self._connection.send_bytes(data)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(SlowCall(record.getMessage()))


def _report_imports(outbox: _Outbox) -> None:
    """Report when imports begin and end, so that the timeout can exclude them.

    Every new worker repeats the imports, so a timeout that counted them could kill one worker after another.

    Python has no public hook for the end of an import. `import` and `import_module` both load through this function.
    """
    machinery: Any = importlib._bootstrap
    load = machinery._find_and_load
    thread = threading.local()

    def load_and_report(name: str, *args: Any) -> Any:
        if name in sys.modules or getattr(thread, "is_importing", False):
            return load(name, *args)
        thread.is_importing = True
        began = time.monotonic()
        outbox.send(ImportBegan())
        try:
            return load(name, *args)
        finally:
            outbox.send(ImportEnded(time.monotonic() - began))
            thread.is_importing = False

    machinery._find_and_load = load_and_report

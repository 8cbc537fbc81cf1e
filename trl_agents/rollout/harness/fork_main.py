"""The entry point of a `ForkServer`'s worker process."""

import importlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import numpy as np

from trl_agents.envs.adapters.awaiting import Awaiter
from trl_agents.envs.error_texts import traceback_text
from trl_agents.envs.protocol import ContractError
from trl_agents.rollout.harness.results import bind, result_of_call

# Nearly every agent uses these, and the client imports them only at its first call.
_PRELOADED = ("openai.resources.chat", "openai.resources.responses")


def serve(descriptor: int, stack_file: int) -> None:
    connection = Connection(descriptor)
    try:
        agent = pickle.loads(connection.recv_bytes())
    except Exception as error:
        advice = "Unset `environment_timeout` and `environment_workers` to run it in the trainer's process."
        connection.send(ContractError(f"A worker process could not load the agent:\n{traceback_text(error)}{advice}"))
        return
    for module in _PRELOADED:
        importlib.import_module(module)
    # The system then reaps the episodes' processes.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    connection.send(None)
    while True:
        group, base_url, api_key, task = pickle.loads(connection.recv_bytes())
        with Connection(recv_handle(connection), readable=False) as results:
            try:
                call = bind(agent, base_url, api_key, task)
            except ContractError as error:
                connection.send(error)
                continue
            pid = os.fork()
            if pid == 0:
                connection.close()
                _play(call, group, results)
        # The child does this too, since either may run first.
        os.setpgid(pid, group)
        connection.send(pid)


def _play(call: Callable[[], Any], group: int, results: Connection) -> NoReturn:
    """Run the agent in the forked child. It then waits to be killed, so that its descendants can still be found."""
    try:
        os.setpgid(0, group)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        np.random.seed()
        result = result_of_call(call, Awaiter())
        sys.stdout.flush()
        results.send(result)
        signal.pause()
    finally:
        os._exit(0)

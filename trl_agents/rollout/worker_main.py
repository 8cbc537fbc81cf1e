"""What a worker process runs: a `LocalPool` that takes its requests from a socket."""

import faulthandler
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection


def serve(descriptor: int, stack_file: int) -> None:
    connection = Connection(descriptor)
    # The stack is all that can be said of an environment that crashes in compiled code, or hangs.
    faulthandler.enable(stack_file)
    faulthandler.register(signal.SIGUSR1, stack_file)
    from trl_agents.envs.protocol import ContractError
    from trl_agents.rollout.pool import LocalPool

    try:
        pool = LocalPool(pickle.loads(connection.recv_bytes()))
    except Exception:
        connection.send(
            ContractError(
                f"A worker process could not load `environment_factory`:\n{traceback.format_exc()}"
                "Set `environment_workers=0` to play in the trainer's process."
            )
        )
        return
    connection.send(None)
    while requests := connection.recv():
        try:
            for answer in pool.run(requests):
                connection.send(answer)
        except ValueError as error:
            connection.send(ContractError(str(error)))
    pool.close()
    sys.stdout.flush()

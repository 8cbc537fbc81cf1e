"""The resources that a `Harness` keeps between episodes: its server, and the worker that forks its runs."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cloudpickle

from trl_agents._utils.texts import printable
from trl_agents.envs.harness import Harness
from trl_agents.envs.protocol import ContractError
from trl_agents.rollout.harness.agent_runs import AgentRun, CommandRun, ForkedRun, ForkServer, ThreadRun

if TYPE_CHECKING:
    from trl_agents.rollout.harness.server import PolicyServer

logger = logging.getLogger(__name__)


class AgentHost:
    """Starts the runs of an agent.

    Args:
        is_judged: There are reward functions, so the agent needs no reward of its own.
        workers: `environment_workers`. Any number above 0 gives each episode a process.
        wants_processes: Also use processes if `workers` is unset and the agent can be pickled.
        timeout: The maximum number of seconds that the agent may take between two calls.

    Attributes:
        patience: As in `WatchedCall`.
    """

    def __init__(
        self, harness: Harness, *, is_judged: bool, workers: int | None, wants_processes: bool, timeout: float
    ) -> None:
        self.name = f"the agent `{harness.name}`"
        self.is_judged = is_judged
        self.timeout = timeout
        self.patience: dict[str, float] = {}
        self._harness = harness
        self._server: PolicyServer | None = None
        self._fork_server: ForkServer | None = None
        self._pickled: bytes | None = None
        self._warned: set[object] = set()
        is_function = callable(harness.agent)
        if os.name != "posix" and (workers or not is_function):
            raise ValueError("An agent in a process of its own needs Linux or macOS.")
        if is_function and (workers or (workers is None and wants_processes and os.name == "posix")):
            try:
                self._pickled = cloudpickle.dumps(harness.agent)
            except Exception as error:
                problem = f"T{self.name[1:]} cannot be sent to a worker process ({error})."
                if workers:
                    raise ContractError(f"{problem} Have it open files and connections when it is called.") from error
                logger.warning(f"{problem} It runs in threads, which cannot be ended within a blocking call.")

    def prepare(self) -> "PolicyServer":
        """Start the server and the worker, unless they are running."""
        from trl_agents.rollout.harness.server import PolicyServer

        if self._server is None:
            self._server = PolicyServer(self._harness.host, self._harness.max_request_bytes)
        if self._pickled and self._fork_server is None:
            self._fork_server = ForkServer(self._pickled)
        return self._server

    def make_run(self, api_key: str, task: Mapping[str, Any]) -> AgentRun:
        base_url = self.prepare().base_url
        agent = self._harness.agent
        if self._fork_server:
            return ForkedRun(self._fork_server, base_url, api_key, task)
        run_class = ThreadRun if callable(agent) else CommandRun
        return run_class(agent, base_url, api_key, task)

    def warn_once(self, kind: object, task_id: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning(printable(f"On task {task_id!r}, {self.name} {text}"))

    def close(self) -> None:
        """Stop the server and the worker. Playing again restarts them."""
        if self._fork_server:
            self._fork_server.close()
        if self._server:
            self._server.close()
        self._fork_server = None
        self._server = None

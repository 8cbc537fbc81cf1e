"""The pool of a run that has a `Harness`, alone or in a dict with other environments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trl_agents.envs.mix import Equipped, Source, factories_of, harness_of, routed
from trl_agents.envs.protocol import ContractError
from trl_agents.envs.runner import Outcome, Request
from trl_agents.rollout.harness.hosting import AgentHost
from trl_agents.rollout.pool import Pool


class HarnessPool:
    """Holds an `AgentHost` for each Harness. The `Pool` methods delegate to `others`, which plays all other tasks."""

    def __init__(
        self, source: Source, others: Pool, workers: int | None, wants_processes: bool, timeout: float
    ) -> None:
        self._source = source
        self._others = others
        self._hosts: dict[int, AgentHost] = {}
        for factory in factories_of(source):
            harness = harness_of(factory)
            if harness is None:
                continue
            if isinstance(factory, Equipped) and factory.tools:
                raise ContractError("`tools` is set, but the agent of a Harness brings its own. Give them to it.")
            self._hosts[id(factory)] = AgentHost(
                harness,
                is_judged=isinstance(factory, Equipped) and factory.is_judged,
                workers=workers,
                wants_processes=wants_processes,
                timeout=timeout,
            )

    def has_agent_for(self, task: Mapping[str, Any]) -> bool:
        factory, _ = routed(self._source, task)
        return id(factory) in self._hosts

    def route(self, task: Mapping[str, Any]) -> tuple[AgentHost, Mapping[str, Any]]:
        factory, columns = routed(self._source, task)
        return self._hosts[id(factory)], columns

    def send(self, requests: Mapping[int, Request]) -> None:
        self._others.send(requests)

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        return self._others.receive(seconds)

    def instances(self, slots: Sequence[int]) -> list[Any] | None:
        return self._others.instances(slots)

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()
        self._others.close()

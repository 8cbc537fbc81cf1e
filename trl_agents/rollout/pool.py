"""Environments side by side, in this process."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from trl_agents.envs.mix import Source
from trl_agents.envs.runner import EnvironmentRunner, Outcome, Request, Reset


class Pool(Protocol):
    """Numbered seats, each with one episode at a time."""

    def send(self, requests: Mapping[int, Request]) -> None:
        """Have the seats begin on their requests. A `Reset` at one seat ends the episodes at all the others."""

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        """Yield the answers that have come, after waiting at most so long for a first one. Take all of them."""

    def close(self) -> None:
        """Close the environments. A later `Reset` makes new ones."""


class LocalPool:
    """Calls its environments one after another. It cannot outlive one that hangs or ends the process."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._runners: dict[int, EnvironmentRunner] = {}
        self._in_use: dict[int, object] = {}
        self._requests: dict[int, Request] = {}

    def send(self, requests: Mapping[int, Request]) -> None:
        begins = any(isinstance(request, Reset) for request in requests.values())
        self._requests = {**({} if begins else self._requests), **requests}

    def receive(self, seconds: float) -> Iterator[tuple[int, Outcome]]:
        requests, self._requests = self._requests, {}
        return self.run(requests)

    def run(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Outcome]]:
        for seat, request in requests.items():
            if seat not in self._runners:
                self._runners[seat] = EnvironmentRunner(self._source, self._in_use)
            yield seat, self._runners[seat](request)

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

"""Environments side by side, in this process."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from trl_agents.envs.mix import Source
from trl_agents.envs.runner import EnvironmentRunner, Outcome, Request


class Pool(Protocol):
    """Numbered seats, each with one episode at a time."""

    def run(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Outcome]]:
        """Answer each seat's request, in any order. A `Reset` at one seat ends the episodes at all the others.

        The work may begin before the answers are asked for. Take all of them before the next `run`.
        """

    def close(self) -> None:
        """Close the environments. A later `run` makes new ones."""


class LocalPool:
    """Calls its environments one after another. It cannot outlive one that hangs or ends the process."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._runners: dict[int, EnvironmentRunner] = {}
        self._in_use: dict[int, object] = {}

    def run(self, requests: Mapping[int, Request]) -> Iterator[tuple[int, Outcome]]:
        for seat, request in requests.items():
            if seat not in self._runners:
                self._runners[seat] = EnvironmentRunner(self._source, self._in_use)
            yield seat, self._runners[seat](request)

    def close(self) -> None:
        while self._runners:
            self._runners.popitem()[1].close()

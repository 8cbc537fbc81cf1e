"""One seat at which episodes are played: it makes an environment, calls it, and contains its failures."""

import copy
import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trl_agents.envs.adapters import ToolAdapter, adapt
from trl_agents.envs.mix import Mix, Source
from trl_agents.envs.protocol import ContractError, Environment, EnvironmentFactory, checked
from trl_agents.episodes import TimeStep

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reset:
    task: Mapping[str, Any]
    task_id: str


@dataclass(frozen=True)
class Act:
    """Take `action`, or leave the environment alone if it is "". `last` marks the step that reaches the limit."""

    action: str
    last: bool = False


@dataclass(frozen=True)
class Fault:
    """Why an episode cannot go on: what happened in a few words, and the traceback if there is one."""

    summary: str
    details: str = ""


Request = Reset | Act
Outcome = TimeStep | Fault


class EnvironmentRunner:
    """Answers requests with a `TimeStep`, or with a `Fault` if the environment raised.

    A wrong kind of result is a mistake in the program and not bad luck, so that is raised, as a `ContractError`.

    Args:
        in_use: The objects that factories have returned to any of a pool's runners, by their id.
    """

    def __init__(self, source: Source, in_use: dict[int, object] | None = None) -> None:
        self._source = source
        self._in_use = {} if in_use is None else in_use
        self._environments: dict[int, tuple[Any, Environment]] = {}

    def __call__(self, request: Request) -> Outcome:
        if isinstance(request, Reset):
            source = self._source
            factory, task = source.route(request.task) if isinstance(source, Mix) else (source, request.task)
        try:
            if isinstance(request, Reset):
                self._now = self._reset(factory, task, request.task_id)
            else:
                self._now = self._act(request)
        except ContractError:
            raise
        except (Exception, SystemExit) as error:
            fault = Fault(f"raised {type(error).__name__}: {error}", traceback.format_exc())
            # It may be in any state now, so the next episode gets a new one.
            self.close()
            return fault
        if isinstance(request, Reset) and (self._now.terminated or self._now.truncated):
            # A generated task can happen to start at its goal.
            return Fault("returned from `reset` an episode that is already over")
        return self._now

    def close(self) -> None:
        while self._environments:
            _, (made, environment) = self._environments.popitem()
            del self._in_use[id(made)]
            try:
                if close := getattr(environment, "close", None):
                    close()
            except Exception:
                logger.warning(f"{type(made).__name__}.close raised, which is ignored.", exc_info=True)

    def _reset(self, factory: EnvironmentFactory, task: Mapping[str, Any], task_id: str) -> TimeStep:
        if id(factory) not in self._environments:
            made = factory()
            if id(made) in self._in_use:
                raise ContractError(
                    "`environment_factory` returned the same object twice. Each call must make a new one."
                )
            self._environments[id(factory)] = made, adapt(made)
            self._in_use[id(made)] = made
        made, self._environment = self._environments[id(factory)]
        self._where = type(made).__name__, task_id
        # The episodes of a group share a row, so an environment that edits its task must get a copy.
        return self._checked(self._environment.reset(**copy.deepcopy(dict(task))), "reset")

    def _act(self, request: Act) -> TimeStep:
        environment = self._environment
        after = self._checked(environment.step(request.action), "step") if request.action else self._idle()
        if request.last and not after.terminated and isinstance(environment, ToolAdapter):
            return self._checked(environment.settle(after), "get_reward")
        return after

    def _idle(self) -> TimeStep:
        return replace(self._now, reward=0.0)

    def _checked(self, result: object, method: str) -> TimeStep:
        name, task_id = self._where
        return checked(result, f"{name}.{method}, on task {task_id!r},")

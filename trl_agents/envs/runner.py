"""Runs one environment slot, or slot: it creates the environment, calls it, and catches its failures."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trl_agents.envs.adapters import ToolAdapter, adapt
from trl_agents.envs.adapters.calls import Caller, Work, call_method, finish
from trl_agents.envs.error_texts import traceback_text, without_credentials
from trl_agents.envs.mix import Equipped, Source, routed
from trl_agents.envs.protocol import ContractError, Environment, EnvironmentFactory, checked, with_task_images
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


def fault_of(error: BaseException) -> Fault:
    return Fault(without_credentials(f"raised {type(error).__name__}: {error}"), traceback_text(error))


class EnvironmentRunner:
    """Answers requests with a `TimeStep`, or with a `Fault` if the environment raised.

    An invalid result is a bug in the environment and not a transient failure, so it raises a `ContractError`.

    Args:
        in_use: The objects that factories have returned to any of a pool's runners, by their id.
        patience: As in `WatchedCall`.
    """

    def __init__(
        self, source: Source, in_use: dict[int, object] | None = None, patience: dict[str, float] | None = None
    ) -> None:
        self._source = source
        self._in_use = {} if in_use is None else in_use
        self._call = Caller(patience={} if patience is None else patience)
        self._environments: dict[int, tuple[Any, Environment]] = {}

    def __call__(self, request: Request) -> Outcome:
        return finish(self.answer(request))

    @property
    def instance(self) -> Any:
        """The object that the factory made for the latest episode. For a `ToolAdapter`, the tool class's instance."""
        return self._made.tools if isinstance(self._made, ToolAdapter) else self._made

    def close(self) -> None:
        finish(self.close_work())

    def answer(self, request: Request) -> Work[Outcome]:
        if isinstance(request, Reset):
            factory, task = routed(self._source, request.task)
            self._call = replace(self._call, task_id=request.task_id)
        try:
            if isinstance(request, Reset):
                self._now = yield from self._reset(factory, task)
            else:
                self._now = yield from self._act(request)
        except ContractError:
            raise
        except (Exception, SystemExit) as error:
            fault = fault_of(error)
        else:
            if isinstance(request, Reset) and (self._now.terminated or self._now.truncated):
                # A generated task can happen to start at its goal.
                return Fault("returned from `reset` an episode that is already over")
            return self._now
        # It may be in any state now, so the next episode gets a new one.
        yield from self.close_work()
        return fault

    def close_work(self) -> Work[None]:
        while self._environments:
            _, (made, environment) = self._environments.popitem()
            del self._in_use[id(made)]
            try:
                if getattr(environment, "close", None):
                    yield from call_method(self._call, environment, "close")
            except Exception as error:
                logger.warning(f"{type(made).__name__}.close raised, which is ignored.\n{traceback_text(error)}")

    def _reset(self, factory: EnvironmentFactory, task: Mapping[str, Any]) -> Work[TimeStep]:
        if id(factory) not in self._environments:
            yield from self._make(factory)
        self._made, self._environment = self._environments[id(factory)]
        self._name = type(self._made).__name__
        # The episodes of a group share a row, so an environment that edits its task must get a copy.
        result = yield from call_method(self._call, self._environment, "reset", **copy.deepcopy(dict(task)))
        return with_task_images(self._checked(result, "reset"), task, f"The task {self._call.task_id!r}")

    def _make(self, factory: EnvironmentFactory) -> Work[None]:
        made = yield from self._call("`environment_factory`", factory)
        if isinstance(made, list | tuple):
            # A list of functions has no state of its own, so a factory may return the same one each time.
            made = adapt(made)
        if id(made) in self._in_use:
            raise ContractError("`environment_factory` returned the same object twice. Each call must make a new one.")
        environment = adapt(made)
        self._environments[id(factory)] = (made, environment)
        self._in_use[id(made)] = made
        if isinstance(factory, Equipped):
            factory.equip(environment)

    def _act(self, request: Act) -> Work[TimeStep]:
        environment = self._environment
        if request.action:
            result = yield from call_method(self._call, environment, "step", request.action)
            after = self._checked(result, "step")
        else:
            after = self._idle()
        if request.last and not after.terminated and isinstance(environment, ToolAdapter):
            settled = yield from environment.settle(self._call, after)
            return self._checked(settled, "get_reward")
        return after

    def _idle(self) -> TimeStep:
        return replace(self._now, reward=0.0, messages=())

    def _checked(self, result: object, method: str) -> TimeStep:
        return checked(result, f"{self._name}.{method}, on task {self._call.task_id!r},")

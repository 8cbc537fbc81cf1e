"""Several kinds of environment in one run, routed by each task's `environment` column as in TRL."""

from collections.abc import Mapping
from typing import Any

from trl_agents.envs.protocol import EnvironmentFactory
from trl_agents.envs.suite import Suite, suite_attribute, with_expert

ROUTING_COLUMN = "environment"


class Mix:
    """A dict of factories. An `EnvironmentRunner` asks it which one a task belongs to."""

    def __init__(self, factories: Mapping[str, EnvironmentFactory]) -> None:
        if not factories:
            raise ValueError("`environment_factory` is an empty dict. Map each environment's name to its factory.")
        for name, factory in factories.items():
            _check_callable(f"environment_factory[{name!r}]", factory)
        self.factories = dict(factories)

    @property
    def slow(self) -> bool:
        return any(suite_attribute(factory, "slow") for factory in self.factories.values())

    def with_expert(self) -> "Mix":
        return Mix({name: with_expert(factory) for name, factory in self.factories.items()})

    def route(self, task: Mapping[str, Any]) -> tuple[EnvironmentFactory, dict[str, Any]]:
        """The task's factory, and the columns that are meant for it."""
        name = task.get(ROUTING_COLUMN)
        if name not in self.factories:
            raise ValueError(
                f"`environment_factory` is a dict, so each task needs an `{ROUTING_COLUMN}` column with one of "
                f"{', '.join(map(repr, self.factories))}. A task has {name!r}."
            )
        # In a concatenated Dataset, a row has None in the columns of the other environments.
        return self.factories[name], {k: v for k, v in task.items() if k != ROUTING_COLUMN and v is not None}


# What is passed around inside the library, and what users pass in.
Source = EnvironmentFactory | Mix
Factories = Source | Mapping[str, EnvironmentFactory]


def as_source(factories: Factories) -> Source:
    """Check what was passed as `environment_factory`."""
    if isinstance(factories, Mapping):
        return Mix(factories)
    if not isinstance(factories, Mix):
        _check_callable("environment_factory", factories)
    return factories


def suite_code(source: Source) -> str | None:
    """The code that makes a built-in suite. None for any other factory, whose `repr` may hold private things."""
    return repr(source) if type(source).__module__.startswith("trl_agents.envs.") and callable(source) else None


def _check_callable(name: str, factory: object) -> None:
    if isinstance(factory, type) and issubclass(factory, Suite):
        raise TypeError(f"`{name}` is the class {factory.__name__}. Pass an instance: `{factory.__name__}()`.")
    if not callable(factory):
        raise TypeError(
            f"`{name}` is a {type(factory).__name__}. Pass something to call for a new environment, such as its class."
        )

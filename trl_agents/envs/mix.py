"""Several kinds of environment in one run, routed by each task's `environment` column as in TRL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trl_agents._utils.references import name_of
from trl_agents.envs.adapters import ToolAdapter
from trl_agents.envs.protocol import EnvironmentFactory
from trl_agents.envs.suite import Suite, suite_attribute, with_expert

ROUTING_COLUMN = "environment"


class Mix:
    """A dict of factories. An `EnvironmentRunner` asks it which one a task belongs to."""

    def __init__(self, factories: Mapping[str, EnvironmentFactory]) -> None:
        if not factories:
            raise ValueError("`environment_factory` is an empty dict. Map each environment's name to its factory.")
        self.factories = {name: _factory(f"environment_factory[{name!r}]", one) for name, one in factories.items()}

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


class Functions:
    """The factory of an environment that is a plain list of tools."""

    def __init__(self, functions: Sequence[Callable]) -> None:
        self._functions = list(functions)
        # Refuses what is no tool, before any model is loaded.
        self().close()

    @property
    def tools(self) -> Sequence[Callable]:
        return self._functions

    def __call__(self) -> ToolAdapter:
        return ToolAdapter(self._functions)

    def __repr__(self) -> str:
        return f"[{', '.join(map(name_of, self._functions))}]"


# What is passed around inside the library, and what users pass in.
Source = EnvironmentFactory | Mix
Factories = Source | Sequence[Callable] | Mapping[str, EnvironmentFactory]


def as_source(factories: Factories) -> Source:
    """Check what was passed as `environment_factory`."""
    if isinstance(factories, Mapping):
        return Mix(factories)
    return factories if isinstance(factories, Mix) else _factory("environment_factory", factories)


def environment_of(task: Mapping[str, Any]) -> str:
    """Which of a dict of factories plays the task. It is the same for all tasks where there is one factory."""
    return str(task.get(ROUTING_COLUMN))


def suite_code(source: Source) -> str | None:
    """The code that makes a built-in suite. None for any other factory, whose `repr` may hold private things."""
    is_ours = type(source).__module__.startswith("trl_agents.envs.") and callable(source)
    return repr(source) if is_ours and not isinstance(source, Functions) else None


def _factory(name: str, factory: Any) -> EnvironmentFactory:
    if isinstance(factory, list | tuple) and factory and not any(isinstance(one, type | Suite) for one in factory):
        return Functions(factory)
    if isinstance(factory, type) and issubclass(factory, Suite):
        raise TypeError(f"`{name}` is the class {factory.__name__}. Pass an instance: `{factory.__name__}()`.")
    if not callable(factory):
        raise TypeError(
            f"`{name}` is a {type(factory).__name__}. Pass something to call for a new environment, such as its class."
        )
    return factory

"""Several kinds of environment in one run, routed by each task's `environment` column as in TRL."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trl_agents._utils.references import name_of
from trl_agents.envs.adapters import ToolAdapter
from trl_agents.envs.harness import Harness
from trl_agents.envs.protocol import ContractError, Environment, EnvironmentFactory
from trl_agents.envs.suite import Suite, suite_attribute, with_expert

ROUTING_COLUMN = "environment"


class Mix:
    """A dict of factories, which routes each task to one of them."""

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
        """Return the task's factory, and the columns to pass to its environment."""
        name = task.get(ROUTING_COLUMN)
        if name not in self.factories:
            raise ValueError(
                f"`environment_factory` is a dict, so each task needs an `{ROUTING_COLUMN}` column with one of "
                f"{', '.join(map(repr, self.factories))}. A task has {name!r}."
            )
        # In a concatenated Dataset, a row has None in the columns of the other environments.
        return self.factories[name], {k: v for k, v in task.items() if k != ROUTING_COLUMN and v is not None}


class Functions:
    """The factory of an environment that is a plain list of tools. With none, an episode is one reply to a prompt."""

    def __init__(self, functions: Sequence[Callable]) -> None:
        self._functions = list(functions)
        # Validate the tools before any model is loaded.
        self().close()

    @property
    def tools(self) -> Sequence[Callable]:
        return self._functions

    def __call__(self) -> ToolAdapter:
        return ToolAdapter(self._functions)

    def __repr__(self) -> str:
        return f"[{', '.join(map(name_of, self._functions))}]"


@dataclass(frozen=True)
class Equipped:
    """A factory, together with the trainer arguments that its tool classes depend on.

    Attributes:
        tools: Functions to offer beside the methods.
        is_judged: There are reward functions, so a tool class needs no reward of its own.
        in_trls_style: Some reward functions are written for `GRPOTrainer`, which ignores a `reward` attribute. They
            may read that attribute themselves, so it is not added to the reward.
    """

    factory: EnvironmentFactory
    tools: Sequence[Callable]
    is_judged: bool
    in_trls_style: bool

    @property
    def slow(self) -> bool:
        return suite_attribute(self.factory, "slow")

    def __call__(self) -> Any:
        return self.factory()

    def equip(self, environment: Environment) -> None:
        if isinstance(environment, ToolAdapter):
            environment.add_functions(self.tools)
            environment.needs_reward = not self.is_judged
            environment.pays_attribute = not self.in_trls_style
        elif self.tools:
            raise ContractError(
                f"`tools` can join the methods of a tool class, but {type(environment).__name__} has its own `step`. "
                "Set `tools` in the TimeStep that its `reset` returns."
            )


# `Source` is the library's internal type, and `Factories` is what users may pass.
Source = EnvironmentFactory | Mix
Factories = Source | Sequence[Callable] | Mapping[str, EnvironmentFactory]


def equipped(source: Source, tools: Sequence[Callable], is_judged: bool, in_trls_style: bool) -> Source:
    """Return the source for a pool, with each factory `Equipped`."""
    if isinstance(source, Mix):
        return Mix({name: Equipped(one, tools, is_judged, in_trls_style) for name, one in source.factories.items()})
    return Equipped(source, tools, is_judged, in_trls_style)


def factories_of(source: Source) -> list[EnvironmentFactory]:
    return list(source.factories.values()) if isinstance(source, Mix) else [source]


def routed(source: Source, task: Mapping[str, Any]) -> tuple[EnvironmentFactory, Mapping[str, Any]]:
    """Return the task's factory, and the columns to pass to its environment."""
    return source.route(task) if isinstance(source, Mix) else (source, task)


def harness_of(factory: EnvironmentFactory) -> Harness | None:
    inner = factory.factory if isinstance(factory, Equipped) else factory
    return inner if isinstance(inner, Harness) else None


def has_harness(source: Source) -> bool:
    return any(map(harness_of, factories_of(source)))


def code_of(factory: EnvironmentFactory) -> Any:
    """Return what the user wrote, for fingerprints: the factory, or the agent of a Harness."""
    return factory.agent if isinstance(factory, Harness) else factory


def has_only_prompts(source: Source) -> bool:
    return isinstance(source, Functions) and not source.tools


def as_source(factories: Factories | None) -> Source:
    """Validate and normalise `environment_factory`. None means no environment: an episode is one reply."""
    if factories is None:
        return Functions([])
    if isinstance(factories, Mapping):
        return Mix(factories)
    return factories if isinstance(factories, Mix) else _factory("environment_factory", factories)


def environment_of(task: Mapping[str, Any]) -> str:
    """Return the task's key in a dict of factories. With a single factory, it is the same for all tasks."""
    return str(task.get(ROUTING_COLUMN))


def suite_code(source: Source) -> str | None:
    """Return the code that constructs a built-in suite, or None for other factories, whose `repr` may be private."""
    is_ours = type(source).__module__.startswith("trl_agents.envs.") and callable(source)
    return repr(source) if is_ours and not isinstance(source, Functions | Harness) else None


def _factory(name: str, factory: Any) -> EnvironmentFactory:
    if isinstance(factory, list | tuple) and factory and not any(isinstance(one, type | Suite) for one in factory):
        return Functions(factory)
    if isinstance(factory, type) and issubclass(factory, Suite):
        raise TypeError(f"`{name}` is the class {factory.__name__}. Pass an instance: `{factory.__name__}()`.")
    if inspect.isfunction(factory) and list(inspect.signature(factory).parameters)[:2] == ["base_url", "api_key"]:
        raise TypeError(f"`{name}` is an agent's function. Wrap it: `Harness({name_of(factory)})`.")
    if not callable(factory):
        raise TypeError(
            f"`{name}` is a {type(factory).__name__}. Pass something to call for a new environment, such as its class."
        )
    return factory

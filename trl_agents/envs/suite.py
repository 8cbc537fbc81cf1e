"""The base class of benchmarks: environments, the tasks of each split, and optional hints for training."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from datasets import Dataset


class Suite(ABC):
    """The base class of benchmarks. An instance is an `environment_factory`, and `trl-agents eval` takes the class.

    Attributes:
        slow: Whether environments run in worker processes when `environment_workers` is unset.
        limits: Defaults such as `max_episode_steps`, for evaluating a model that has no saved settings.
        split_names: The benchmark's own name for a split, such as `{"test": "valid_seen"}`. Reports show it.
        wants_expert: True on the copy that `with_expert` returns. Its environments should set `expert_action`.
    """

    slow: bool = False
    limits: ClassVar[Mapping[str, int]] = {}
    split_names: ClassVar[Mapping[str, str]] = {}
    wants_expert: bool = False

    @abstractmethod
    def __call__(self) -> Any:
        """Return a new environment."""

    @abstractmethod
    def tasks(self, split: str) -> "Dataset":
        """Return the tasks of "train", "validation" or "test". Each row holds the keyword arguments of one `reset`."""

    def with_expert(self) -> Self:
        """Return a copy whose environments also set `expert_action` and `privileged`, for imitation or a critic."""
        suite = copy.copy(self)
        vars(suite)["wants_expert"] = True
        return suite

    def data_version(self, tasks: Iterable[Mapping[str, Any]]) -> str | None:
        """Return a checksum of the files behind `tasks`, so that an evaluation cannot resume on different data."""
        return None


def suite_attribute(factory: object, name: str) -> Any:
    """Return a factory's `Suite` attribute. A factory that lacks it gets the default, or None for a method."""
    # If the factory is a class, its methods belong to the environments and not to the factory.
    default = getattr(Suite, name)
    if callable(default):
        own = None if isinstance(factory, type) else getattr(factory, name, None)
        return own if callable(own) else None
    return getattr(factory, name, default)


def with_expert(factory: Any) -> Any:
    """Return a factory whose environments set `privileged` and `expert_action`, or `factory` if it has no expert."""
    method = suite_attribute(factory, "with_expert")
    return method() if method else factory

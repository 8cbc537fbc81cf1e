"""A benchmark: environments, the tasks of its splits, and what else the trainers and evaluation can use."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from datasets import Dataset


class Suite(ABC):
    """The base of benchmarks. An instance is an `environment_factory`, and `trl-agents eval` takes the class.

    Attributes:
        slow: Its environments are stepped in worker processes unless `environment_workers` says otherwise.
        limits: The `max_episode_steps`, `max_prompt_length` and so on for evaluating a model without saved ones.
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
        """Return the tasks of "train", "validation" or "test". Each row is the keywords of one `reset`."""

    def with_expert(self) -> Self:
        """Return a copy whose environments also set `expert_action` and `privileged`, for imitation or a critic."""
        suite = copy.copy(self)
        vars(suite)["wants_expert"] = True
        return suite

    def data_version(self, tasks: Iterable[Mapping[str, Any]]) -> str | None:
        """Return a checksum of the files behind `tasks`, so that no evaluation is continued on other data."""
        return None


def suite_attribute(factory: object, name: str) -> Any:
    """Return an attribute of a `Suite`. Any other factory may have it too, and otherwise gets the default."""
    # On a class, a method belongs to the environments and not to their factory.
    default = getattr(Suite, name)
    if callable(default):
        own = None if isinstance(factory, type) else getattr(factory, name, None)
        return own if callable(own) else None
    return getattr(factory, name, default)


def with_expert(factory: Any) -> Any:
    """Return the factory whose environments set `privileged` and `expert_action`, or this one if there is none."""
    method = suite_attribute(factory, "with_expert")
    return method() if method else factory

"""Defaults that a trainer may replace with a value that suits the model and the environment.

They read as ordinary numbers and texts, but can be told from the same value given by a user.
"""

from typing import Any, TypeVar

import yaml

Value = TypeVar("Value", int, float, str)


class _Int(int):
    pass


class _Float(float):
    pass


class _Text(str):
    def __str__(self) -> str:
        # argparse passes a default that is text through `str`.
        return self


def unset(value: Value) -> Value:
    kinds: dict[type, Any] = {int: _Int, float: _Float, str: _Text}
    return kinds[type(value)](value)


def is_unset(value: object) -> bool:
    return isinstance(value, _Int | _Float | _Text)


def plain(value: Any) -> Any:
    """The value as a built-in type, which is all that `torch.load` and YAML take."""
    if isinstance(value, _Text):
        return str.__str__(value)
    return type(value).__base__(value) if isinstance(value, _Int | _Float) else value  # type: ignore[misc]


def make_plain(optimizer: Any, scheduler: Any) -> None:
    """A user's own may have been made with a config's unset rate, which would then be in their saved states."""
    for values in [*getattr(optimizer, "param_groups", ()), getattr(scheduler, "__dict__", {})]:
        for name, value in values.items():
            is_rates = isinstance(value, list) and any(map(is_unset, value))
            values[name] = list(map(plain, value)) if is_rates else plain(value)


for _dumper in (yaml.Dumper, yaml.SafeDumper):
    for _kind in (_Int, _Float, _Text):
        _dumper.add_representer(_kind, lambda dumper, value: dumper.represent_data(plain(value)))

"""Validation of settings, with errors that name the setting, its value and what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"`{name}` is {value!r}. Use one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` is {value!r}. Use a whole number of at least {least}.")


def check_range(name: str, value: object, low: float = 0.0, high: float = math.inf) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        allowed = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"`{name}` is {value!r}. Use a number {allowed}.")


def check_version(where: object, version: float, newest: int) -> None:
    """Raise if stored data has a newer format version than this release reads."""
    if version > newest:
        raise ValueError(
            f"{where} has format_version {version}, and this release reads up to {newest}. Upgrade trl-agents."
        )

"""Exports that are imported on first use."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazy_exports(
    namespace: Mapping[str, Any], modules: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. `modules` maps each name to the submodule that defines it."""
    package = namespace["__name__"]

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return get, lambda: sorted({*namespace, *modules})

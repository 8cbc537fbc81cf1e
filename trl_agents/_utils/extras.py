"""Optional dependencies."""

from importlib.util import find_spec


def require(feature: str, extra: str, *modules: str) -> None:
    """Raise, with the way to install them, if any of the modules is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ImportError(
            f"{feature} needs {' and '.join(missing)}. In a clone of trl_agents, run: pip install '.[{extra}]'"
        )

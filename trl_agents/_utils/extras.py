"""Optional dependencies."""

from importlib.util import find_spec


def require(feature: str, extra: str, *modules: str) -> None:
    """Raise an ImportError with the install command if any of the modules is missing."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ImportError(
            f"{feature} needs {' and '.join(missing)}. In a clone of trl_agents, run: pip install '.[{extra}]'"
        )

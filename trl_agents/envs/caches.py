"""The location of the suites' caches."""

import os
from pathlib import Path


def cache_folder(suite: str, chosen: str | Path | None = None) -> Path:
    top = os.environ.get("TRL_AGENTS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trl_agents")
    default = Path(top, suite)
    return Path(chosen or default).expanduser().absolute()

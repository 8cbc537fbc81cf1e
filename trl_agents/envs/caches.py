"""Where the suites keep what they build."""

import os
from pathlib import Path


def cache_folder(suite: str, chosen: str | Path | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trl_agents", suite)
    return Path(chosen or default).expanduser().absolute()

"""`progress.jsonl`: a header that describes a run, and a line per rollout and evaluation, for learning curves."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_agents._utils.checks import check_version
from trl_agents._utils.files import write_text

PROGRESS_FILE = "progress.jsonl"
FORMAT_VERSION = 1
# The suffix of an evaluation's name if its tasks were trained on.
NOT_HELD_OUT = " (not held out)"
_KEPT = ("success_rate", "reward", "score", "episodes", "dropped_episodes", "unscored_episodes")


class ProgressLog:
    """Counts a run's environment steps and seconds, and keeps its lines."""

    def __init__(self, run: Mapping[str, Any], earlier: Path | None = None) -> None:
        """Start a log with `run` as its header, continuing the lines of the checkpoint `earlier` if there is one."""
        path = earlier / PROGRESS_FILE if earlier else None
        self._lines = [{"format_version": FORMAT_VERSION, **run}]
        if path and path.exists():
            self._lines += read_progress(path)[1]
        last = self._lines[-1]
        self.environment_steps = last.get("environment_steps", 0)
        self._origin = time.perf_counter() - last.get("seconds", 0.0)

    def add(self, rollouts: int, metrics: Mapping[str, float], evaluation: str | None = None) -> None:
        """Record a rollout, or the named evaluation. Only rollouts count towards the environment steps."""
        if not evaluation:
            self.environment_steps += int(metrics["environment_steps"])
        line = {
            "rollouts": rollouts,
            "environment_steps": self.environment_steps,
            "seconds": round(time.perf_counter() - self._origin, 2),
            **({"evaluation": evaluation} if evaluation else {}),
        }
        self._lines.append(line | {name: round(metrics[name], 4) for name in _KEPT if name in metrics})

    def save(self, folder: Path) -> None:
        write_text(folder / PROGRESS_FILE, "".join(map(_as_line, self._lines)))

    def remove(self, folder: Path) -> None:
        (folder / PROGRESS_FILE).unlink(missing_ok=True)

    def append_last(self, folder: Path) -> None:
        """Append the newest line to the file, or write the whole file if it does not exist."""
        path = folder / PROGRESS_FILE
        if not path.exists():
            return self.save(folder)
        with path.open("a", encoding="utf-8") as file:
            file.write(_as_line(self._lines[-1]))


def read_progress(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the header and the other lines. An unfinished last line from a running or killed process is skipped."""
    texts = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    lines: list[dict[str, Any]] = []
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            line = json.loads(text)
        except ValueError:
            if number == len(texts):
                break
            line = None
        needed: tuple[str, ...] = ("rollouts", "environment_steps", "seconds") if lines else ("format_version",)
        if lines and isinstance(line, dict):
            # An unknown metric is left out, so any that is present must be a number.
            needed += tuple(name for name in _KEPT if name in line)
        if not isinstance(line, dict) or not all(isinstance(line.get(name), int | float) for name in needed):
            raise ValueError(
                f"{path}, line {number}, is damaged: it must be JSON with numbers for {', '.join(needed)}."
            )
        if not lines:
            check_version(path, line["format_version"], FORMAT_VERSION)
        lines.append(line)
    if not lines:
        raise ValueError(f"{path} is empty.")
    return lines[0], lines[1:]


def _plain(value: Any) -> Any:
    """Make a setting JSON-serializable. It may be a numpy number or any other object."""
    return value.item() if hasattr(value, "item") else str(value)


def _as_line(line: Mapping[str, Any]) -> str:
    return json.dumps(line, default=_plain) + "\n"

"""Learning curves, from a run's episodes and from its trainer's log."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

_OF_EPISODES = {"success": "Training success", "score": "Score", "reward": "Reward", "steps": "Steps in an episode"}
_OF_UPDATES = {"loss": "Loss", "entropy": "Entropy", "kl": "KL", "malformed_rate": "Malformed replies"}
_MOST_POINTS = 600

Curve = dict[str, Any]


def episode_curves(episodes: Iterable[Mapping[str, Any]]) -> list[Curve]:
    """Means for each rollout."""
    by_rollout = defaultdict(list)
    for episode in episodes:
        if episode.get("rollout") is not None:
            by_rollout[episode["rollout"]].append(episode)
    return [
        _curve(
            title,
            "rollout",
            [(n, fmean(one.get(name) or 0 for one in some)) for n, some in sorted(by_rollout.items())],
        )
        for name, title in _OF_EPISODES.items()
        if len(by_rollout) > 1 and any(one.get(name) is not None for some in by_rollout.values() for one in some)
    ]


def logged_curves(run: Path) -> list[Curve]:
    """Held-out success and the parts of the loss, from the longest log in a run's folder."""
    logs = map(_read_log, [run / "trainer_state.json", *run.glob("checkpoint-*/trainer_state.json")])
    log = max(logs, key=len)
    held_out = dict.fromkeys(name for line in log for name in line if name.endswith("_success_rate"))
    curves = []
    for name, title in ({name: name for name in held_out} | _OF_UPDATES).items():
        points = [(line["step"], line[name]) for line in log if math.isfinite(line.get(name, math.nan))]
        if len(points) > 1 and (name in held_out or any(value for _, value in points)):
            curves.append(_curve(title, "update", points))
    return curves


def _read_log(path: Path) -> list[dict[str, Any]]:
    try:
        return json.loads(path.read_bytes())["log_history"]
    except (OSError, ValueError, KeyError):
        # A run that is still going may be writing it, or have just deleted its checkpoint.
        return []


def _curve(title: str, unit: str, points: Sequence[tuple[float, float]]) -> Curve:
    span = math.ceil(len(points) / _MOST_POINTS)
    runs = [points[start : start + span] for start in range(0, len(points), span)]
    means = [(run[-1][0], float(f"{fmean(value for _, value in run):.4g}")) for run in runs]
    return {"title": title + f" (means of {span})" * (span > 1), "unit": unit, "points": means}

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
_STAGES = {"random": "at random", "before": "before training", "after": "after"}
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
    """Held-out success and score, and the parts of the loss, from the longest log in a run's folder."""
    paths = [run / "metrics.jsonl", run / "trainer_state.json", *run.glob("checkpoint-*/trainer_state.json")]
    log = max(map(_read_log, paths), key=len)
    held_out = dict.fromkeys(name for line in log for name in line if name.endswith(("_success_rate", "_score")))
    curves = []
    for name, title in ({name: name for name in held_out} | _OF_UPDATES).items():
        points = [(line["step"], line[name]) for line in log if _is_number(line.get(name))]
        if len(points) > 1 and (name in held_out or any(value for _, value in points)):
            curves.append(_curve(title, "update", points))
    return curves


def headline_results(run: Path, episodes: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[Any]]]:
    """A recipe's held-out figures, each with its stages. Without several rollouts, the means of all episodes."""
    try:
        results = dict(json.loads((run / "results.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        results = {}
    found = []
    for name in ("success", "score"):
        stages = [(label, results.get(f"{name}_{stage}")) for stage, label in _STAGES.items()]
        if measured := [(label, value) for label, value in stages if _is_number(value)]:
            found.append((f"Held-out {name}", measured))
        elif len({one.get("rollout") for one in episodes}) == 1 and any(one.get(name) is not None for one in episodes):
            found.append((name.capitalize(), [("on average", fmean(one.get(name) or 0 for one in episodes))]))
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _read_log(path: Path) -> list[dict[str, Any]]:
    try:
        content = path.read_bytes()
        if path.suffix == ".jsonl":
            return list(map(json.loads, content.rpartition(b"\n")[0].splitlines()))
        return json.loads(content)["log_history"]
    except (OSError, ValueError, KeyError):
        # A run that is still going may be writing it, or have just deleted its checkpoint.
        return []


def _curve(title: str, unit: str, points: Sequence[tuple[float, float]]) -> Curve:
    span = math.ceil(len(points) / _MOST_POINTS)
    runs = [points[start : start + span] for start in range(0, len(points), span)]
    means = [(run[-1][0], float(f"{fmean(value for _, value in run):.4g}")) for run in runs]
    return {"title": title + f" (means of {span})" * (span > 1), "unit": unit, "points": means}

"""Learning curves, from a run's episodes and from its trainer's log."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from trl_agents.evaluation.results import SETUP_FILE, Evaluation
from trl_agents.rollout.metrics import Outcome, outcome_metrics
from trl_agents.storage.progress import PROGRESS_FILE, read_progress

_EPISODE_TITLES = {
    "success_rate": "Training success",
    "score": "Score",
    "reward": "Reward",
    "steps": "Steps in an episode",
}
_UPDATE_TITLES = {"loss": "Loss", "entropy": "Entropy", "kl": "KL", "malformed_rate": "Malformed replies"}
_STAGES = {"random": "at random", "before": "before training", "after": "after"}
_HEADLINES = {"success": "success_rate", "score": "score", "reward": "reward"}
_MAX_POINTS = 600

Curve = dict[str, Any]


def episode_curves(run: Path, episodes: Iterable[Mapping[str, Any]]) -> list[Curve]:
    """Return curves of the episodes' means in each rollout."""
    by_rollout = _rollout_metrics(run, episodes)
    curves = []
    for name, title in _EPISODE_TITLES.items():
        points = [(n, metrics[name]) for n, metrics in by_rollout.items() if n is not None and name in metrics]
        if len(points) > 1:
            curves.append(_curve(title, "rollout", sorted(points)))
    return curves


def _rollout_metrics(run: Path, episodes: Iterable[Mapping[str, Any]]) -> dict[Any, dict[str, float]]:
    """The progress file takes precedence, since the saved episodes lack those that crashed or were replaced."""
    by_rollout = defaultdict(list)
    for episode in episodes:
        by_rollout[episode.get("rollout")].append(episode)
    lines: Sequence[dict[str, Any]] = []
    if (run / PROGRESS_FILE).is_file():
        _, lines = read_progress(run / PROGRESS_FILE)
    recorded = {line["rollouts"] - 1: line for line in lines if not line.get("evaluation")}
    metrics = {}
    for number, members in by_rollout.items():
        outcomes = [Outcome(one.get("success"), reward=one["reward"], score=one.get("score")) for one in members]
        mean_steps = fmean(episode["steps"] for episode in members)
        metrics[number] = recorded.get(number, outcome_metrics(outcomes)) | {"steps": mean_steps}
    return metrics


def logged_curves(run: Path) -> list[Curve]:
    """Return curves of held-out success and score and of the loss terms, from the run's longest trainer log."""
    paths = [run / "metrics.jsonl", run / "trainer_state.json", *run.glob("checkpoint-*/trainer_state.json")]
    log = max(map(_read_log, paths), key=len)
    held_out = dict.fromkeys(name for line in log for name in line if name.endswith(("_success_rate", "_score")))
    curves = []
    for name, title in ({name: name for name in held_out} | _UPDATE_TITLES).items():
        points = [(line["step"], line[name]) for line in log if _is_number(line.get(name))]
        if len(points) > 1 and (name in held_out or any(value for _, value in points)):
            curves.append(_curve(title, "update", points))
    return curves


def headline_results(run: Path, episodes: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[Any]]]:
    """Return a recipe's held-out figures at each stage, or else the episodes' means if there is only one rollout."""
    try:
        results = dict(json.loads((run / "results.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        results = {}
    if (run / SETUP_FILE).is_file():
        overall = [outcome_metrics([result.outcome for result in Evaluation.load(run).counted])]
    else:
        overall = list(_rollout_metrics(run, episodes).values())
    has_success = _is_number(results.get("success_after")) or any("success_rate" in one for one in overall)
    found = []
    for name in ("success" if has_success else "reward", "score"):
        stages = [(label, results.get(f"{name}_{stage}")) for stage, label in _STAGES.items()]
        measured = [(label, value) for label, value in stages if _is_number(value)]
        if measured:
            title = f"Held-out {name}" if results.get("held_out", True) else f"{name.capitalize()} on trained tasks"
            found.append((title, measured))
        elif len(overall) == 1 and _HEADLINES[name] in overall[0]:
            found.append((name.capitalize(), [("on average", overall[0][_HEADLINES[name]])]))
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
        # A run that is still going may be writing the log, or have just deleted its checkpoint.
        return []


def _curve(title: str, unit: str, points: Sequence[tuple[float, float]]) -> Curve:
    """A long curve is reduced to the means of consecutive points."""
    span = math.ceil(len(points) / _MAX_POINTS)
    means = []
    for start in range(0, len(points), span):
        window = points[start : start + span]
        mean = fmean(value for _, value in window)
        means.append((window[-1][0], float(f"{mean:.4g}")))
    if span > 1:
        title += f" (means of {span})"
    return {"title": title, "unit": unit, "points": means}

"""A table and learning curves of several runs, with intervals over their seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trl_agents._utils.cards import plain, table
from trl_agents._utils.files import replacing
from trl_agents.evaluation.intervals import Estimate, mean_interval
from trl_agents.report.runs import Run, find_runs, group_runs, one_line

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_POINTS = 40
_AXES = {"environment_steps": "environment steps", "seconds": "seconds of training"}
# Okabe and Ito's palette, which is safe for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
_MARKERS = "os^Dv*P"


@dataclass(frozen=True)
class Report:
    """A comparison of runs. `str(report)` is its table, in Markdown.

    Attributes:
        groups: For each row, the runs that differ only in their seed.
    """

    groups: Mapping[str, Sequence[Run]]

    def __str__(self) -> str:
        budget = min(_common_end(runs, "environment_steps") or 0 for runs in self.groups.values())
        header = ["run", "seeds", "held-out before", "held-out after", "mean training success"]
        metrics = ["success_rate"]
        if not self._has_success():
            header += ["held-out reward before", "held-out reward after", "mean training reward"]
            metrics.append("reward")
        rows = []
        for label, runs in self.groups.items():
            figures = [cell for metric in metrics for cell in _cells(runs, metric, budget)]
            lengths = [_mean_end(runs, axis) for axis in _AXES]
            rows.append([label, len(runs), *figures, *lengths])
        return "\n\n".join([table([*header, "steps", "seconds"], rows), *self._notes(budget)])

    def _notes(self, budget: float) -> Iterable[str]:
        yield (
            "Means over the seeds, with 95% intervals (Student's t) where the seeds differ. Training success is "
            f"averaged over the first {budget:,.0f} environment steps, which all runs have."
        )
        if any(None in run.held_out for runs in self.groups.values() for run in runs):
            yield "A held-out figure is a recipe's, or that of the trainer's `evaluate` before or after `train`."
        for label, runs in self.groups.items():
            if runs[0].warm_start:
                warm_start = plain(one_line(str(runs[0].warm_start)))
                yield f'{plain(label)}: "before" follows a warm start ({warm_start}), which is not counted.'
            in_training = _count_crashes(line for run in runs for line in run.rollouts)
            held_out = _count_crashes(figures for run in runs for figures in run.held_out if figures)
            if in_training or held_out:
                yield (
                    f"{plain(label)}: {in_training} training episodes and {held_out} held-out episodes crashed. They "
                    "count as not solved."
                )

    def _has_success(self) -> bool:
        return all(_has_metric(run, "success_rate") for runs in self.groups.values() for run in runs)

    def plot(self, path: str | Path) -> None:
        """Save the curves of training success, or of reward where that is unknown, as PNG, SVG or PDF."""
        from matplotlib.figure import Figure

        path = Path(path).expanduser()
        if path.suffix.lower() not in PLOT_SUFFIXES:
            raise ValueError(f"The plot is to be {path}. Name a file that ends in one of {', '.join(PLOT_SUFFIXES)}.")
        figure = Figure(figsize=(11, 4.2), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        metric = "success_rate" if self._has_success() else "reward"
        name = metric.removesuffix("_rate")
        for panel, (axis, title) in zip(panels, _AXES.items(), strict=True):
            for runs, colour, marker in zip(self.groups.values(), cycle(_COLOURS), cycle(_MARKERS)):
                end = _common_end(runs, axis)
                if not end:
                    continue
                curves = np.array([_curve(run, metric, axis, end) for run in runs])
                estimates = [_estimate(values[~np.isnan(values)], metric) for values in curves.T]
                means = np.array([estimate.value for estimate in estimates], dtype=float)
                low = np.array([estimate.low for estimate in estimates], dtype=float)
                high = np.array([estimate.high for estimate in estimates], dtype=float)
                middles = (np.arange(_POINTS) + 0.5) * end / _POINTS
                panel.plot(middles, means, color=colour, marker=marker, markevery=5, ms=4)
                panel.fill_between(middles, low, high, color=colour, alpha=0.12, linewidth=0)
            panel.set(xlabel=title, xlim=(0, None))
        if metric == "success_rate":
            panels[0].set_ylim(0, 1)
        panels[0].set_ylabel(f"training {name}, with 95% intervals over seeds")
        labels = [f"{label} (warm start)" if runs[0].warm_start else label for label, runs in self.groups.items()]
        legend = panels[0].legend(panels[0].lines, labels, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)


def report(runs: str | Path | Iterable[str | Path]) -> Report:
    """Compare training runs. Those with the same settings are taken as seeds of one experiment.

    Args:
        runs: Runs' output folders, or folders with runs below them.

    Returns:
        A report, to `print` as a table or to `plot`.
    """
    paths = [runs] if isinstance(runs, str | Path) else runs
    return Report(group_runs(find_runs(paths)))


def _has_metric(run: Run, metric: str) -> bool:
    """Early zeros do not count: an environment without success logs a rate of 0 until it first pays a reward."""
    return metric in run.rollouts[-1] or any(line.get(metric) for line in run.rollouts)


def _curve(run: Run, metric: str, axis: str, end: float) -> NDArray:
    """The metric's mean in `_POINTS` equal bins up to `end`, or NaN. Rollouts are weighted by their length."""
    ends = np.array([0, *(line[axis] for line in run.rollouts)], dtype=float)

    def areas(heights: Sequence[float]) -> NDArray:
        totals = np.cumsum([0, *(np.diff(ends) * heights)])
        return np.diff(np.interp(np.linspace(0, end, _POINTS + 1), ends, totals))

    known = areas([metric in line for line in run.rollouts]) * _has_metric(run, metric)
    sums = areas([line.get(metric, 0.0) for line in run.rollouts])
    return np.divide(sums, known, out=np.full(_POINTS, np.nan), where=known > 0)


def _cells(runs: Sequence[Run], metric: str, budget: float) -> list[str]:
    """The table's cells for a metric: held-out before training, held-out after it, and the mean in training."""
    cells = []
    for stage in (0, 1):
        evaluations = [run.held_out[stage] for run in runs]
        finished = [figures for figures in evaluations if figures is not None]
        values = [figures[metric] for figures in finished if metric in figures]
        cells.append(_format_mean(values, metric, len(runs)) if finished else "")
    curves = [_curve(run, metric, "environment_steps", budget) for run in runs]
    means = [float(np.nanmean(curve)) for curve in curves if not np.isnan(curve).all()]
    return [*cells, _format_mean(means, metric, len(runs))]


def _count_crashes(lines: Iterable[Mapping[str, Any]]) -> int:
    return round(sum(line.get("dropped_episodes", 0) for line in lines))


def _common_end(runs: Sequence[Run], axis: str) -> float | None:
    """The end of the shortest run on this axis, or None if a run did not record it."""
    if any(axis not in run.rollouts[-1] for run in runs):
        return None
    return min(run.rollouts[-1][axis] for run in runs)


def _mean_end(runs: Sequence[Run], axis: str) -> str:
    return f"{fmean(run.rollouts[-1][axis] for run in runs):,.0f}" if _common_end(runs, axis) is not None else ""


def _estimate(values: Iterable[float], metric: str) -> Estimate:
    rounded = [round(float(value), 9) for value in values]
    return mean_interval(rounded, 0, 1) if metric == "success_rate" else mean_interval(rounded)


def _format_mean(values: Sequence[float], metric: str, runs: int) -> str:
    if not values:
        return "unknown"
    estimate = _estimate(values, metric)
    text = f"{estimate.value:.2f}" if estimate.low is None else f"{estimate:.2f}"
    return text if len(values) == runs else f"{text}, of {len(values)} finished"

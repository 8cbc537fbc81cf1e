"""A table and learning curves of several runs, with intervals over their seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from trl_agents._utils.cards import plain, table
from trl_agents._utils.files import replacing
from trl_agents.evaluation.intervals import Estimate, mean_interval
from trl_agents.report.runs import Run, find_runs, group_runs

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_POINTS = 40
_AXES = {"environment_steps": "environment steps", "seconds": "seconds of training"}
# Okabe and Ito's palette, which does not rest on telling red from green.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
_MARKERS = "os^Dv*P"


@dataclass(frozen=True)
class Report:
    """Its `str` is the table, in Markdown.

    Attributes:
        groups: For each row, the runs that differ only in their seed.
    """

    groups: Mapping[str, Sequence[Run]]

    def __str__(self) -> str:
        budget = min(_end(runs, "environment_steps") or 0 for runs in self.groups.values())
        header = "run", "seeds", "held-out before", "held-out after", "mean training success", "steps", "seconds"
        rows = [
            (
                label,
                len(runs),
                *(_shown([run.held_out[end] for run in runs]) for end in (0, 1)),
                _shown([float(_curve(run, "environment_steps", budget).mean()) for run in runs]),
                *(_mean_end(runs, axis) for axis in _AXES),
            )
            for label, runs in self.groups.items()
        ]
        notes = [
            "Means over the seeds, with 95% intervals (Student's t) where the seeds differ. Training success is "
            f"averaged over the first {budget:,.0f} environment steps, which all runs have."
        ]
        if any(None in run.held_out for runs in self.groups.values() for run in runs):
            notes.append(
                "Held-out success is a recipe's, or is measured within `train`: pass an `eval_dataset`, with "
                '`eval_on_start=True` and `eval_strategy="epoch"`.'
            )
        for label, runs in self.groups.items():
            if warm := runs[0].warm_start:
                notes.append(f'{plain(label)}: "before" follows a warm start ({plain(warm)}), which is not counted.')
        return "\n\n".join([table(header, rows), *notes])

    def plot(self, path: str | Path) -> None:
        """Save the curves of training success, as PNG, SVG or PDF by the name's ending."""
        from matplotlib.figure import Figure

        path = Path(path).expanduser()
        if path.suffix.lower() not in PLOT_SUFFIXES:
            raise ValueError(f"The plot is to be {path}. Name a file that ends in one of {', '.join(PLOT_SUFFIXES)}.")
        figure = Figure(figsize=(11, 4.2), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for panel, (axis, title) in zip(panels, _AXES.items(), strict=True):
            for runs, colour, marker in zip(self.groups.values(), cycle(_COLOURS), cycle(_MARKERS)):
                if end := _end(runs, axis):
                    means = [_estimate(values) for values in np.array([_curve(run, axis, end) for run in runs]).T]
                    middles = (np.arange(_POINTS) + 0.5) * end / _POINTS
                    panel.plot(middles, [one.value for one in means], color=colour, marker=marker, markevery=5, ms=4)
                    low, high = np.array([(one.low, one.high) for one in means], dtype=float).T
                    panel.fill_between(middles, low, high, color=colour, alpha=0.12, linewidth=0)
            panel.set(xlabel=title, ylim=(0, 1), xlim=(0, None))
        panels[0].set_ylabel("training success, with 95% intervals over seeds")
        labels = [label + " (warm start)" * bool(runs[0].warm_start) for label, runs in self.groups.items()]
        for text in panels[0].legend(panels[0].lines, labels, fontsize="small").get_texts():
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
    return Report(group_runs(find_runs([runs] if isinstance(runs, str | Path) else runs)))


def _curve(run: Run, axis: str, end: float) -> NDArray:
    """The mean success in each of some equal spans up to `end`. A rollout's holds for as long as it took."""
    ends = np.array([0, *(line[axis] for line in run.rollouts)], dtype=float)
    areas = np.cumsum([0, *(np.diff(ends) * [line["success_rate"] for line in run.rollouts])])
    return np.diff(np.interp(np.linspace(0, end, _POINTS + 1), ends, areas)) * _POINTS / end


def _end(runs: Sequence[Run], axis: str) -> float | None:
    """How far all of the runs got, if they all have this axis."""
    return min(run.rollouts[-1][axis] for run in runs) if all(axis in run.rollouts[-1] for run in runs) else None


def _mean_end(runs: Sequence[Run], axis: str) -> str:
    return f"{fmean(run.rollouts[-1][axis] for run in runs):,.0f}" if _end(runs, axis) is not None else ""


def _estimate(values: Iterable[float]) -> Estimate:
    return mean_interval([round(float(value), 9) for value in values], 0, 1)


def _shown(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return ""
    estimate = _estimate(known)
    text = f"{estimate.value:.2f}" if estimate.low is None else f"{estimate:.2f}"
    return text if len(known) == len(values) else f"{text}, of {len(known)} finished"

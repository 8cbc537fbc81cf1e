"""How the benchmarks' plots look, and where they go."""

from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt

RESULTS = Path("outputs/benchmarks")
# Okabe and Ito's palette, which does not rest on telling red from green.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")
MARKERS = "os^Dv*P"


def plot_runs(runs: dict[str, list[dict[str, Any]]], title: str, file_name: str) -> None:
    """Training success by environment steps, a line for each seed, and beside it the held-out success at the end."""
    figure, (curves, ends) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=(3, 2), layout="constrained")
    for place, ((label, results), colour) in enumerate(zip(runs.items(), COLOURS, strict=False)):
        for result in results:
            steps, success = ([point[key] for point in result["curve"]] for key in ("steps", "success"))
            # A rollout has few episodes, so each point is averaged with the two before it.
            smooth = [fmean(success[max(i - 2, 0) : i + 1]) for i in range(len(success))]
            curves.plot(steps, smooth, color=colour, marker=MARKERS[place], markersize=3, linewidth=1.2)
        scores = [result["held_out"] for result in results]
        ends.barh(label, fmean(scores), color=colour)
        ends.plot(scores, [label] * len(scores), MARKERS[place], color="black", markersize=4)
        print(f"{label}: mean held-out success {fmean(scores):.2f} over {len(scores)} seeds")
    curves.set(xlabel="environment steps", ylabel="training success", ylim=(-0.02, 1.02))
    if max(result["steps"] for results in runs.values() for result in results) > 2000:
        curves.set_xscale("symlog", linthresh=1000, linscale=1.5)
        curves.set_xlim(left=-30)
        curves.set_xticks([0, 500, 1000, 3000, 10_000], ["0", "500", "1,000", "3,000", "10,000"])
    ends.set(xlabel="success on the held-out tasks", xlim=(0, 1.02))
    ends.invert_yaxis()
    figure.suptitle(title)
    save(figure, file_name)


def save(figure: Any, file_name: str) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    figure.savefig(RESULTS / file_name, dpi=110)
    print(f"The plot is {RESULTS / file_name}")

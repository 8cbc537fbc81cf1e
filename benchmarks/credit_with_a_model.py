"""SHADOW against GiGPO, GRPO and RLOO, training SmolLM2-135M on BabyAI's GoToObj."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from common import TEST_TASKS, run
from plots import COLOURS, MARKERS, save

from trl_agents import ShadowTrainer
from trl_agents.evaluation.intervals import mean_interval, rate_interval

METHODS = {
    "SHADOW": {},
    "GiGPO": {"credit_method": "gigpo"},
    "GRPO": {"credit_method": "grpo", "scale_rewards": "group"},
    # GRPO's scaling shrinks its advantages beside the entropy bonus. This is the same estimator without that.
    "RLOO": {"credit_method": "rloo"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=10_000, help="environment steps for each run")
    options = parser.parse_args()
    runs = {
        label: [run(label.lower(), seed, options.steps, ShadowTrainer, **settings) for seed in options.seeds]
        for label, settings in METHODS.items()
    }

    # Runs pass the same step counts at different rollouts, so their curves are read off at common ones.
    grid = np.linspace(0, min(result["curve"][-1]["steps"] for results in runs.values() for result in results), 40)
    figure, (curves, ends) = plt.subplots(1, 2, figsize=(11, 4), width_ratios=(3, 2), layout="constrained")
    print("| method | held-out success by seed | mean (95% interval) | mean training success (95% interval) |")
    for (label, results), colour, marker in zip(runs.items(), COLOURS, MARKERS, strict=False):
        points = [np.array([(point["steps"], point["success"]) for point in result["curve"]]) for result in results]
        lines = np.array([np.interp(grid, *curve.T) for curve in points])
        curves.plot(grid, lines.mean(0), color=colour, marker=marker, markevery=4, label=label)
        curves.fill_between(grid, lines.min(0), lines.max(0), color=colour, alpha=0.15, linewidth=0)
        scores = [result["held_out"] for result in results]
        # The seeds share their tasks and may all come out the same, so this interval is the one of a single run.
        held_out = rate_interval(
            [1] * (wins := round(np.mean(scores) * TEST_TASKS)) + [0] * (TEST_TASKS - wins), TEST_TASKS
        )
        training = mean_interval(lines.mean(1).tolist(), 0, 1)
        errors = [[held_out.value - held_out.low], [held_out.high - held_out.value]]
        ends.barh(label, held_out.value, xerr=errors, color=colour)
        ends.plot(scores, [label] * len(scores), marker, color="black", markersize=4)
        print(f"| {label} | {', '.join(f'{score:.2f}' for score in scores)} | {held_out:.2f} | {training:.2f} |")
    curves.set(xlabel="environment steps", ylabel="training success (mean and range of the seeds)", ylim=(0, 1))
    curves.legend()
    ends.set(xlabel=f"success on {TEST_TASKS} held-out tasks, with 95% intervals", xlim=(0, 1.02))
    ends.invert_yaxis()
    figure.suptitle("GoToObj with SmolLM2-135M")
    save(figure, "credit_with_a_model.png")


if __name__ == "__main__":
    main()

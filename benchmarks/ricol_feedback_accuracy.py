"""Figure 2a of the RICOL paper, small: learning from a scripted critic that is wrong on purpose."""

import argparse

from common import run
from plots import plot_runs

from trl_agents.reflection import ScriptedCritic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=1000, help="environment steps for each run")
    parser.add_argument("--style", choices=["name", "verdict"], default="name")
    options = parser.parse_args()
    runs = {}
    chance = 33 if options.style == "name" else 50
    for percent in dict.fromkeys((100, 90, 80, 70, 50, chance)):
        # The first of these is also a run of the comparison with baselines.
        name = "ratio" if (options.style, percent) == ("name", 100) else f"ratio-{options.style}-{percent}"
        critic = ScriptedCritic(percent / 100, options.style)
        label = f"{percent}% right" + " (chance)" * (percent == chance)
        runs[label] = [run(name, seed, options.steps, critic=critic) for seed in options.seeds]
    title = f'GoToObj with SmolLM2-135M. The critic uses an expert, in the style "{options.style}".'
    plot_runs(runs, title, f"ricol_feedback_accuracy_{options.style}.png")


if __name__ == "__main__":
    main()

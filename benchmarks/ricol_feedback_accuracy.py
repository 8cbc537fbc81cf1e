"""Figure 2a of the RICOL paper, small: learning from a scripted critic that is wrong on purpose."""

import argparse

from common import plot_runs, run

from trl_agents.reflection import ScriptedCritic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=1000, help="environment steps for each run")
    parser.add_argument("--style", choices=["name", "verdict"], default="name")
    options = parser.parse_args()
    runs = {}
    for percent in (100, 90, 80, 70, 50):
        # The first of these is also a run of the comparison with baselines.
        name = "ratio" if (options.style, percent) == ("name", 100) else f"ratio-{options.style}-{percent}"
        critic = ScriptedCritic(percent / 100, options.style)
        runs[f"{percent}% right"] = [run(name, seed, options.steps, critic=critic) for seed in options.seeds]
    title = f'GoToObj with SmolLM2-135M. The critic uses an expert, in the style "{options.style}".'
    plot_runs(runs, title, "ricol_feedback_accuracy.png")


if __name__ == "__main__":
    main()

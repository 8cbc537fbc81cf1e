"""Figure 2b of the RICOL paper, small: RICOL, imitation and SHADOW by environment steps, with a control."""

import argparse
from collections.abc import Sequence
from typing import Any

from common import run
from plots import plot_runs

from trl_agents import RICOLTrainer, ShadowTrainer
from trl_agents.episodes import Step
from trl_agents.objectives.hindsight import Hindsight
from trl_agents.reflection import CriticRequest
from trl_agents.reflection.records import Reflection


class ExpertTarget(Hindsight):
    def reflect(self, rollout: Any, steps: Sequence[Step], feedback: Sequence[str | None]) -> list[Reflection | None]:
        targets = [tuple(float(action == step.expert_action) for action in step.actions) for step in steps]
        return [Reflection(text, t, t, t) if text else None for text, t in zip(feedback, targets, strict=True)]


class Imitation(RICOLTrainer):
    """The target is the expert's action, in the states that the policy visits (DAgger). All else is as in RICOL."""

    def own_objectives(self, args: Any) -> list[Any]:
        return [ExpertTarget(args, self._first_critic)]


def neutral_critic(requests: Sequence[CriticRequest]) -> list[str]:
    return ["Think about your goal, and reply with an action."] * len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1000, help="environment steps for each run")
    parser.add_argument("--shadow_steps", type=int, default=10_000, help="and for a longer one of SHADOW")
    options = parser.parse_args()
    methods = {
        'RICOL, "ratio"': ("ratio", options.steps, {}),
        'RICOL, "product"': ("product", options.steps, {"target": "product"}),
        "imitation": ("imitation", options.steps, {"trainer_class": Imitation}),
        'neutral, "ratio"': ("neutral", options.steps, {"critic": neutral_critic}),
        'neutral, "product"': ("neutral-product", options.steps, {"critic": neutral_critic, "target": "product"}),
        "SHADOW": ("shadow", options.steps, {"trainer_class": ShadowTrainer}),
        "SHADOW, longer": ("shadow", options.shadow_steps, {"trainer_class": ShadowTrainer}),
    }
    runs = {
        f"{label} ({steps:,} steps)": [run(name, seed, steps, **changes) for seed in options.seeds]
        for label, (name, steps, changes) in methods.items()
    }
    plot_runs(runs, "GoToObj with SmolLM2-135M. RICOL and imitation use an expert.", "ricol_against_baselines.png")


if __name__ == "__main__":
    main()

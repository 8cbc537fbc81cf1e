"""Credit methods against the true advantage in small worlds, and how fast a table of logits learns from each."""

import argparse
import math
import random
from collections import defaultdict
from functools import cache
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np
from plots import COLOURS, MARKERS, save
from small_worlds import KeyAndDoor, Shop, World, action_values, play

from trl_agents.credit import CreditSettings
from trl_agents.credit.assign import credit_episodes
from trl_agents.credit.methods import discounted_returns
from trl_agents.evaluation.intervals import Estimate, mean_interval

WORLDS = {
    "shop": Shop(),
    "hidden key": KeyAndDoor(),
    "shown key": KeyAndDoor(key_is_shown=True),
    "hidden key, slippery": KeyAndDoor(slip=0.3),
}
METHODS = {
    "SHADOW": CreditSettings(),
    "GiGPO": CreditSettings("gigpo"),
    "GRPO": CreditSettings("grpo", scale_rewards="group"),
    "RLOO": CreditSettings("rloo"),
    "no DCA": CreditSettings(dca_weight=0),
    "no GAE": CreditSettings(gae_lambda=1),
    "no DIS": CreditSettings(separate_states=False),
}
GROUP_SIZE = 8
LEARNING_RATES = (3, 10, 30, 100, 300, 1000)
# Learning rates are picked on as many other seeds. With few, one run that collapses would decide.
FIRST_TUNING_SEED = 1_000_000
ORACLE = "true values"


def accuracy(world: World, seed: int, groups: int) -> dict[tuple[str, str], tuple[float, float]]:
    """The error and the sign agreement of each method's `advantage` and `step_advantage`.

    The policy takes a best action half of the time, and otherwise any, like one that is part-way through training.
    For scale, there is also the discounted return less the true value of the hidden state.
    """
    gamma, rng = CreditSettings().gamma, random.Random(seed)
    best = action_values(world, gamma)

    @cache
    def policy(state):
        is_best = np.isclose(best(state, 0), max(best(state, 0)))
        return (0.5 * is_best / is_best.sum() + 0.5 / len(is_best)).tolist()

    q, truth, estimates = action_values(world, gamma, policy), [], defaultdict(list)
    for _ in range(groups):
        episodes, traces = zip(*(play(world, lambda s, _: policy(s), i, rng) for i in range(GROUP_SIZE)), strict=True)
        truth += [q(s, t)[a] - np.dot(policy(s), q(s, t)) for trace in traces for t, (s, _, a) in enumerate(trace)]
        for label, settings in METHODS.items():
            columns = credit_episodes(episodes, settings).columns
            for term in ("advantage", "step_advantage")[: 1 + (settings.method in ("shadow", "gigpo"))]:
                estimates[label, term] += columns[term].tolist()
        values = [np.dot(policy(s), q(s, t)) for trace in traces for t, (s, _, _) in enumerate(trace)]
        estimates[ORACLE, "advantage"] += (discounted_returns(episodes, gamma) - values).tolist()
    return {key: against_truth(np.array(values), np.array(truth)) for key, values in estimates.items()}


def against_truth(estimate: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """The error is relative, after the best rescaling, since a learning rate absorbs any scale. 1 is no information.

    Signs are compared where the true advantage has one. An estimate of 0 counts as half right.
    """
    scale = max(estimate @ truth / (estimate @ estimate), 0)
    signed = np.abs(truth) > 1e-9
    agreement = (1 + np.sign(estimate.round(9)[signed]) * np.sign(truth[signed])) / 2
    return float(np.linalg.norm(scale * estimate - truth) / np.linalg.norm(truth)), float(agreement.mean())


def learn(world: World, settings: CreditSettings, rate: float, seed: int, updates: int) -> list[float]:
    """Policy gradient on a table, one group an update, from the uniform policy. Returns each group's success."""
    rng, logits, curve = random.Random(seed), defaultdict(lambda: [0.0] * len(world.actions)), []

    @cache
    def softmax(known):
        weights = [math.exp(logit - max(logits[known])) for logit in logits[known]]
        return [weight / sum(weights) for weight in weights]

    for _ in range(updates):
        softmax.cache_clear()
        episodes, traces = zip(*(play(world, lambda _, k: softmax(k), i, rng) for i in range(GROUP_SIZE)), strict=True)
        curve.append(fmean(episode.success for episode in episodes))
        advantages = credit_episodes(episodes, settings).columns["advantage"].tolist()
        for (_, known, choice), advantage in zip(
            (step for trace in traces for step in trace), advantages, strict=True
        ):
            for action, p in enumerate(softmax(known) if advantage else ()):
                logits[known][action] += rate * advantage * ((action == choice) - p) / len(advantages)
    return curve


def print_table(title: str, cells: dict[str, list[str]]) -> None:
    print(f"\n| {title} | {' | '.join(WORLDS)} |\n|{' --- |' * (len(WORLDS) + 1)}")
    print("\n".join(f"| {label} | {' | '.join(row)} |" for label, row in cells.items()), flush=True)


def margin(estimate: Estimate) -> float:
    return 0.0 if estimate.high is None else estimate.high - estimate.value


def compare_with_truth(seeds: range, groups: int) -> None:
    figure, panels = plt.subplots(2, len(WORLDS), figsize=(12, 5.5), sharey=True, sharex="row", layout="constrained")
    cells, widest = defaultdict(list), 0.0
    for column, (name, world) in enumerate(WORLDS.items()):
        runs = [accuracy(world, seed, groups) for seed in seeds]
        for label, term in runs[0]:
            figures = [mean_interval([run[label, term][row] for run in runs]) for row in (0, 1)]
            alone, widest = term == "step_advantage", max(widest, *map(margin, figures))
            cells[label + ", step term" * alone].append(" / ".join(f"{one.value:.2f}" for one in figures))
            for panel, one in zip(panels[:, column], figures, strict=True):
                colour = dict(zip(METHODS, COLOURS, strict=True)).get(label, "black")
                style = {"color": colour, "fmt": "s" if alone else "o", "mfc": "white" if alone else colour}
                panel.errorbar(one.value, label, xerr=margin(one), **style)
        panels[0, column].set(title=name, xlabel="relative error (lower is better)")
        panels[1, column].set(xlabel="sign agreement (higher is better)")
    for panel in panels.flat:
        panel.grid(alpha=0.3)
    panels[0, 0].invert_yaxis()
    figure.suptitle("Against the true advantage. Filled: the whole advantage. Hollow: the step term alone.")
    print_table("error / sign agreement", dict(sorted(cells.items(), key=lambda item: "step term" in item[0])))
    print(f"No 95% interval reaches further than {widest:.3f} from its mean.")
    save(figure, "credit_exact_error.png")


def compare_learning(seeds: range, updates: int) -> None:
    figure, panels = plt.subplots(1, len(WORLDS), figsize=(12, 3.6), sharey=True, layout="constrained")
    cells = defaultdict(list)
    for panel, (name, world) in zip(panels, WORLDS.items(), strict=True):
        for (label, settings), colour, marker in zip(METHODS.items(), COLOURS, MARKERS, strict=True):
            tuning = [FIRST_TUNING_SEED + seed for seed in seeds]
            tried = {r: np.mean([learn(world, settings, r, s, updates) for s in tuning]) for r in LEARNING_RATES}
            rate = max(tried, key=tried.get)
            curves = np.array([learn(world, settings, rate, seed, updates) for seed in seeds])
            area = mean_interval(curves.mean(1).tolist())
            cells[label].append(f"{area.value:.2f} ± {margin(area):.2f} ({rate:g})")
            points = [mean_interval(at_update, 0, 1) for at_update in curves.T.tolist()]
            panel.plot([one.value for one in points], color=colour, marker=marker, markevery=10, label=label, lw=1.2)
            band = [
                [one.value if getattr(one, end) is None else getattr(one, end) for one in points]
                for end in ("low", "high")
            ]
            panel.fill_between(range(updates), *band, color=colour, alpha=0.12, linewidth=0)
        panel.set(title=name, xlabel=f"updates of {GROUP_SIZE} episodes")
    panels[0].set(ylabel=f"success, over {len(seeds)} seeds", ylim=(0, 1.02))
    panels[0].legend(fontsize=8)
    print_table("mean success (learning rate)", cells)
    save(figure, "credit_exact_learning.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--groups", type=int, default=20, help="for each seed's errors")
    parser.add_argument("--updates", type=int, default=40)
    options = parser.parse_args()
    compare_with_truth(range(options.seeds), options.groups)
    compare_learning(range(options.seeds), options.updates)


if __name__ == "__main__":
    main()

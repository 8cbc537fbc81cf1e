"""Two evaluations, task by task. Pairing takes out how hard each task is, which is most of the noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scipy.special import bdtr

from trl_agents._utils.texts import printable
from trl_agents.evaluation.intervals import Estimate, difference_interval, mean_interval
from trl_agents.evaluation.results import Evaluation, by_task

# If these differ, the two did not play under the same conditions.
_CONDITIONS = ("environment", "labels", "data", "max_episode_steps", "attempts", "eval_temperature")


@dataclass(frozen=True)
class Comparison:
    """Its `str` is the report.

    Attributes:
        tasks: For each task that both have, its success rate in the first and in the second.
        success, score: The second less the first, as a mean over those tasks.
        p_value: Of the two-sided sign test on the tasks that differ. With one seed, this is McNemar's exact test.
        caveats: How the two differ in their tasks or conditions.
    """

    first: Evaluation
    second: Evaluation
    tasks: Mapping[str, tuple[float, float]]
    success: Estimate
    score: Estimate | None
    p_value: float
    caveats: Sequence[str]

    def __str__(self) -> str:
        differing = {task: rates for task, rates in self.tasks.items() if rates[0] != rates[1]}
        better = sum(b > a for a, b in differing.values())
        lines = [f"A: {self.first}", "", f"B: {self.second}", ""]
        if differing:
            lines += [
                "    A      B  task",
                *(f"{100 * a:5.0f}  {100 * b:5.0f}  {t}" for t, (a, b) in differing.items()),
                "",
            ]
        lines += [
            f"Of {len(self.tasks)} tasks in both, B did better on {better} and worse on {len(differing) - better} "
            f"(sign test, p = {self.p_value:.2g}).",
            f"B - A in success, in points, with its 95% interval: {self.success.scaled(100):+.1f}",
        ]
        if self.score:
            lines.append(f"B - A in score, as the environment gives it: {self.score:+.3f}")
        return printable("\n".join([*lines, *(f"Note: {caveat}" for caveat in self.caveats)]))


def compare(first: Evaluation | str | Path, second: Evaluation | str | Path) -> Comparison:
    """Compare two evaluations on the tasks that both have.

    Args:
        first, second: Evaluations, or their folders.

    Returns:
        The paired difference with its interval, and the tasks on which they differ. Its `str` is the table.
    """
    a, b = (one if isinstance(one, Evaluation) else Evaluation.load(one) for one in (first, second))
    rates = by_task(a.results, "success"), by_task(b.results, "success")
    tasks = {task: (rate, rates[1][task]) for task, rate in rates[0].items() if task in rates[1]}
    if not tasks:
        if empty := [one.folder for one in (a, b) if not one.results]:
            raise ValueError(f"{empty[0]} has no finished episode. Run its evaluation again, and it goes on.")
        raise ValueError(f"{a.folder} and {b.folder} have no task in common.")
    scores = by_task(a.results, "score"), by_task(b.results, "score")
    score = mean_interval([scores[1][task] - scores[0][task] for task in tasks]) if a.score and b.score else None
    better, worse = sum(y > x for x, y in tasks.values()), sum(y < x for x, y in tasks.values())

    caveats = []
    if alone := len(rates[0].keys() ^ rates[1].keys()):
        caveats.append(f"{alone} tasks are in only one of the two, and are left out of the comparison.")
    elif a.setup["tasks_checksum"] != b.setup["tasks_checksum"]:
        caveats.append("The tasks have the same names, but their rows or their order differ.")
    caveats += [
        f"`{name}` is {a.setup[name]!r} in A and {b.setup[name]!r} in B."
        for name in _CONDITIONS
        # The checksum of the data may cover only the tasks that were played.
        if name in a.setup and name in b.setup and a.setup[name] != b.setup[name] and not (name == "data" and alone)
    ]
    success = difference_interval([y - x for x, y in tasks.values()])
    p_value = min(1.0, 2 * float(bdtr(min(better, worse), better + worse, 0.5)))
    return Comparison(a, b, tasks, success, score, p_value, caveats)

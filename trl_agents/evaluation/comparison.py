"""Compares two evaluations task by task. Pairing removes task difficulty, which is most of the noise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scipy.special import bdtr

from trl_agents._utils.texts import printable
from trl_agents.evaluation.intervals import Estimate, difference_interval, mean_interval
from trl_agents.evaluation.results import Evaluation, by_task

# If these differ, the two did not play under the same conditions.
_CONDITIONS = (
    "environment",
    "labels",
    "data",
    "max_episode_steps",
    "attempts",
    "eval_temperature",
    "reward_funcs",
    "success_reward",
)


@dataclass(frozen=True)
class Comparison:
    """A paired comparison of two evaluations. Print it to get the report.

    Attributes:
        tasks: Each task's success rate in the first and in the second evaluation, if both know it.
        success, reward, score: The second minus the first, averaged over the tasks. An unknown `value` is None.
        p_value: From the two-sided sign test on the tasks that differ, which with one seed is McNemar's exact test.
            None if success is unknown.
        caveats: How the two differ in their tasks or conditions.
    """

    first: Evaluation
    second: Evaluation
    tasks: Mapping[str, tuple[float, float]]
    success: Estimate
    score: Estimate | None
    p_value: float | None
    caveats: Sequence[str]
    reward: Estimate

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
        if self.p_value is not None:
            lines.append(
                f"Of {len(self.tasks)} tasks in both, B did better on {better} and worse on {len(differing) - better} "
                f"(sign test, p = {self.p_value:.2g})."
            )
        lines.append(f"B - A in success, in points, with its 95% interval: {self.success.scaled(100):+.1f}")
        lines.append(f"B - A in reward: {self.reward:+.4g}")
        if self.score:
            lines.append(f"B - A in score, as the environment gives it: {self.score:+.3f}")
        return printable("\n".join([*lines, *(f"Note: {caveat}" for caveat in self.caveats)]))


def compare(first: Evaluation | str | Path, second: Evaluation | str | Path) -> Comparison:
    """Compare two evaluations on the tasks that both have.

    Tasks are paired by `task_id`, or else by their content.

    Args:
        first, second: Evaluations, or their folders.

    Returns:
        The paired difference with its interval, and the tasks on which they differ. Its `str` is the table.
    """
    a, b = (one if isinstance(one, Evaluation) else Evaluation.load(one) for one in (first, second))
    for one in (a, b):
        if not one.results:
            raise ValueError(f"{one.folder} has no finished episode. Run its evaluation again, and it goes on.")
    if _task_ids(a).isdisjoint(_task_ids(b)):
        raise ValueError(f"{a.folder} and {b.folder} have no task in common.")
    tasks = _paired(a, b, "success_rate")
    better = sum(y > x for x, y in tasks.values())
    worse = sum(y < x for x, y in tasks.values())
    return Comparison(
        first=a,
        second=b,
        tasks=tasks,
        success=difference_interval(_differences(tasks)),
        score=mean_interval(_differences(_paired(a, b, "score"))) if a.score and b.score else None,
        p_value=min(1.0, 2 * float(bdtr(min(better, worse), better + worse, 0.5))) if tasks else None,
        caveats=list(_caveats(a, b)),
        reward=mean_interval(_differences(_paired(a, b, "reward"))),
    )


def _task_ids(evaluation: Evaluation) -> set[str]:
    return {result.task_id for result in evaluation.counted}


def _paired(a: Evaluation, b: Evaluation, metric: str) -> dict[str, tuple[float, float]]:
    second = by_task(b.counted, metric)
    return {task: (figure, second[task]) for task, figure in by_task(a.counted, metric).items() if task in second}


def _differences(pairs: Mapping[str, tuple[float, float]]) -> list[float]:
    return [second - first for first, second in pairs.values()]


def _caveats(a: Evaluation, b: Evaluation) -> Iterator[str]:
    alone = len(_task_ids(a) ^ _task_ids(b))
    if alone:
        yield f"{alone} tasks are in only one of the two, and are left out of the comparison."
    elif a.setup["tasks_checksum"] != b.setup["tasks_checksum"]:
        yield "The tasks have the same names, but their rows or their order differ."
    if a.crashed or b.crashed:
        yield f"{len(a.crashed)} episodes crashed in A and {len(b.crashed)} in B. They count as not solved."
    for name in _CONDITIONS:
        # The checksum of the data may cover only the tasks that were played.
        if name in a.setup and name in b.setup and a.setup[name] != b.setup[name] and not (name == "data" and alone):
            yield f"`{name}` is {a.setup[name]!r} in A and {b.setup[name]!r} in B."
    if "held_values" in a.setup and "held_values" in b.setup:
        for part, name in (("environment_factory", "environment"), ("reward_funcs", "reward_funcs")):
            if a.setup[name] == b.setup[name] and _values_differ(a.setup["held_values"], b.setup["held_values"], part):
                yield f"`{part}` has the same name in both, but other arguments or values."


def _values_differ(first: Mapping[str, list], second: Mapping[str, list], part: str) -> bool:
    """Return whether a variable of `part` differs. Each mapping has its checksums from before and after playing."""
    names = [name for name in first.keys() | second.keys() if name.partition(".")[0] == part]
    return any(set(first.get(name, [None])).isdisjoint(second.get(name, [None])) for name in names)

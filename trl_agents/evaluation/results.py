"""Reads an evaluation's folder and summarises its results."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from trl_agents._utils.checks import check_version
from trl_agents._utils.files import local_path, write_json, write_text
from trl_agents._utils.texts import printable
from trl_agents.envs.mix import environment_of
from trl_agents.evaluation.earlier_setups import is_earlier, without_private_text
from trl_agents.evaluation.intervals import Estimate, mean_interval, rate_interval
from trl_agents.rollout.metrics import Outcome, outcome_metrics
from trl_agents.rollout.successes import SuccessEvidence
from trl_agents.storage.format import EPISODE_FOLDER
from trl_agents.storage.sources import read_parquet

SETUP_FILE = "evaluation.json"
CRASH_FILE = "crashes.json"
FORMAT_VERSION = 1
_COLUMNS = [
    *("group", "episode", "task_id", "task_type", "task_row", "seed", "attempt"),
    *("success", "score", "reward", "environment_reward", "judgements", "reward_known", "well_formed"),
]
# The columns of the SHADOW paper's Table 1, in its order.
_ALFWORLD_LABELS = {
    "pick_and_place_simple": "Pick",
    "look_at_obj_in_light": "Look",
    "pick_clean_then_place_in_recep": "Clean",
    "pick_heat_then_place_in_recep": "Heat",
    "pick_cool_then_place_in_recep": "Cool",
    "pick_two_obj_and_place": "Pick2",
}


@dataclass(frozen=True)
class TaskResult:
    """The result of one task under one seed. With Reflexion, it is the last attempt's. None means unknown."""

    task_id: str
    task_type: str | None
    seed: int
    success: bool | None
    score: float | None
    reward: float | None
    steps: int
    malformed_steps: int
    attempts: int
    crashed: bool = False

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.success, self.reward, self.score)


@dataclass(frozen=True)
class Evaluation:
    """An evaluation's results so far. Print it to get the table. An unmeasured figure has the `value` None.

    Attributes:
        folder: Where it is saved.
        setup: The policy, environment and settings, with the versions of the data and the packages.
        results: A result for each finished task and seed.
        crashed: A result for each task and seed where the environment or a reward function crashed. These count as
            failures.
    """

    folder: Path
    setup: Mapping[str, Any]
    results: Sequence[TaskResult]
    crashed: Sequence[TaskResult] = ()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read the evaluation that is saved in `folder`."""
        folder = local_path(folder)
        setup = read_setup(folder)
        results = _read_results(folder, setup)
        finished = {(result.task_id, result.seed) for result in results}
        outcome = Outcome.of_a_crash([result.outcome for result in results])
        crashed = [
            TaskResult(task_id, kind, seed, **outcome._asdict(), steps=0, malformed_steps=0, attempts=1, crashed=True)
            for task_id, kind, seed in _read_crashes(folder)
            if (task_id, seed) not in finished
        ]
        return cls(folder, setup, results, crashed)

    @property
    def missing(self) -> int:
        """The number of (task, seed) pairs that crashed or have not been played."""
        return self.setup["tasks"] * len(self.setup["seeds"]) - len(self.results)

    @property
    def counted(self) -> list[TaskResult]:
        """The finished and the crashed results, from which all figures are computed."""
        return [*self.results, *self.crashed]

    @property
    def success(self) -> Estimate:
        """The success rate with Wilson's 95% interval, as `value`, `low` and `high`.

        Crashed episodes count as failures.
        """
        return _success(self.counted)

    @property
    def success_by_type(self) -> dict[str, Estimate]:
        """The success rate for each value of the tasks' `task_type` column, if they have one."""
        return {kind: _success(results) for kind, results in self._by_type().items()}

    @property
    def reward(self) -> Estimate:
        """The mean return, over the episodes where it is known."""
        return mean_interval(list(by_task(self.counted, "reward").values()))

    @property
    def score(self) -> Estimate | None:
        """The environment's graded score, if it has one. An episode without one counts as 0."""
        scores = list(by_task(self.counted, "score").values())
        if not scores:
            return None
        return mean_interval(scores, 0, 1) if self._scores_are_fractions() else mean_interval(scores)

    def save_summary(self) -> None:
        write_text(self.folder / "tasks.jsonl", "".join(json.dumps(asdict(one)) + "\n" for one in self.counted))
        summary = {
            "success": asdict(self.success),
            "success_by_type": {kind: asdict(estimate) for kind, estimate in self.success_by_type.items()},
            "success_by_seed": self._by_seed(),
            "reward": asdict(self.reward),
            "score": asdict(self.score) if self.score else None,
            "crashed": len(self.crashed),
            "missing": self.missing,
        }
        write_json(self.folder / "results.json", summary)

    def __str__(self) -> str:
        setup = self.setup
        seeds = setup["seeds"]
        how = "" if setup.get("prompting", "default") == "default" else f" ({setup['prompting']})"
        labels = "".join(f", {name} {value}" for name, value in setup.get("labels", {}).items())
        lines = [
            f"{setup['policy']}{how} on {setup['environment']}{labels}: {setup['tasks']} tasks, "
            f"{'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}"
        ]
        if self.results:
            lines += ["", *self._table(), "", *self._remarks()]
        if self.crashed:
            lines.append(
                f"INCOMPLETE: {len(self.crashed)} episodes crashed and were dropped. They count as not solved. Run "
                "the evaluation again to retry them."
            )
        unplayed = self.missing - len(self.crashed)
        if unplayed:
            lines.append(f"INCOMPLETE: {unplayed} episodes are missing. Run the evaluation again to play them.")
        return printable("\n".join(lines).rstrip())

    def _table(self) -> list[str]:
        parts = {_ALFWORLD_LABELS.get(kind, kind): results for kind, results in self._by_type().items()}
        columns = [(label, _success(part).scaled(100), part) for label, part in parts.items()]
        columns.append(("All" if parts else "Success", self.success.scaled(100), self.counted))
        score = self.score
        if score:
            columns.insert(0, ("Score", score.scaled(100) if self._scores_are_fractions() else score, self.counted))
        cells = [("", "mean", "95% interval", "tasks")]
        for label, estimate, part in columns:
            mean = "unknown" if estimate.value is None else f"{estimate.value:.1f}"
            cells.append((label, mean, estimate.ends(".1f"), str(len({one.task_id for one in part}))))
        widths = [max(map(len, column)) for column in cells]
        return ["  ".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True)]

    def _remarks(self) -> Iterable[str]:
        setup = self.setup
        yield from self._remarks_on_success()
        if self.score and self._scores_are_fractions():
            yield "The score is out of 100."
        reward = self.reward
        is_certain = reward.value is not None and reward.low is None
        yield f"Mean reward: {reward.value if is_certain else reward:.4g}."
        unscored = sum(one.reward is None for one in self.results)
        if unscored and setup.get("reward_funcs"):
            yield f"No reward function scored {unscored} episodes, so their reward is unknown and left out."
        absent = _absent_reward_funcs(setup)
        if absent:
            yield f"The model was trained with the `reward_funcs` {', '.join(absent)}, which this evaluation lacks."
        malformed = sum(one.malformed_steps for one in self.results) / sum(one.steps for one in self.results)
        if malformed:
            what = "the expert had no action" if setup["policy"] == "expert" else "the reply was malformed"
            yield f"At {100 * malformed:.1f}% of the steps, {what}."
        if setup.get("tasks_trained_on"):
            yield f"NOT HELD OUT: the model was trained on {setup['tasks_trained_on']} of these tasks."
        if setup.get("trained_in") not in (None, setup["environment"]):
            yield f"The model was trained on {setup['trained_in']}, which differs from this."

    def _remarks_on_success(self) -> Iterable[str]:
        if self.success.value is None:
            yield "Success is unknown: nothing reports it. To count returns from some level on, set `success_reward`."
            return
        threshold = self.setup.get("success_reward")
        meaning = "" if threshold is None else f", and means a return of at least {threshold:g}"
        yield f"Success is in percent{meaning}."
        known = [one for one in self.counted if one.success is not None]
        if len(known) < len(self.counted):
            yield f"It is unknown for {len(self.counted) - len(known)} episodes, which are left out of it."
        by_seed = self._by_seed()
        if len(by_seed) > 1:
            yield f"Success by seed: {', '.join(f'{100 * rate:.1f}' for rate in by_seed.values())}."
        attempts = self.setup["attempts"]
        if attempts > 1:
            at_once = _success([replace(one, success=one.success and one.attempts == 1) for one in known]).scaled(100)
            yield f"Each task had up to {attempts} attempts. Success at the first was {at_once.value:.1f}."

    def _by_type(self) -> dict[str, Sequence[TaskResult]]:
        present = {result.task_type for result in self.counted if result.task_type is not None}
        kinds = [kind for kind in _ALFWORLD_LABELS if kind in present] + sorted(present - _ALFWORLD_LABELS.keys())
        return {kind: [result for result in self.counted if result.task_type == kind] for kind in kinds}

    def _by_seed(self) -> dict[int, float]:
        rates = {}
        for seed in self.setup["seeds"]:
            metrics = outcome_metrics([one.outcome for one in self.counted if one.seed == seed])
            if "success_rate" in metrics:
                rates[seed] = metrics["success_rate"]
        return rates

    def _scores_are_fractions(self) -> bool:
        return all(0 <= (result.score or 0) <= 1 for result in self.results)


def by_task(results: Sequence[TaskResult], metric: str) -> dict[str, float]:
    """Return each task's mean "success_rate", "reward" or "score" over the seeds, omitting unknown values."""
    has_score = any(result.score is not None for result in results)
    outcomes = defaultdict(list)
    for result in results:
        outcomes[result.task_id].append(result.outcome._replace(score=(result.score or 0.0) if has_score else None))
    metrics = {task_id: outcome_metrics(some) for task_id, some in outcomes.items()}
    return {task_id: figures[metric] for task_id, figures in metrics.items() if metric in figures}


def note_crashes(folder: Path, crashes: Iterable[tuple[str, str | None, int]]) -> None:
    """Save each crash's task id, task type and seed. The error's text is not saved, since it may hold secrets."""
    write_json(folder / CRASH_FILE, {"crashes": list(dict.fromkeys([*_read_crashes(folder), *crashes]))})


def episode_files(folder: Path) -> list[Path]:
    return sorted((folder / EPISODE_FOLDER).glob("part-*.parquet"))


def read_setup(folder: Path) -> dict[str, Any]:
    path = folder / SETUP_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no evaluation: it has no {SETUP_FILE}.")
    try:
        setup = json.loads(path.read_bytes())
        version = int(setup["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from None
    check_version(path, version, FORMAT_VERSION)
    return without_private_text(setup) if is_earlier(setup) else setup


def _read_crashes(folder: Path) -> list[tuple[str, str | None, int]]:
    path = folder / CRASH_FILE
    if not path.exists():
        return []
    try:
        return [(task_id, kind, seed) for task_id, kind, seed in json.loads(path.read_bytes())["crashes"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from None


def _read_results(folder: Path, setup: Mapping[str, Any]) -> list[TaskResult]:
    by_episode = defaultdict(list)
    for path in episode_files(folder):
        for row in read_parquet(path, _COLUMNS).to_pylist():
            by_episode[row["group"], row["episode"]].append(row)
    episodes = [rows for _, rows in sorted(by_episode.items())]
    _settle_unscored(episodes)
    lacks_judges = bool(_absent_reward_funcs(setup)) and not setup.get("reward_funcs")
    # If no step has a reward, all of the reward came from the missing functions.
    is_unpaid = lacks_judges and not any(row["reward"] for rows in episodes for row in rows)

    evidence = SuccessEvidence()
    for rows in episodes:
        is_judged = lacks_judges or bool(setup.get("reward_funcs")) or not _is_reward_known(rows[0])
        evidence.note(_environment(rows[0]), rows[0]["success"], is_judged or any(row["reward"] for row in rows))

    results = {}
    for rows in episodes:
        first = rows[0]
        success = first["success"]
        if success is None and setup.get("success_reward") is None:
            success = False if evidence.silence_is_failure(_environment(first)) else None
        results[first["group"], first["seed"]] = TaskResult(
            task_id=first["task_id"],
            task_type=first["task_type"],
            seed=first["seed"],
            success=success,
            score=first["score"],
            reward=sum(row["reward"] for row in rows) if _is_reward_known(first) and not is_unpaid else None,
            steps=len(rows),
            malformed_steps=sum(not row["well_formed"] for row in rows),
            attempts=first["attempt"] + 1,
        )
    return list(results.values())


def _settle_unscored(episodes: Sequence[Sequence[dict[str, Any]]]) -> None:
    """Recompute `reward_known` over all episodes, since `Judges.conclude` saw only one batch at a time."""
    judged = [rows for rows in episodes if rows[0].get("judgements")]
    # The judges' rewards are in the last step, beside the environment's.
    paid = (rows for rows in judged if rows[-1]["environment_reward"] or any(row["reward"] for row in rows[:-1]))
    paying = {_environment(rows[0]) for rows in paid}
    scored_groups = {rows[0]["group"] for rows in judged if _is_scored(rows[0])}
    for first in (rows[0] for rows in judged if not _is_scored(rows[0])):
        first["reward_known"] = first["group"] not in scored_groups and _environment(first) in paying


def _is_scored(row: Mapping[str, Any]) -> bool:
    return any(score is not None for score in json.loads(row["judgements"]).values())


def _is_reward_known(row: Mapping[str, Any]) -> bool:
    """Return `reward_known`. Version 0.1.0 wrote no such column, so the default is True."""
    return row.get("reward_known") is not False


def _environment(row: Mapping[str, Any]) -> str:
    return environment_of(json.loads(row.get("task_row") or "{}"))


def _absent_reward_funcs(setup: Mapping[str, Any]) -> list[str]:
    return [name for name in setup.get("trained_with_reward_funcs", ()) if name not in (setup["reward_funcs"] or ())]


def _success(results: Sequence[TaskResult]) -> Estimate:
    known = [result for result in results if result.success is not None]
    return rate_interval(list(by_task(known, "success_rate").values()), len(known))

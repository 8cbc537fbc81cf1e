"""An evaluation's folder, and what it says."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from trl_agents._utils.checks import check_version
from trl_agents._utils.files import local_path, write_json, write_text
from trl_agents._utils.texts import printable
from trl_agents.evaluation.intervals import Estimate, mean_interval, rate_interval
from trl_agents.storage.format import EPISODE_FOLDER
from trl_agents.storage.sources import read_parquet

SETUP_FILE = "evaluation.json"
FORMAT_VERSION = 1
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
    """One task under one seed. Of Reflexion's `attempts`, this is the last."""

    task_id: str
    task_type: str | None
    seed: int
    success: bool
    score: float | None
    reward: float
    steps: int
    malformed_steps: int
    attempts: int


@dataclass(frozen=True)
class Evaluation:
    """The results so far. Its `str` is the table.

    Attributes:
        folder: Where it is saved.
        setup: What was played by what, with the versions of the data and the packages.
        results: One for each task and seed that is finished.
    """

    folder: Path
    setup: Mapping[str, Any]
    results: Sequence[TaskResult]

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """The saved episodes are the record. All else is worked out from them."""
        folder = local_path(folder)
        setup = read_setup(folder)
        names = ["group", "episode", "task_id", "task_type", "seed", "attempt", "success", "score", "reward"]
        by_episode = defaultdict(list)
        for path in episode_files(folder):
            for row in read_parquet(path, [*names, "well_formed"]).to_pylist():
                by_episode[row["group"], row["episode"]].append(row)
        results = {}
        for (group, _), rows in sorted(by_episode.items()):
            task_id, kind, seed, attempt, success, score = (rows[0][name] for name in names[2:-1])
            reward, malformed = sum(row["reward"] for row in rows), sum(not row["well_formed"] for row in rows)
            results[group, seed] = TaskResult(
                task_id, kind, seed, success, score, reward, len(rows), malformed, attempt + 1
            )
        return cls(folder, setup, list(results.values()))

    @property
    def missing(self) -> int:
        """How many of the tasks times the seeds are still to be played."""
        return self.setup["tasks"] * len(self.setup["seeds"]) - len(self.results)

    @property
    def success(self) -> Estimate:
        return _success(self.results)

    @property
    def success_by_type(self) -> dict[str, Estimate]:
        """By the tasks' `task_type` column, if they have one."""
        return {kind: _success(results) for kind, results in self._by_type().items()}

    @property
    def score(self) -> Estimate | None:
        """The environment's graded score, if it has one. An episode without one counts as 0."""
        if all(result.score is None for result in self.results):
            return None
        scores = list(by_task(self.results, "score").values())
        return mean_interval(scores, 0, 1) if self._scores_are_shares() else mean_interval(scores)

    def save_summary(self) -> None:
        write_text(self.folder / "tasks.jsonl", "".join(json.dumps(asdict(one)) + "\n" for one in self.results))
        summary = {
            "success": asdict(self.success),
            "success_by_type": {kind: asdict(estimate) for kind, estimate in self.success_by_type.items()},
            "success_by_seed": self._by_seed(),
            "score": self.score and asdict(self.score),
            "missing": self.missing,
        }
        write_json(self.folder / "results.json", summary)

    def __str__(self) -> str:
        setup, seeds = self.setup, self.setup["seeds"]
        how = "" if setup.get("prompting", "default") == "default" else f" ({setup['prompting']})"
        labels = "".join(f", {name} {value}" for name, value in setup.get("labels", {}).items())
        lines = [
            f"{setup['policy']}{how} on {setup['environment']}{labels}: {setup['tasks']} tasks, "
            f"{'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}"
        ]
        if self.results:
            lines += ["", *self._table(), "", *self._remarks()]
        if self.missing:
            lines.append(f"INCOMPLETE: {self.missing} episodes are missing. Run the evaluation again to play them.")
        return printable("\n".join(lines).rstrip())

    def _table(self) -> list[str]:
        parts = {_ALFWORLD_LABELS.get(kind, kind): results for kind, results in self._by_type().items()}
        columns = [(label, _success(part).scaled(100), part) for label, part in parts.items()]
        columns.append(("All" if parts else "Success", self.success.scaled(100), self.results))
        if score := self.score:
            columns.insert(0, ("Score", score.scaled(100) if self._scores_are_shares() else score, self.results))
        cells = [
            ("", "mean", "95% interval", "tasks"),
            *((n, f"{e.value:.1f}", e.ends(".1f"), str(len(by_task(part, "success")))) for n, e, part in columns),
        ]
        widths = [max(map(len, column)) for column in cells]
        return ["  ".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True)]

    def _remarks(self) -> Iterable[str]:
        scaled_score = self.score is not None and self._scores_are_shares()
        yield f"Success is in percent{', and the score is out of 100' * scaled_score}."
        if len(by_seed := self._by_seed()) > 1:
            yield f"Success by seed: {', '.join(f'{100 * rate:.1f}' for rate in by_seed.values())}."
        if (attempts := self.setup["attempts"]) > 1:
            at_once = fmean(result.success and result.attempts == 1 for result in self.results)
            yield f"Each task had up to {attempts} attempts. Success at the first was {100 * at_once:.1f}."
        malformed = sum(one.malformed_steps for one in self.results) / sum(one.steps for one in self.results)
        if malformed:
            what = "the expert had no action" if self.setup["policy"] == "expert" else "the reply was malformed"
            yield f"At {100 * malformed:.1f}% of the steps, {what}."
        if seen := self.setup.get("tasks_trained_on"):
            yield f"NOT HELD OUT: the model was trained on {seen} of these tasks, going by their `task_id`."
        if (trained_in := self.setup.get("trained_in")) not in (None, self.setup["environment"]):
            yield f"The model was trained on {trained_in}, which differs from this."

    def _by_type(self) -> dict[str, Sequence[TaskResult]]:
        present = {result.task_type for result in self.results if result.task_type is not None}
        kinds = [kind for kind in _ALFWORLD_LABELS if kind in present] + sorted(present - _ALFWORLD_LABELS.keys())
        return {kind: [result for result in self.results if result.task_type == kind] for kind in kinds}

    def _by_seed(self) -> dict[int, float]:
        outcomes = {
            seed: [bool(one.success) for one in self.results if one.seed == seed] for seed in self.setup["seeds"]
        }
        return {seed: fmean(successes) for seed, successes in outcomes.items() if successes}

    def _scores_are_shares(self) -> bool:
        return all(0 <= (result.score or 0) <= 1 for result in self.results)


def by_task(results: Iterable[TaskResult], measure: str) -> dict[str, float]:
    """Each task's mean over the seeds."""
    values = defaultdict(list)
    for result in results:
        values[result.task_id].append(getattr(result, measure) or 0)
    return {task_id: fmean(found) for task_id, found in values.items()}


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
    return setup


def _success(results: Sequence[TaskResult]) -> Estimate:
    return rate_interval(list(by_task(results, "success").values()), len(results))

"""Runs as `trl-agents report` reads them, and which of them differ only in their seed."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_agents._utils.texts import printable
from trl_agents.credit.lookup import label_of
from trl_agents.policy.settings import AGENT_FILE, ActingSettings, read_agent_file
from trl_agents.rollout.metrics import Outcome, outcome_metrics
from trl_agents.storage.format import ROLLOUT_FOLDER
from trl_agents.storage.progress import NOT_HELD_OUT, PROGRESS_FILE, read_progress
from trl_agents.storage.sources import data_files, read_parquet

logger = logging.getLogger(__name__)

# They change how fast a run goes or what it keeps, and not what it learns.
_INCIDENTAL = {
    *("seed", "data_seed", "max_packed_tokens", "share_prefixes", "save_rollouts"),
    *("environment_workers", "environment_timeout", "overlap_environments"),
}
_RECIPE_NAMES = {"success_rate": "success", "reward": "reward"}
_ADDED_SETTINGS = {
    "history": "auto",
    "template_date": ActingSettings.template_date,
    "eval_top_p": 1.0,
    "eval_top_k": 0,
}


@dataclass(frozen=True)
class Run:
    """One training run.

    Attributes:
        rollouts: For each, the `environment_steps` and any `seconds` up to its end, and its known figures.
        results: The content of a recipe's `results.json`, if there is one.
        test_tasks: The checksum of a recipe's held-out tasks.
    """

    folder: Path
    name: str | None
    warm_start: str | None
    settings: Mapping[str, Any]
    rollouts: Sequence[Mapping[str, Any]]
    evaluations: Sequence[Mapping[str, Any]]
    results: Mapping[str, Any]
    test_tasks: str | None = None

    @property
    def held_out(self) -> tuple[Mapping[str, Any] | None, Mapping[str, Any] | None]:
        """The figures before and after training, or None where there was no evaluation.

        They are those of a recipe's test, or else of the trainer's evaluations of one set of tasks.
        """
        if self._goes_by_recipe():
            return self._of_recipe("before"), self._of_recipe("after") if self._recipe_is_current() else None
        return self._ends_of(self._evaluation_name())

    @property
    def held_out_tasks(self) -> str | None:
        """What tells the tasks of `held_out` from others."""
        if "success_after" in self.results and not self._goes_by_recipe():
            return self._evaluation_name()
        return self.test_tasks or self._evaluation_name()

    def _goes_by_recipe(self) -> bool:
        if "success_after" not in self.results:
            return False
        return self._recipe_is_current() or self._ends_of(self._evaluation_name())[1] is None

    def _recipe_is_current(self) -> bool:
        """Training may have gone on since results.json was written."""
        return self.results.get("rollouts") in (None, self.rollouts[-1]["rollouts"])

    def _of_recipe(self, stage: str) -> dict[str, Any] | None:
        if f"success_{stage}" not in self.results:
            return None
        figures = {metric: self.results.get(f"{name}_{stage}") for metric, name in _RECIPE_NAMES.items()}
        figures["dropped_episodes"] = self.results.get(f"dropped_episodes_{stage}")
        return {name: value for name, value in figures.items() if value is not None}

    def _evaluation_name(self) -> str | None:
        """The first of those that were run at the most ends of training."""
        names = [line["evaluation"] for line in self.evaluations if not line["evaluation"].endswith(NOT_HELD_OUT)]
        return min(dict.fromkeys(names), key=lambda name: self._ends_of(name).count(None), default=None)

    def _ends_of(self, name: str | None) -> tuple[Mapping[str, Any] | None, Mapping[str, Any] | None]:
        lines = {line["rollouts"]: line for line in self.evaluations if line["evaluation"] == name}
        return lines.get(0), lines.get(self.rollouts[-1]["rollouts"])


def find_runs(paths: Iterable[str | Path]) -> list[Run]:
    """Each path is a run's folder, or a folder with runs somewhere below it."""
    folders: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        if not path.is_dir():
            raise FileNotFoundError(f"{path} is no folder. Name the `output_dir` of a run, or a folder of such.")
        if not (found := _runs_below(path)):
            raise FileNotFoundError(
                f"{path} holds no run: there is no {PROGRESS_FILE} and no {ROLLOUT_FOLDER}/ in it."
            )
        folders |= {folder.resolve(): folder for folder in found}
    if not folders:
        raise ValueError("Name at least one run.")
    runs = list(map(_read_run, folders.values()))
    if unplayed := ", ".join(str(run.folder) for run in runs if not run.rollouts):
        if not any(run.rollouts for run in runs):
            raise ValueError(f"No rollout has been played in {unplayed}, so there is nothing to report.")
        logger.warning(printable(f"Left out, since no rollout has been played there: {unplayed}."))
    return [run for run in runs if run.rollouts]


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs with equal settings, under their `run_name`, or else their method and the settings that set them apart."""
    groups = []
    for settings, members in _with_equal(list(map(_compared, runs)), runs):
        if len({run.held_out_tasks for run in members} - {None}) > 1:
            groups += _with_equal([settings | {"held_out_tasks": run.held_out_tasks} for run in members], members)
        else:
            groups.append((settings, members))
    for _, members in groups:
        ((seed, count),) = Counter(_seed(run) for run in members).most_common(1)
        if count > 1:
            twins = " and ".join(str(run.folder) for run in members if _seed(run) == seed)
            raise ValueError(f"{twins} have the same settings and seed, so they are not independent. Leave one out.")

    names = [_name(members) for _, members in groups]
    labelled: dict[str, list[Run]] = {}
    for name, (own, members) in zip(names, groups, strict=True):
        namesakes = [other for other_name, (other, _) in zip(names, groups, strict=True) if other_name == name]
        keys = sorted({key for other in namesakes for key in (*own, *other) if other.get(key) != own.get(key)})
        label = one_line(", ".join([name, *(f"{key}={own.get(key)}" for key in keys)]))
        # Settings may differ in nothing that can be shown.
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = members
    return labelled


def one_line(text: str) -> str:
    """A user's text, without what a terminal would obey or an SVG could not hold."""
    return "".join(filter(str.isprintable, " ".join(printable(text).split())))


def _with_equal(settings: Sequence[dict[str, Any]], runs: Sequence[Run]) -> list[tuple[dict[str, Any], list[Run]]]:
    distinct = [own for place, own in enumerate(settings) if own not in settings[:place]]
    return [(one, [run for own, run in zip(settings, runs, strict=True) if own == one]) for one in distinct]


def _seed(run: Run) -> tuple[Any, Any]:
    return run.settings.get("seed"), run.settings.get("data_seed")


def _name(members: Sequence[Run]) -> str:
    names = {run.name for run in members}
    settings = members[0].settings
    method = label_of(settings.get("credit_method") or settings.get("method", "run"))
    return one_line(str((len(names) == 1 and names.pop()) or method))


def _compared(run: Run) -> dict[str, Any]:
    """A run from before a setting existed is like one that leaves it alone."""
    own = {name: value for name, value in run.settings.items() if name not in _INCIDENTAL and value is not None}
    return _ADDED_SETTINGS | own | {"warm_start": run.warm_start}


def _runs_below(folder: Path) -> list[Path]:
    if (folder / PROGRESS_FILE).is_file() or any(folder.glob(f"{ROLLOUT_FOLDER}/*.parquet")):
        return [folder]
    below = (path for path in sorted(folder.glob("[!._]*")) if path.is_dir() and not path.is_symlink())
    below = (path for path in below if not path.name.startswith("checkpoint-"))
    return [run for path in below for run in _runs_below(path)]


def _read_run(folder: Path) -> Run:
    if (folder / PROGRESS_FILE).is_file():
        about, lines = read_progress(folder / PROGRESS_FILE)
    else:
        about, lines = _describe_by_checkpoint(folder), []
    lines = _with_early_failures(lines)
    rollouts = [line for line in lines if not line.get("evaluation")]
    # A run of release 792a64c has no such lines, and one that was resumed from there lacks the first.
    if rollouts[0]["rollouts"] > 1 if rollouts else (folder / ROLLOUT_FOLDER).is_dir():
        rollouts = _count_rollouts(folder)
    evaluations = [line for line in lines if line.get("evaluation")]
    return Run(
        folder=folder,
        name=about.get("run_name"),
        warm_start=about.get("warm_start"),
        settings=about.get("settings") or {},
        rollouts=rollouts,
        evaluations=evaluations,
        results=_results(folder / "results.json"),
        test_tasks=_results(folder / "before_training.json").get("tasks"),
    )


def _with_early_failures(lines: Sequence[Mapping[str, Any]]) -> list[Any]:
    """An environment that reports only wins has an unknown success until its first, which shows that it was 0."""
    first_known: dict[str | None, int] = {}
    for place, line in enumerate(lines):
        if "success_rate" in line:
            first_known.setdefault(line.get("evaluation"), place)
    return [
        {**line, "success_rate": 0.0} if place < first_known.get(line.get("evaluation"), 0) else line
        for place, line in enumerate(lines)
    ]


def _describe_by_checkpoint(folder: Path) -> dict[str, Any]:
    files = [*folder.glob(AGENT_FILE), *sorted(folder.glob(f"checkpoint-*/{AGENT_FILE}"))]
    if not files:
        return {"run_name": folder.name, "settings": {"folder": str(folder)}}
    saved = read_agent_file(files[0])
    return {"settings": saved.get("run", {}) | saved.get("settings", {})}


def _count_rollouts(folder: Path) -> list[dict[str, Any]]:
    if not (folder / ROLLOUT_FOLDER).is_dir():
        raise ValueError(f"{folder} has no record of its first rollout, so its environment steps cannot be counted.")
    lines: list[dict[str, Any]] = []
    steps = 0
    for path in data_files(folder):
        rows = read_parquet(path, ["step", "success"]).to_pylist()
        steps += len(rows)
        outcomes = [Outcome(row["success"], reward=None, score=None) for row in rows if row["step"] == 0]
        lines.append({"rollouts": len(lines) + 1, "environment_steps": steps, **outcome_metrics(outcomes)})
    return lines


def _results(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    figures = [f"{name}_{stage}" for name in _RECIPE_NAMES.values() for stage in ("before", "after")]
    try:
        results = {**json.loads(path.read_bytes())}
        if not results.get("held_out", True):
            return {}
        return results | {name: float(results[name]) for name in figures if results.get(name) is not None}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}).") from None

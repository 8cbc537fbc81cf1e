"""Finding and reading runs for `trl-agents report`, and grouping those that differ only in their seed."""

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

# Runs may differ in these settings and still be seeds of one experiment.
_IGNORED_SETTINGS = {
    "seed",
    "data_seed",
    "max_packed_tokens",
    "share_prefixes",
    "save_rollouts",
    "environment_workers",
    "environment_timeout",
    "overlap_environments",
}
_RECIPE_NAMES = {"success_rate": "success", "reward": "reward"}
# The defaults of settings that older runs did not record.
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
        rollouts: Each rollout's metrics, with the cumulative `environment_steps` and, if recorded, `seconds`.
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

        They come from a recipe's test, or else from the trainer's evaluations on one set of tasks.
        """
        if self._uses_recipe_results():
            after = self._recipe_figures("after") if self._recipe_is_current() else None
            return self._recipe_figures("before"), after
        return self._before_and_after(self._evaluation_name())

    @property
    def held_out_tasks(self) -> str | None:
        """An identifier of the tasks that `held_out` was measured on."""
        if "success_after" in self.results and not self._uses_recipe_results():
            return self._evaluation_name()
        return self.test_tasks or self._evaluation_name()

    def _uses_recipe_results(self) -> bool:
        if "success_after" not in self.results:
            return False
        _, after = self._before_and_after(self._evaluation_name())
        return self._recipe_is_current() or after is None

    def _recipe_is_current(self) -> bool:
        """Training may have gone on since results.json was written."""
        return self.results.get("rollouts") in (None, self.rollouts[-1]["rollouts"])

    def _recipe_figures(self, stage: str) -> dict[str, Any] | None:
        if f"success_{stage}" not in self.results:
            return None
        figures = {metric: self.results.get(f"{name}_{stage}") for metric, name in _RECIPE_NAMES.items()}
        figures["dropped_episodes"] = self.results.get(f"dropped_episodes_{stage}")
        return {name: value for name, value in figures.items() if value is not None}

    def _evaluation_name(self) -> str | None:
        """Choose a held-out evaluation, preferring one that was run both before and after training."""
        names = [line["evaluation"] for line in self.evaluations if not line["evaluation"].endswith(NOT_HELD_OUT)]
        return min(dict.fromkeys(names), key=lambda name: self._before_and_after(name).count(None), default=None)

    def _before_and_after(self, name: str | None) -> tuple[Mapping[str, Any] | None, Mapping[str, Any] | None]:
        lines = {line["rollouts"]: line for line in self.evaluations if line["evaluation"] == name}
        return lines.get(0), lines.get(self.rollouts[-1]["rollouts"])


def find_runs(paths: Iterable[str | Path]) -> list[Run]:
    """Each path is a run's folder, or a folder with runs somewhere below it."""
    folders: dict[Path, Path] = {}
    for given in paths:
        path = Path(given).expanduser()
        if not path.is_dir():
            raise FileNotFoundError(f"{path} is no folder. Name the `output_dir` of a run, or a folder of such.")
        found = _runs_below(path)
        if not found:
            raise FileNotFoundError(
                f"{path} holds no run: there is no {PROGRESS_FILE} and no {ROLLOUT_FOLDER}/ in it."
            )
        folders |= {folder.resolve(): folder for folder in found}
    if not folders:
        raise ValueError("Name at least one run.")
    runs = list(map(_read_run, folders.values()))
    unplayed = ", ".join(str(run.folder) for run in runs if not run.rollouts)
    if unplayed:
        if not any(run.rollouts for run in runs):
            raise ValueError(f"No rollout has been played in {unplayed}, so there is nothing to report.")
        logger.warning(printable(f"Left out, since no rollout has been played there: {unplayed}."))
    return [run for run in runs if run.rollouts]


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group runs with equal settings. A group's label is its `run_name` or method, and any settings that differ."""
    groups = []
    for settings, members in _group_by_settings(list(map(_compared_settings, runs)), runs):
        if len({run.held_out_tasks for run in members} - {None}) > 1:
            groups += _group_by_settings(
                [settings | {"held_out_tasks": run.held_out_tasks} for run in members], members
            )
        else:
            groups.append((settings, members))
    for _, members in groups:
        seeds = Counter(_seed(run) for run in members)
        seed, count = seeds.most_common(1)[0]
        if count > 1:
            duplicates = " and ".join(str(run.folder) for run in members if _seed(run) == seed)
            raise ValueError(
                f"{duplicates} have the same settings and seed, so they are not independent. Leave one out."
            )

    names = [_name(members) for _, members in groups]
    labelled: dict[str, list[Run]] = {}
    for name, (own, members) in zip(names, groups, strict=True):
        same_name = [other for other_name, (other, _) in zip(names, groups, strict=True) if other_name == name]
        keys = sorted({key for other in same_name for key in (*own, *other) if other.get(key) != own.get(key)})
        label = one_line(", ".join([name, *(f"{key}={own.get(key)}" for key in keys)]))
        # Settings that differ may still print alike.
        if label in labelled:
            label = f"{label} ({len(labelled) + 1})"
        labelled[label] = members
    return labelled


def one_line(text: str) -> str:
    """Return a user's text on one line, without control characters, which are unsafe in a terminal or an SVG."""
    line = " ".join(printable(text).split())
    return "".join(filter(str.isprintable, line))


def _group_by_settings(
    settings: Sequence[dict[str, Any]], runs: Sequence[Run]
) -> list[tuple[dict[str, Any], list[Run]]]:
    distinct = [own for place, own in enumerate(settings) if own not in settings[:place]]
    return [(one, [run for own, run in zip(settings, runs, strict=True) if own == one]) for one in distinct]


def _seed(run: Run) -> tuple[Any, Any]:
    return run.settings.get("seed"), run.settings.get("data_seed")


def _name(members: Sequence[Run]) -> str:
    names = {run.name for run in members}
    settings = members[0].settings
    method = label_of(settings.get("credit_method") or settings.get("method", "run"))
    shared_name = names.pop() if len(names) == 1 else None
    return one_line(str(shared_name or method))


def _compared_settings(run: Run) -> dict[str, Any]:
    """The settings that must be equal for two runs to be seeds of one experiment."""
    own = {name: value for name, value in run.settings.items() if name not in _IGNORED_SETTINGS and value is not None}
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
        about = _describe_by_checkpoint(folder)
        lines = []
    lines = _with_early_failures(lines)
    rollouts = [line for line in lines if not line.get("evaluation")]
    # A run that was stored before progress.jsonl existed has no lines, or lacks the first ones if it was resumed.
    lacks_first_lines = rollouts[0]["rollouts"] > 1 if rollouts else (folder / ROLLOUT_FOLDER).is_dir()
    if lacks_first_lines:
        rollouts = _count_rollouts(folder)
    evaluations = [line for line in lines if line.get("evaluation")]
    return Run(
        folder=folder,
        name=about.get("run_name"),
        warm_start=about.get("warm_start"),
        settings=about.get("settings") or {},
        rollouts=rollouts,
        evaluations=evaluations,
        results=_read_results(folder / "results.json"),
        test_tasks=_read_results(folder / "before_training.json").get("tasks"),
    )


def _with_early_failures(lines: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Fill in a success rate of 0 before the first known one, for environments that report only their wins."""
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


def _read_results(path: Path) -> dict[str, Any]:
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

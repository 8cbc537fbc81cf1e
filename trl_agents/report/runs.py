"""Runs as `trl-agents report` reads them, and which of them differ only in their seed."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from trl_agents.credit.lookup import label_of
from trl_agents.policy.settings import AGENT_FILE, ActingSettings, read_agent_file
from trl_agents.storage.format import ROLLOUT_FOLDER
from trl_agents.storage.progress import PROGRESS_FILE, read_progress
from trl_agents.storage.sources import data_files, read_parquet

logger = logging.getLogger(__name__)

# They change how fast a run goes or what it keeps, and not what it learns.
_INCIDENTAL = {
    *("seed", "data_seed", "max_packed_tokens", "share_prefixes", "save_rollouts"),
    *("environment_workers", "environment_timeout", "overlap_environments"),
}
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
        rollouts: For each, the `environment_steps` and any `seconds` up to its end, and its `success_rate`.
        results: The content of a recipe's `results.json`, if there is one.
    """

    folder: Path
    name: str | None
    warm_start: str | None
    settings: Mapping[str, Any]
    rollouts: Sequence[Mapping[str, Any]]
    evaluations: Sequence[Mapping[str, Any]]
    results: Mapping[str, Any]

    @property
    def held_out(self) -> tuple[float | None, float | None]:
        """Success before and after: a recipe's test, or else the trainer's first and last evaluation."""
        if "success_after" in self.results:
            return self.results.get("success_before"), self.results["success_after"]
        named = [line for line in self.evaluations if line["evaluation"] == self.evaluations[0]["evaluation"]]
        ends = 0, self.rollouts[-1]["rollouts"]
        before, after = ({line["rollouts"]: line["success_rate"] for line in named}.get(end) for end in ends)
        return before, after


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
        logger.warning(f"Left out, since no rollout has been played there: {unplayed}.")
    return [run for run in runs if run.rollouts]


def group_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs with equal settings, under their `run_name`, or else their method and the settings that set them apart."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[json.dumps([_compared(run), run.warm_start], sort_keys=True)].append(run)
    for members in groups.values():
        ((seed, count),) = Counter(_seed(run) for run in members).most_common(1)
        if count > 1:
            twins = " and ".join(str(run.folder) for run in members if _seed(run) == seed)
            raise ValueError(f"{twins} have the same settings and seed, so they are not independent. Leave one out.")

    names = [_name(members) for members in groups.values()]
    settings = [_compared(members[0]) | {"warm_start": members[0].warm_start} for members in groups.values()]
    labelled = {}
    for name, own, members in zip(names, settings, groups.values(), strict=True):
        namesakes = [other for other_name, other in zip(names, settings, strict=True) if other_name == name]
        keys = sorted({key for other in namesakes for key in (*own, *other) if other.get(key) != own.get(key)})
        labelled[", ".join([name, *(f"{key}={own.get(key)}" for key in keys)])] = members
    return labelled


def _seed(run: Run) -> tuple[Any, Any]:
    return run.settings.get("seed"), run.settings.get("data_seed")


def _name(members: Sequence[Run]) -> str:
    names, settings = {run.name for run in members}, members[0].settings
    method = label_of(settings.get("credit_method") or settings.get("method", "run"))
    return str((len(names) == 1 and names.pop()) or method)


def _compared(run: Run) -> dict[str, Any]:
    """A run from before a setting existed is like one that leaves it alone."""
    own = {name: value for name, value in run.settings.items() if name not in _INCIDENTAL and value is not None}
    return _ADDED_SETTINGS | own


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
    rollouts = [line for line in lines if not line.get("evaluation")]
    # A run of release 792a64c has no such lines, and one that was resumed from there lacks the first.
    if rollouts[0]["rollouts"] > 1 if rollouts else (folder / ROLLOUT_FOLDER).is_dir():
        rollouts = _count_rollouts(folder)
    evaluations = [line for line in lines if line.get("evaluation")]
    settings = about.get("settings") or {}
    return Run(
        folder, about.get("run_name"), about.get("warm_start"), settings, rollouts, evaluations, _results(folder)
    )


def _describe_by_checkpoint(folder: Path) -> dict[str, Any]:
    files = [*folder.glob(AGENT_FILE), *sorted(folder.glob(f"checkpoint-*/{AGENT_FILE}"))]
    if not files:
        return {"run_name": folder.name, "settings": {"folder": str(folder)}}
    saved = read_agent_file(files[0])
    return {"settings": saved.get("run", {}) | saved.get("settings", {})}


def _count_rollouts(folder: Path) -> list[dict[str, Any]]:
    if not (folder / ROLLOUT_FOLDER).is_dir():
        raise ValueError(f"{folder} has no record of its first rollout, so its environment steps cannot be counted.")
    lines, steps = list[dict[str, Any]](), 0
    for path in data_files(folder):
        table: pa.Table = read_parquet(path, ["step", "success"])
        steps += len(table)
        outcomes = [row["success"] for row in table.to_pylist() if row["step"] == 0]
        lines.append(
            {"rollouts": len(lines) + 1, "environment_steps": steps, "success_rate": sum(outcomes) / len(outcomes)}
        )
    return lines


def _results(folder: Path) -> dict[str, Any]:
    if not (path := folder / "results.json").is_file():
        return {}
    try:
        results = json.loads(path.read_bytes())
        return results | {
            name: float(results[name]) for name in ("success_before", "success_after") if name in results
        }
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}).") from None

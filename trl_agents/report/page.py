"""The page: its data, within a budget of bytes, inside one HTML file."""

import html
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import pyarrow as pa
import pyarrow.dataset as pds
import pyarrow.parquet as pq

from trl_agents._utils.checks import check_range
from trl_agents._utils.files import write_text
from trl_agents.credit.assign import settings_to_recompute
from trl_agents.credit.lookup import METHODS, SHADOW_PLUS
from trl_agents.credit.noise import Noise
from trl_agents.report.curves import episode_curves, headline_results, logged_curves
from trl_agents.report.groups import PROBABILITIES, group_data, methods_to_show
from trl_agents.report.selection import GroupSummary, by_priority, summarise_episodes, summarise_groups, wanted
from trl_agents.storage.rows import Rows, episodes_from_rows
from trl_agents.storage.sources import own_files, stored_credit_settings
from trl_agents.storage.tables import load_rollouts

_MOST_GROUPS = 400
_MOST_MISFITS = 8
# For the script, the style, the curves and the notes, and for each group's entry in the list.
_FRAME_BYTES, _ENTRY_BYTES = 200_000, 400
_SCRIPTS = ("dom.js", "weights.js", "curves.js", "paths.js", "details.js", "finding.js", "main.js")


@dataclass(frozen=True)
class Page:
    """A self-contained page. As the last value of a notebook's cell, it shows itself.

    Attributes:
        notes: What it leaves out.
    """

    html: str = field(repr=False)
    notes: Sequence[str]

    def save(self, path: str | Path) -> None:
        write_text(Path(path).expanduser(), self.html)

    def _repr_html_(self) -> str:
        # In a frame, neither the page nor the notebook can reach the other's styles or scripts.
        attributes = 'title="Credit" sandbox="allow-scripts" style="width: 100%; height: 900px; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html)}"></iframe>'


def view(
    path: str | Path,
    *,
    rollouts: Collection[int] | None = None,
    groups: Collection[int | str] | None = None,
    max_megabytes: float = 16,
    columns: Mapping[str, str] | None = None,
    split: str | None = None,
    **credit: Any,
) -> Page:
    """Make the page for a run, an evaluation or any log that `load_rollouts` reads.

    Args:
        path: A folder or a file.
        rollouts: Take the groups from these rollouts only.
        groups: Show these only, named by their `group` or their `task_id`.
        max_megabytes: Groups are left out to stay below this. The curves always cover all episodes.
        columns, split: As in `load_rollouts`.
        credit: Settings of `assign_credit`, in place of those that are stored with the rollouts.

    Returns:
        The page, with its `html` and `save(path)`.
    """
    check_range("max_megabytes", max_megabytes, low=0.25)
    if credit.get("method") == SHADOW_PLUS:
        raise ValueError(
            "The page computes credit group by group, and `shadow_plus` needs all earlier rollouts. Name no method to "
            "see the stored credit, which `trl-agents credit` can write."
        )
    stored = stored_credit_settings(path)
    wanted_method = credit.get("method") or stored.get("method", "shadow")
    # `shadow_plus`, and a method that only the file names, is shown as it was stored.
    is_computed = bool(credit.get("method")) or wanted_method in METHODS
    settings = settings_to_recompute(stored, credit if is_computed else credit | {"method": "shadow"})
    methods = methods_to_show(settings, stored.get("method"))
    main = next(one for one in methods if one.name == (settings.method if is_computed else wanted_method))
    steps = _open(path, columns, split)
    episodes = summarise_episodes(steps)
    summaries = summarise_groups(episodes)
    candidates = wanted(summaries, rollouts, [groups] if isinstance(groups, str | int) else groups)

    @cache
    def noise_of(rollout: int | None) -> Noise:
        if settings.state_matching == "exact":
            return Noise(())
        together = pds.field("group").isin([one.group for one in summaries if one.rollout == rollout])
        return Noise(episodes_from_rows(Rows(steps.to_table(filter=together).to_pylist()))[0])

    def describe(summary: GroupSummary) -> dict[str, Any]:
        rows = steps.to_table(filter=pds.field("group") == summary.group).to_pylist()
        return group_data(rows, methods, main, noise_of(summary.rollout))

    shown = _fit(candidates, describe, max_megabytes)

    kept = [summary for summary in summaries if summary in shown]
    notes = []
    if len(kept) < len(summaries):
        total = sum(summary.steps for summary in summaries)
        how = " They are spread over the run, and those whose rewards differ came first." * (
            len(kept) < len(candidates)
        )
        notes.append(
            f"This page has {len(kept):,} of {len(summaries):,} groups, and leaves out "
            f"{total - sum(summary.steps for summary in kept):,} of {total:,} steps.{how} The curves cover all of "
            "them. `--rollouts` and `--groups` pick others."
        )
    place = Path(path).expanduser().absolute()
    folder = place.parent if place.name == "rollouts" else place
    shown_first = {"shadow", "gigpo", "grpo", main.name, stored.get("method")}
    run = {
        "title": place.name,
        "totals": {"groups": len(summaries), "episodes": len(episodes), "steps": sum(e["steps"] for e in episodes)},
        "notes": notes,
        "curves": episode_curves(folder, episodes) + logged_curves(folder),
        "results": headline_results(folder, episodes),
        "methods": [
            (vars(one.settings) if one.settings else stored)
            | {"method": one.name, "label": one.label, "shown": one.name in shown_first, "options": None}
            for one in methods
        ],
        "storedMethod": stored.get("method") if not is_computed or settings.to_dict() == stored else None,
        "ricol": set(PROBABILITIES) <= set(steps.schema.names) and not stored,
        "groups": list(map(_entry, kept)),
    }
    blocks = {"run": _as_json(run), **{f"group-{number}": shown[one] for number, one in enumerate(kept)}}
    return Page(_assemble(place.name, blocks), notes)


def _open(path: str | Path, columns: Mapping[str, str] | None, split: str | None) -> pds.Dataset:
    """A run's own files stay on disk, since their prompts can be many times the size of memory."""
    if not (columns or split) and (paths := own_files(path)):
        return pds.dataset(paths, pa.unify_schemas(list(map(pq.read_schema, paths)), promote_options="permissive"))
    return pds.dataset(load_rollouts(path, columns=columns, split=split).data.table)


def _fit(
    candidates: Sequence[GroupSummary], describe: Callable[[GroupSummary], Any], megabytes: float
) -> dict[GroupSummary, str]:
    room, shown, misfits = megabytes * 1e6 - _FRAME_BYTES, {}, []
    for summary in by_priority(candidates):
        text = _as_json(describe(summary))
        if (size := len(text.encode()) + _ENTRY_BYTES) <= room:
            room, shown[summary] = room - size, text
        else:
            misfits.append(size)
        if len(shown) == _MOST_GROUPS or len(misfits) == _MOST_MISFITS:
            break
    if not shown:
        needed = (min(misfits) + _FRAME_BYTES) / 1e6
        raise ValueError(f"`max_megabytes` is {megabytes:g}, but a page with one group takes {needed:.1f}. Raise it.")
    return shown


def _entry(summary: GroupSummary) -> dict[str, Any]:
    return {
        "name": str(summary.group)[:80],
        "rollout": summary.rollout,
        "task": summary.task_id and summary.task_id[:120],
        "episodes": summary.episodes,
        "successes": summary.successes,
        "mixed": summary.rewards_differ,
    }


def _as_json(content: Any) -> str:
    # Without a "<", no text can end the script element that holds it, or open a comment in it.
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"), default=float).replace("<", "\\u003c")


def _assemble(title: str, blocks: Mapping[str, str]) -> str:
    def asset(name: str) -> str:
        return (files(__package__) / "viewer" / name).read_text(encoding="utf-8")

    return Template(asset("page.html")).substitute(
        title=html.escape(title),
        style=asset("page.css"),
        data="\n".join(
            f'<script type="application/json" id="{name}">{text}</script>' for name, text in blocks.items()
        ),
        script="\n".join(map(asset, _SCRIPTS)),
    )

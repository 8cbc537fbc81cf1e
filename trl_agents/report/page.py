"""The credit viewer: one HTML file that holds its script and as many groups as its size limit allows."""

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
from trl_agents._utils.hashing import checksum
from trl_agents.credit.assign import settings_to_recompute
from trl_agents.credit.lookup import METHODS, SHADOW_PLUS
from trl_agents.credit.noise import Noise
from trl_agents.report.curves import episode_curves, headline_results, logged_curves
from trl_agents.report.groups import PROBABILITIES, group_data
from trl_agents.report.methods import Method, methods_to_show
from trl_agents.report.selection import (
    GroupSummary,
    by_priority,
    requested_groups,
    summarise_episodes,
    summarise_groups,
)
from trl_agents.storage.rows import Rows, episodes_from_rows
from trl_agents.storage.sources import own_files, stored_credit_settings
from trl_agents.storage.tables import load_rollouts

_MAX_GROUPS = 400
# The page counts as full once this many groups did not fit.
_MAX_SKIPPED = 8
# Reserved for the script, the style, the curves and the notes.
_FRAME_BYTES = 200_000
# Reserved for each group's entry in the list of groups.
_ENTRY_BYTES = 400
_LONGEST_NAME = 80
_SCRIPTS = ("dom", "data", "weights", "search", "address", "curves", "paths", "details", "captions", "main")


@dataclass(frozen=True)
class Page:
    """A self-contained page. As the last value of a notebook's cell, it shows itself.

    Attributes:
        html: The whole file.
        notes: Sentences that say which groups were left out.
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
    steps = _open(path, columns, split)
    methods = methods_to_show(settings, stored.get("method"), steps.schema)
    main_name = settings.method if is_computed else wanted_method
    main = next(method for method in methods if method.name == main_name)
    episodes = summarise_episodes(steps)
    summaries = summarise_groups(episodes)
    candidates = requested_groups(summaries, rollouts, [groups] if isinstance(groups, str | int) else groups)

    @cache
    def noise_of(rollout: int | None) -> Noise:
        if settings.state_matching == "exact":
            return Noise(())
        without_pixels = [name for name in steps.schema.names if name not in ("images", "next_images")]
        in_rollout = pds.field("group").isin([one.group for one in summaries if one.rollout == rollout])
        rows = steps.to_table(without_pixels, filter=in_rollout).to_pylist()
        rollout_episodes, _ = episodes_from_rows(Rows(rows))
        return Noise(rollout_episodes)

    def group_json(summary: GroupSummary) -> str:
        rows = steps.to_table(filter=pds.field("group") == summary.group).to_pylist()
        return _as_json(group_data(rows, methods, main, noise_of(summary.rollout)))

    json_by_group = _groups_that_fit(candidates, group_json, max_megabytes)
    kept = [summary for summary in summaries if summary in json_by_group]
    notes = [_note_on_omissions(summaries, candidates, kept)] if len(kept) < len(summaries) else []

    source = Path(path).expanduser().absolute()
    folder = source.parent if source.name == "rollouts" else source
    shown_first = {"shadow", "gigpo", "grpo", main.name, stored.get("method")}
    run = {
        "title": source.name,
        "totals": {"groups": len(summaries), "episodes": len(episodes), "steps": sum(e["steps"] for e in episodes)},
        "notes": notes,
        "curves": episode_curves(folder, episodes) + logged_curves(folder),
        "results": headline_results(folder, episodes),
        "methods": [_method_entry(method, stored, shown_first) for method in methods],
        "storedMethod": stored.get("method") if not is_computed or settings.to_dict() == stored else None,
        "ricol": set(PROBABILITIES) <= set(steps.schema.names) and not stored,
        "groups": [_group_entry(summary) for summary in kept],
    }
    blocks = {"run": _as_json(run)}
    for number, summary in enumerate(kept):
        blocks[f"group-{number}"] = json_by_group[summary]
    return Page(_assemble(source.name, blocks), notes)


def _open(path: str | Path, columns: Mapping[str, str] | None, split: str | None) -> pds.Dataset:
    """A run's own files stay on disk, since their prompts can be many times the size of memory."""
    paths = [] if columns or split else own_files(path)
    if not paths:
        return pds.dataset(load_rollouts(path, columns=columns, split=split).data.table)
    schema = pa.unify_schemas([pq.read_schema(file) for file in paths], promote_options="permissive")
    return pds.dataset(paths, schema)


def _groups_that_fit(
    candidates: Sequence[GroupSummary], group_json: Callable[[GroupSummary], str], megabytes: float
) -> dict[GroupSummary, str]:
    """Return the JSON of as many groups as fit, taken in order of priority."""
    budget = megabytes * 1e6 - _FRAME_BYTES
    used = 0
    kept: dict[GroupSummary, str] = {}
    skipped_sizes = []
    is_short_of_room = False
    for summary in by_priority(candidates):
        # A small group with equal rewards must not take the place of a larger one whose rewards differ.
        if is_short_of_room and not summary.rewards_differ:
            break
        text = group_json(summary)
        size = len(text.encode()) + _ENTRY_BYTES
        if used + size <= budget:
            kept[summary] = text
            used += size
        else:
            skipped_sizes.append(size)
            is_short_of_room |= summary.rewards_differ and size <= budget
        if len(kept) == _MAX_GROUPS or len(skipped_sizes) == _MAX_SKIPPED:
            break
    if not kept:
        needed = (min(skipped_sizes) + _FRAME_BYTES) / 1e6
        raise ValueError(f"`max_megabytes` is {megabytes:g}, but a page with one group takes {needed:.1f}. Raise it.")
    return kept


def _note_on_omissions(
    summaries: Sequence[GroupSummary], candidates: Sequence[GroupSummary], kept: Sequence[GroupSummary]
) -> str:
    total_steps = sum(summary.steps for summary in summaries)
    omitted_steps = total_steps - sum(summary.steps for summary in kept)
    note = (
        f"This page has {len(kept):,} of {len(summaries):,} groups, and leaves out {omitted_steps:,} of "
        f"{total_steps:,} steps."
    )
    differing = sum(summary.rewards_differ for summary in candidates)
    if differing and len(kept) < len(candidates):
        differing_kept = sum(summary.rewards_differ for summary in kept)
        among = " among those asked for" if len(candidates) < len(summaries) else ""
        note += f" Groups whose rewards differ came first: it has {differing_kept:,} of the {differing:,}{among}."
    return f"{note} The curves cover all groups. `--rollouts` and `--groups` pick others."


def _method_entry(method: Method, stored: Mapping[str, Any], shown_first: Collection[str | None]) -> dict[str, Any]:
    # The stored settings are those of the first objective, whose columns have no prefix.
    stored_settings = {} if method.column_prefix else stored
    return {
        **(vars(method.settings) if method.settings else stored_settings),
        "method": method.name,
        "label": method.label,
        "shown": method.name in shown_first or method.settings is None,
        "isStored": method.settings is None,
        "hasTerms": method.has_terms,
        # The options of a user's method may be secret.
        "options": None,
    }


def _group_entry(summary: GroupSummary) -> dict[str, Any]:
    name = str(summary.group)
    if len(name) > _LONGEST_NAME:
        # A link finds its group by name, so shortened names must stay distinct.
        name = f"{name[: _LONGEST_NAME - 10]}… {checksum([name])[:8]}"
    return {
        "name": name,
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

    data = [f'<script type="application/json" id="{name}">{text}</script>' for name, text in blocks.items()]
    return Template(asset("page.html")).substitute(
        title=html.escape(title),
        style=asset("page.css"),
        data="\n".join(data),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS),
    )

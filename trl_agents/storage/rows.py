"""Rows in the rollout format, checked and turned back into episodes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from trl_agents._utils.checks import check_version
from trl_agents._utils.texts import task_name
from trl_agents.episodes import (
    NO_PARENT,
    Decision,
    EncodedImage,
    Ending,
    Episode,
    Images,
    Step,
    Tools,
    terminal_ending,
)
from trl_agents.storage.format import FORMAT_VERSION
from trl_agents.storage.image_columns import images_of_row
from trl_agents.storage.message_columns import MessageReader

Row = Mapping[str, Any]

_REQUIRED = object()


@dataclass(frozen=True)
class Rows:
    """Rows with their locations, for error messages. `are_padded` means that Arrow added nulls (`chats.padding`)."""

    rows: Sequence[Row]
    places: Sequence[str] = ()
    are_padded: bool = False

    def place(self, number: int) -> str:
        return self.places[number] if self.places else f"Row {number}"

    def read(self, number: int, column: str, default: Any = _REQUIRED) -> Any:
        """Return a value converted to its column's type. Numbers and booleans may have been saved as text."""
        row = self.rows[number]
        value = row.get(column)
        if default is not _REQUIRED and is_absent(value):
            return default
        if column not in row:
            raise ValueError(f"{self.place(number)} has no column `{column}`. It has: {', '.join(map(str, row))}.")
        convert = COLUMN_TYPES[column]
        try:
            return convert(value)
        except (TypeError, ValueError, KeyError, OverflowError):
            raise ValueError(
                f"{self.place(number)}: `{column}` is {value!r:.80}, but must be {_EXPECTED[convert]}."
            ) from None


def is_absent(value: Any) -> bool:
    # pandas writes NaN for an absent value.
    return value is None or (isinstance(value, float) and math.isnan(value))


def episodes_from_rows(rows: Rows, whole: bool = False) -> tuple[list[Episode], list[int]]:
    """Rebuild episodes from rows in any order. Also returns the row number of each step, episode after episode.

    Args:
        whole: Also read the task, the replies and the outcome, and not just the transitions.
    """
    episodes = []
    order = []
    images = [images_of_row(row, rows.place(number)) for number, row in enumerate(rows.rows)] if whole else []
    known = {image.id: image for some in images for image in some}
    for (group, index), numbers in rows_by_episode(rows).items():
        steps = tuple(_step(rows, number, known) for number in numbers)
        for number, step in zip(numbers[:-1], steps, strict=False):
            if step.terminated or step.truncated:
                raise ValueError(
                    f"{rows.place(number)} ends episode {index!r} in group {group!r}, but more steps follow."
                )
        episode = Episode(
            group,
            index,
            steps,
            reward_known=rows.read(numbers[-1], "reward_known", default=True),
            imputed_reward=rows.read(numbers[-1], "imputed_reward", default=0.0),
        )
        if whole:
            own = [*(image for number in numbers for image in images[number]), *steps[-1].next_images]
            episode = _with_details(episode, rows, numbers, tuple(dict.fromkeys(own)))
        episodes.append(episode)
        order += numbers
    return episodes, order


def _with_details(episode: Episode, rows: Rows, numbers: Sequence[int], images: Images) -> Episode:
    steps = _detailed_steps(episode, rows, numbers, images)
    first = partial(rows.read, numbers[0])
    last = partial(rows.read, numbers[-1])
    success = last("success", None)
    ending = last("ending", None)
    if ending not in get_args(Ending):
        outcome = terminal_ending(success) if episode.steps[-1].terminated else "truncated"
        ending = None if success is None else outcome
    return replace(
        episode,
        steps=tuple(steps),
        **{name: first(name, "") for name in ("task_id", "goal", "rules")},
        task=_task(rows, numbers[0]),
        tools=steps[0].tools,
        rewards=_json_or_empty(dict, rows.rows[numbers[0]].get("judgements")),
        success=success,
        score=last("score", None),
        ending=ending,
        goal_images=tuple(image for image in images if image.mark in first("goal", "")),
    )


def _detailed_steps(episode: Episode, rows: Rows, numbers: Sequence[int], images: Images) -> list[Step]:
    reader = MessageReader(images)
    steps: list[Step] = []
    tools: Tools = ()
    for step, number in zip(episode.steps, numbers, strict=True):
        read = partial(rows.read, number)
        row = rows.rows[number]
        if not is_absent(row.get("tools")):
            tools = tuple(one for one in _json_or_empty(list, row["tools"]) if isinstance(one, Mapping))
        decision = replace(
            step.decision,
            prompt=read("prompt", ""),
            completion=read("completion", ""),
            remark=_text(row.get("remark")),
            prompt_shortened=read("prompt_shortened", False),
            random=read("random_action", False),
        )
        step = replace(
            step,
            decision=decision,
            privileged=read("privileged", None),
            expert_action=read("expert_action", None) or None,
            free_form=read("free_form", False),
            rules=read("rules", "") or (steps[-1].rules if steps else ""),
            tools=tools,
        )
        try:
            step = reader.with_messages(step, row)
        except ValueError as error:
            raise ValueError(f"{rows.place(number)}: {error}") from None
        if steps and step.messages:
            steps[-1] = replace(steps[-1], next_messages=step.messages)
        steps.append(step)
    return steps


def _task(rows: Rows, number: int) -> dict[str, Any]:
    text = rows.read(number, "task_row", "{}")
    try:
        return {**json.loads(text)}
    except (TypeError, ValueError):
        raise ValueError(f"{rows.place(number)}: `task_row` is {text!r:.80}, but must be a JSON object.") from None


def _json_or_empty(kind: type, value: Any) -> Any:
    """Return the value, which may be JSON text, as a list or a dict.

    A value of another type gives an empty one, since another framework may use the column's name.
    """
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, kind) else kind()


def rows_by_episode(rows: Rows) -> dict[tuple[Any, Any], list[int]]:
    """Return the row numbers of each (group, episode), in step order."""
    found: dict[tuple[Any, Any], dict[int, int]] = defaultdict(dict)
    for number in range(len(rows.rows)):
        check_version(rows.place(number), rows.read(number, "format_version", default=0), FORMAT_VERSION)
        group, index, t = (rows.read(number, column) for column in ("group", "episode", "step"))
        first = found[group, index].setdefault(t, number)
        if first != number:
            raise ValueError(
                f"{rows.place(number)} is step {t} of episode {index!r} in group {group!r}, as was an earlier one "
                f"({rows.place(first)}). If the rows come from several runs, give each its own `group` values."
            )
    for (group, index), numbers in found.items():
        for expected, t in enumerate(sorted(numbers)):
            if t != expected:
                raise ValueError(
                    f"{rows.place(numbers[t])} is step {t} of episode {index!r} in group {group!r}, which has no step "
                    f"{expected} before it. Steps count from 0, without gaps."
                )
    return {key: [numbers[t] for t in range(len(numbers))] for key, numbers in found.items()}


def _step(rows: Rows, number: int, known: Mapping[str, EncodedImage]) -> Step:
    """Build a step from a row. Credit compares only image ids, so images that are not `known` are not loaded."""
    row = rows.rows[number]

    def images(column: str) -> Images:
        return tuple(known.get(one) or EncodedImage(one) for one in rows.read(number, column, default=()))

    if "observation" in row and is_absent(row["observation"]):
        raise ValueError(f"{rows.place(number)}: `observation` is null, but must be text.")
    actions = rows.read(number, "actions")
    key = rows.read(number, "state_key", default=None) or None
    next_key = rows.read(number, "next_state_key", default=None) or None
    seen_next = next_key is not None if key is not None else not is_absent(row.get("next_observation"))
    return Step(
        observation=rows.read(number, "observation"),
        actions=actions,
        decision=Decision(rows.read(number, "action"), rows.read(number, "well_formed", default=True)),
        reward=rows.read(number, "reward"),
        terminated=rows.read(number, "terminated"),
        truncated=rows.read(number, "truncated"),
        next_observation=rows.read(number, "next_observation"),
        next_actions=rows.read(number, "next_actions"),
        state_key=key,
        next_state_key=next_key,
        environment_reward=rows.read(number, "environment_reward", default=None),
        next_known=seen_next and not (actions and is_absent(row.get("next_actions"))),
        parent=_parent(rows, number),
        images=images("image_ids"),
        next_images=images("next_image_ids"),
    )


def _parent(rows: Rows, number: int) -> int | None:
    parent = rows.read(number, "parent_step", default=None)
    if parent is not None and not NO_PARENT <= parent < rows.read(number, "step"):
        raise ValueError(f"{rows.place(number)}: `parent_step` is {parent}, but must be an earlier `step`, or -1.")
    return parent


def _label(value: Any) -> int | str:
    return value if isinstance(value, str) else _whole(value)


def _text(value: Any) -> str:
    if isinstance(value, Mapping | list):
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)
    return "" if is_absent(value) else str(value)


def _name(value: Any) -> str:
    return task_name(value) if isinstance(value, float) and not is_absent(value) else _text(value)


def _texts(value: Any) -> tuple[str, ...]:
    if isinstance(value, str | Mapping):
        raise TypeError
    return () if is_absent(value) else tuple(map(str, value))


def _finite(value: Any) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if not _finite(value).is_integer():
        raise ValueError
    return int(float(value)) if isinstance(value, str) else int(value)


def _flag(value: Any) -> bool:
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}[str(value).strip().lower()]


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(_finite, _texts(value)))


_EXPECTED: dict[Callable[[Any], Any], str] = {
    _label: "text or a whole number",
    _text: "text",
    _name: "text",
    _texts: "a list of strings",
    _finite: "a finite number",
    _numbers: "a list of numbers",
    _whole: "a whole number",
    _flag: "true or false",
}
_COLUMNS: dict[Callable[[Any], Any], str] = {
    _label: "group episode",
    _name: "task_id",
    _whole: "step parent_step rollout format_version",
    _text: "observation action next_observation state_key next_state_key goal prompt completion feedback "
    "ending expert_action reflection rules privileged task_row",
    _texts: "actions next_actions image_ids next_image_ids",
    _finite: "reward score environment_reward imputed_reward",
    _numbers: "action_probs feedback_probs target",
    _flag: "terminated truncated well_formed success free_form random_action prompt_shortened reward_known",
}
# The columns that credit or the viewer reads.
COLUMN_TYPES = {name: convert for convert, names in _COLUMNS.items() for name in names.split()}
TEXT_COLUMNS = [*_COLUMNS[_text].split(), "task_id"]

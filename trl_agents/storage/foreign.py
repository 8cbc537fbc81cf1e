"""Converts another framework's log to the rollout format by renaming, typing and deriving columns."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from trl_agents._utils.checks import check_choice, check_version
from trl_agents._utils.hashing import checksum
from trl_agents._utils.messages import WEIGHT_KEYS, as_json, has_broken_call
from trl_agents.storage.chats.messages import parsed
from trl_agents.storage.chats.shapes import LoggedChat, chats_in, episodes_in
from trl_agents.storage.chats.steps import steps_of_chat
from trl_agents.storage.format import CREDIT_COLUMNS, FORMAT_VERSION
from trl_agents.storage.image_columns import logged_images
from trl_agents.storage.rows import (
    COLUMN_TYPES,
    TEXT_COLUMNS,
    Row,
    Rows,
    episodes_from_rows,
    is_absent,
    rows_by_episode,
)

logger = logging.getLogger(__name__)

_NEEDED = ("group", "episode", "observation", "action", "reward")
_FROM_NEXT_ROW = {"next_observation": "observation", "next_actions": "actions", "next_state_key": "state_key"}
_FROM_NEXT_ROW |= {"next_image_ids": "image_ids"}
# These columns are only displayed and never identify a step. Other frameworks may use their names differently.
_DISPLAY_ONLY = {"rollout", "score", "success", "free_form", "action_probs", "feedback_probs", "target"}
_DISPLAY_ONLY |= {"random_action", "prompt_shortened", "environment_reward"}
_NAMES_OF_TASKS = ("task_id", "item_id", "example_id")
_NO_REWARD = (
    "Chats without a `reward` get 0, or no credit if other chats have one. Name the column if there is one, as in "
    "`--column reward=score`."
)
_NO_REPLY = "A chat in which no message is the assistant's has no step, and is left out."


def standardise(logged: Rows, columns: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return one validated row per step, in the log's order, keeping all other columns.

    Args:
        columns: Maps the rollout format's names to the log's. `a.b` is the field `b` of the column `a`.
            "steps" and "messages" name the list that holds an episode.
    """
    flat = _one_row_per_step(logged, columns)
    columns = {ours: theirs for ours, theirs in columns.items() if ours not in ("steps", "messages")}
    for ours, theirs in columns.items():
        check_choice("columns", ours, COLUMN_TYPES)
        if not any(_look_up(row, theirs) is not None for row in flat.rows):
            raise ValueError(f"{flat.place(0)} has no column `{theirs}`. It has: {', '.join(flat.rows[0])}.")
    rows = [_renamed(row, columns) for row in flat.rows]
    if "task_row" in rows[0] and "format_version" not in rows[0] and "task_row" not in columns:
        rows = [{f"original_{name}" if name == "task_row" else name: v for name, v in row.items()} for row in rows]
    steps = Rows(rows, flat.places)
    check_version(steps.place(0), steps.read(0, "format_version", 0), FORMAT_VERSION)
    present = {name for row in rows for name in row}
    missing = [name for name in _NEEDED if name not in present]
    if missing:
        raise ValueError(
            f"{steps.place(0)} has no column `{missing[0]}`. It has: {', '.join(rows[0])}. Say which one it is, as in "
            f'`--column {missing[0]}=NAME` or `columns={{"{missing[0]}": NAME}}`.'
        )

    for number, row in enumerate(rows):
        row |= logged_images(row, steps.place(number))
    _keep_originals(rows)
    _set_types(steps, rows)
    _check_rollouts(steps, rows, "step" in present)
    _number_steps(steps, rows, "step" in present)
    for numbers in rows_by_episode(steps).values():
        _derive([rows[number] for number in numbers], present)
    if "terminated" not in present:
        logger.warning(
            "There is no column `terminated`, so every episode is taken as cut off, and only its last reward can tell "
            "its last state from another. Name the column if there is one, as in `--column terminated=done`."
        )
    episodes_from_rows(steps)
    return rows


def _one_row_per_step(logged: Rows, columns: Mapping[str, str]) -> Rows:
    """Expand episodes into steps. A row is an episode if it has a list of steps, or a chat and no action."""
    rows = []
    places = []
    unjudged = []
    # The places of the rows that each warning is about.
    warnings: dict[str, list[str]] = defaultdict(list)
    for number, (place, row) in enumerate(_placed_rows(logged)):
        remarks: set[str] = set()
        try:
            episode = _episode_in(row, columns, remarks, logged.are_padded)
        except ValueError as error:
            raise ValueError(f"{place}, {error}") from None
        for remark in remarks:
            warnings[remark].append(place)
        if episode is None:
            rows.append(_generation(row, number, columns) or dict(row))
            places.append(place)
        else:
            steps = _steps_of({"episode": number, **episode}, columns)
            rows += steps
            if _NO_REWARD in remarks:
                unjudged += steps
            places += [f"{place}, step {t}" for t in range(len(steps))]
    if not rows:
        cause = " No message is the assistant's." if _NO_REPLY in warnings else ""
        raise ValueError(f"{logged.place(0)} has no steps, and nor has any other row.{cause}")
    if len(unjudged) < len(rows):
        for row in unjudged:
            row["reward_known"] = False
    for warning, found in sorted(warnings.items()):
        logger.warning(f"{warning} ({found[0]}" + (f", and {len(found) - 1:,} more)" if found[1:] else ")"))
    return Rows(rows, places)


def _placed_rows(logged: Rows) -> Iterator[tuple[str, Row]]:
    for number, row in enumerate(logged.rows):
        place = logged.place(number)
        try:
            episodes = episodes_in(row)
        except ValueError as error:
            raise ValueError(f"{place}, {error}") from None
        if episodes is None:
            yield place, row
        for count, episode in enumerate(episodes or ()):
            yield f"{place}, episode {count}", episode


def _generation(row: Row, number: int, columns: Mapping[str, str]) -> dict[str, Any] | None:
    """Convert a line of verl's dump, or return None. Such a line is a whole episode, and its `step` counts updates."""
    if not row.keys() >= {"input", "output", "score", "step"} or "episode" in row or "episode" in columns:
        return None
    defaults = {
        "group": checksum([as_json([row["step"], row["input"]])]),
        "observation": row["input"],
        "action": row["output"],
        "reward": row["score"],
        "terminated": True,
    }
    lacking = {name: value for name, value in defaults.items() if name not in columns}
    return lacking | dict(row) | {"rollout": row["step"], "episode": number, "step": 0}


def _episode_in(row: Row, columns: Mapping[str, str], remarks: set[str], is_padded: bool) -> dict[str, Any] | None:
    """Return the row with its episode as `steps`, or None for a single step. Warnings are added to `remarks`."""
    inner = [f"{name}.steps" for name, value in row.items() if isinstance(value, Mapping)]
    is_a_step = _look_up(row, columns.get("action", "action")) is not None
    if "steps" in columns:
        candidates = [columns["steps"]]
    elif is_a_step:
        candidates = ["steps"]
    else:
        candidates = ["steps", *inner]
    for name in candidates:
        steps = _look_up(row, name)
        if isinstance(steps, list) and all(isinstance(step, dict) for step in steps):
            return _without(row, name) | {"steps": steps}
    if "steps" in columns:
        raise ValueError(f"`{columns['steps']}` is no list of steps. The columns are: {', '.join(row)}.")
    if "messages" in columns:
        row = _with_chat_column(row, columns["messages"])
    elif is_a_step or columns.get("action", "action") in row:
        return None
    chats = chats_in(row, is_padded)
    if not chats:
        return None
    steps = []
    for chat in chats:
        remarks.update(_warnings_for(chat))
        steps += steps_of_chat(chat.messages, chat.tools, first_step=len(steps))
    if not steps:
        remarks.add(_NO_REPLY)
        return {"steps": []}
    # In a row that holds a whole chat, `step` is the training step.
    others = {"original_step" if name == "step" else name: value for name, value in chats[0].columns.items()}
    return _with_defaults(others, steps[0], columns, remarks) | {"steps": steps}


def _with_chat_column(row: Row, name: str) -> Row:
    """Return the row with the column `name` as its chat. A `completion` still follows its `prompt`."""
    chat = parsed(_look_up(row, name))
    if not isinstance(chat, list):
        raise ValueError(f"`{name}` is no list of messages. The columns are: {', '.join(row)}.")
    if name == "completion" and row.get("prompt") is not None:
        return {key: value for key, value in row.items() if key != "messages"}
    return _without(row, name) | {"messages": chat}


def _warnings_for(chat: LoggedChat) -> Iterator[str]:
    for message in chat.messages:
        if has_broken_call(message):
            yield "A call's `arguments` are no JSON object. They are kept as they are, and its step is malformed."
        for key in WEIGHT_KEYS:
            if message["role"] == "assistant" and message.get(key, 1) not in (0, 1):
                yield f"A reply's `{key}` is neither 0 nor 1. It is kept, but imitation takes it for 1."


def _with_defaults(chat: dict[str, Any], first: Row, columns: Mapping[str, str], remarks: set[str]) -> dict[str, Any]:
    """Fill in a chat's missing columns. By default it has terminated, and chats that begin alike share a group."""
    task = next((chat[name] for name in _NAMES_OF_TASKS if not is_absent(chat.get(name))), None)
    group = checksum([first["rules"], first["observation"]]) if task is None else task
    defaults = {"group": group, "reward": 0.0, "terminated": not _look_up(chat, columns.get("truncated", "truncated"))}
    lacking = {name: value for name, value in defaults.items() if name not in columns and is_absent(chat.get(name))}
    if "reward" in lacking:
        remarks.add(_NO_REWARD)
    return chat | lacking


def _without(row: Row, name: str) -> dict[str, Any]:
    outer, _, inner = name.partition(".")
    if name in row:
        return {key: value for key, value in row.items() if key != name}
    return {**row, outer: _without(row[outer], inner)}


def _steps_of(episode: dict[str, Any], columns: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return an episode's steps, each with the episode's other values.

    A reward or an ending that no step has goes to the last step.

    If the steps have rewards too, those are used, and the episode's is kept as `episode_reward`.
    """
    steps = episode.pop("steps")
    rows = [episode | step for step in steps]
    for name, before_the_end in (("reward", 0.0), ("terminated", False), ("truncated", False)):
        name = columns.get(name, name)
        value = _look_up(episode, name)
        if value is not None:
            of_steps = [_look_up(step, name) for step in steps]
            if not any(of_steps):
                of_steps = [before_the_end] * (len(steps) - 1) + [value]
            elif before_the_end is not False:
                for row in rows:
                    row[f"episode_{name}"] = value
            for row, found in zip(rows, of_steps, strict=False):
                row[name] = found
    return rows


def _look_up(row: Any, name: str) -> Any:
    if not isinstance(row, Mapping):
        return None
    outer, dot, inner = name.partition(".")
    return _look_up(row.get(outer), inner) if dot and name not in row else row.get(name)


def _renamed(row: Row, columns: Mapping[str, str]) -> dict[str, Any]:
    """Rename a row's columns. A column that would be overwritten is kept as `original_<name>`."""
    moved = {theirs for theirs in columns.values() if theirs not in COLUMN_TYPES or theirs in columns}
    kept = {f"original_{name}" if name in columns else name: v for name, v in row.items() if name not in moved}
    return kept | {ours: _look_up(row, theirs) for ours, theirs in columns.items()}


def _keep_originals(rows: list[dict[str, Any]]) -> None:
    """Copy columns that will be replaced to `original_<name>`: another framework's credit, and non-text values."""
    first = rows[0]
    replaced = [] if "format_version" in first else [name for name in CREDIT_COLUMNS if any(name in r for r in rows)]
    for name in TEXT_COLUMNS:
        values = (row.get(name) for row in rows)
        if not all(isinstance(value, str) or is_absent(value) for value in values):
            replaced.append(name)
    for name in replaced:
        if f"original_{name}" not in first:
            for row in rows:
                row[f"original_{name}"] = row.get(name)


def _check_rollouts(steps: Rows, rows: list[dict[str, Any]], numbered: bool) -> None:
    """Check for episodes and groups that span rollouts. A log may reuse a task's name as `group` in each one."""
    of_episodes: dict[Any, Any] = {}
    of_groups: dict[Any, Any] = {}
    fix = "If a `rollout` is an iteration of training, give each its own `group` values."
    for number, row in enumerate(rows):
        rollout = row.get("rollout")
        group = row.get("group")
        if of_episodes.setdefault((group, row.get("episode")), rollout) != rollout and not numbered:
            raise ValueError(f"{steps.place(number)} goes on with an episode of another `rollout`. {fix}")
        of_groups.setdefault(group, set()).add(rollout)
    mixed = [group for group, rollouts in of_groups.items() if len(rollouts) > 1]
    if mixed:
        logger.warning(f"The group {mixed[0]!r} has episodes of several rollouts, which are compared. {fix}")


def _set_types(steps: Rows, rows: list[dict[str, Any]]) -> None:
    for name in COLUMN_TYPES:
        having = [number for number, row in enumerate(rows) if name in row]
        try:
            values = [None if is_absent(rows[n][name]) else steps.read(n, name) for n in having]
        except ValueError:
            if name not in _DISPLAY_ONLY:
                raise
            for number in having:
                rows[number][f"original_{name}"] = rows[number].pop(name)
            continue
        # One column cannot hold both 1 and "1", and they name the same thing.
        as_text = name in ("group", "episode") and any(isinstance(value, str) for value in values)
        for number, value in zip(having, values, strict=True):
            rows[number][name] = str(value) if as_text and value is not None else value


def _number_steps(steps: Rows, rows: list[dict[str, Any]], numbered: bool) -> None:
    """Number each episode's steps from 0. Unnumbered steps follow the row order, and some logs count from 1."""
    episodes = [(steps.read(number, "group"), steps.read(number, "episode")) for number in range(len(rows))]
    if not numbered:
        counts: Counter[Any] = Counter()
        for row, episode in zip(rows, episodes, strict=True):
            row["step"] = counts[episode]
            counts[episode] += 1
        return
    numbers = defaultdict(list)
    for number, episode in enumerate(episodes):
        numbers[episode].append(steps.read(number, "step"))
    if all(min(found) == 1 for found in numbers.values()):
        logger.warning("Every episode starts at step 1, so the steps are taken to count from 1, and are renumbered.")
        for row in rows:
            row["step"] -= 1


def _derive(episode: list[dict[str, Any]], present: set[str]) -> None:
    for row in episode:
        if "actions" not in present:
            row["actions"] = ()
        if row.get("terminated") is None:
            row["terminated"] = False
        if row.get("truncated") is None:
            row["truncated"] = row is episode[-1] and not row["terminated"]
    for row, following in zip(episode, [*episode[1:], {}], strict=True):
        for name, source in _FROM_NEXT_ROW.items():
            if row.get(name) is None and (source in row or source in following):
                row[name] = following.get(source)
        row.setdefault("next_observation", None)

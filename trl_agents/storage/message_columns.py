"""The messages of an episode's steps as columns, whose size grows only with what each step adds.

`prompt_messages` is a JSON list. An entry is a message, or `[step, start, stop]`, which stands for that slice of an
earlier step's prompt messages and reply. So a history that grows, is trimmed or is rewritten costs what is new in it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from trl_agents._utils.images import with_images
from trl_agents._utils.messages import as_json
from trl_agents.episodes import Chat, ChatSource, Images, Messages, Step, Tools

MESSAGE_COLUMNS = (
    "prompt_source",
    "prompt_messages",
    "prompt_tools",
    "completion_message",
    "observation_messages",
    "next_observation_messages",
)
# A repeated message may be in many places, and the history goes on from one of the first few.
_PLACES_TRIED = 16


def message_columns(steps: Sequence[Step]) -> Iterator[dict[str, str | None]]:
    """Yield each step's message columns.

    `prompt_tools` is null unless it changed, and only the last step has `next_observation_messages`.
    """
    earlier = _EarlierChats()
    tools: Tools = ()
    for number, step in enumerate(steps):
        chat = step.decision.chat
        columns: dict[str, str | None] = dict.fromkeys(MESSAGE_COLUMNS)
        if chat:
            columns["prompt_source"] = chat.source
            columns["prompt_messages"] = messages_json(earlier.abridged(chat.messages))
            columns["prompt_tools"] = None if chat.tools == tools else as_json(chat.tools)
            tools = chat.tools
            earlier.add(number, (*chat.messages, step.decision.completion_message))
        if step.decision.message:
            columns["completion_message"] = as_json(step.decision.message)
        if step.messages:
            columns["observation_messages"] = messages_json(step.messages)
        if step.next_messages and number == len(steps) - 1:
            columns["next_observation_messages"] = messages_json(step.next_messages)
        yield columns


def messages_json(entries: Sequence[Any]) -> str:
    """Serialize messages without their images, which have their own columns. Image marks stay in the content."""
    return as_json([_without_images(entry) if "images" in entry else entry for entry in entries])


def _without_images(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "images"}


class _EarlierChats:
    """The chats of an episode's steps so far, and where each message was last seen."""

    def __init__(self) -> None:
        self._chats: dict[int, Messages] = {}
        self._places: dict[tuple[str, str], tuple[int, list[int]]] = {}

    def add(self, number: int, messages: Messages) -> None:
        self._chats[number] = messages
        places: dict[tuple[str, str], list[int]] = {}
        for place, message in enumerate(messages):
            places.setdefault(_key(message), []).append(place)
        for key, found in places.items():
            self._places[key] = (number, found[:_PLACES_TRIED])

    def abridged(self, messages: Messages) -> list[Any]:
        entries: list[Any] = []
        place = 0
        while place < len(messages):
            number, starts = self._places.get(_key(messages[place]), (0, []))
            matches = [(_shared_length(messages, place, self._chats[number], start), start) for start in starts]
            length, start = max(matches, default=(0, 0))
            entries.append([number, start, start + length] if length else messages[place])
            place += max(length, 1)
        return entries


def _key(message: Mapping[str, Any]) -> tuple[str, str]:
    calls = message.get("tool_calls")
    return message["role"], repr([message["content"], calls]) if calls else message["content"]


def _shared_length(messages: Messages, place: int, earlier: Messages, start: int) -> int:
    length = 0
    while place + length < len(messages) and start + length < len(earlier):
        one = messages[place + length]
        other = earlier[start + length]
        # Equal dicts may differ in the order of a call's arguments, or have 1 for true.
        if one is not other and (one != other or ("tool_calls" in one and repr(one) != repr(other))):
            break
        length += 1
    return length


class MessageReader:
    """Restores the messages of one episode's steps, in order, with the `images` that they refer to."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._chats: list[Messages] = []
        self._tools: Tools = ()

    def with_messages(self, step: Step, row: Mapping[str, Any]) -> Step:
        """Return the step with the row's messages. Raise a `ValueError` that names any damaged column."""
        is_recorded = row.get("prompt_source") in get_args(ChatSource)
        # Another framework may use these names for something else.
        if not is_recorded and row.get("format_version") is None:
            self._chats.append(())
            return step
        decision = step.decision
        if _loaded(row, "completion_message") is not None:
            decision = replace(decision, message=_message(_loaded(row, "completion_message"), "completion_message"))
        if is_recorded:
            if _loaded(row, "prompt_tools") is not None:
                self._tools = tuple(_listed(row, "prompt_tools"))
            decision = replace(decision, chat=Chat(self._prompt(row), self._tools, row["prompt_source"]))
        self._chats.append((*decision.chat.messages, decision.completion_message) if decision.chat else ())
        return replace(
            step,
            decision=decision,
            messages=self._messages(row, "observation_messages"),
            next_messages=self._messages(row, "next_observation_messages"),
        )

    def _prompt(self, row: Mapping[str, Any]) -> Messages:
        messages: list[Mapping[str, Any]] = []
        for entry in _listed(row, "prompt_messages"):
            match entry:
                case [int(number), int(start), int(stop)]:
                    if not (0 <= number < len(self._chats) and 0 <= start < stop <= len(self._chats[number])):
                        raise ValueError(f"`prompt_messages` refers to {entry}, which no earlier step has.")
                    messages += self._chats[number][start:stop]
                case _:
                    messages.append(self._with_images(_message(entry, "prompt_messages")))
        return tuple(messages)

    def _messages(self, row: Mapping[str, Any], column: str) -> Messages:
        return tuple(self._with_images(_message(entry, column)) for entry in _listed(row, column))

    def _with_images(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_images(message, self._images) if self._images and message["role"] != "assistant" else message


def _loaded(row: Mapping[str, Any], column: str) -> Any:
    """Return a JSON column's value. The CSV reader has already parsed it, and pandas uses NaN for null."""
    value = row.get(column)
    if not isinstance(value, str):
        return value if isinstance(value, list | dict) else None
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"`{column}` is not valid JSON ({error}).") from None


def _listed(row: Mapping[str, Any], column: str) -> list[Any]:
    value = _loaded(row, column)
    if not isinstance(value, list | None):
        raise ValueError(f"`{column}` is {value!r:.80}, but must be a JSON list.")
    return value or []


def _message(entry: Any, column: str) -> Mapping[str, Any]:
    match entry:
        case {"role": str(), "content": str()}:
            return entry
    raise ValueError(f"`{column}` has {entry!r:.80}, which is no message with a `role` and a text as `content`.")

"""The texts of a step, as the page stores them."""

import io
import json
import re
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from trl_agents._utils.hashing import checksum
from trl_agents._utils.images import data_url, to_pil
from trl_agents._utils.messages import as_json
from trl_agents.episodes import Decision, EncodedImage
from trl_agents.storage.format import COLUMNS
from trl_agents.storage.rows import COLUMN_TYPES, Row, is_absent

_LONGEST_TEXT = 20_000
_LONGEST_VALUE = 2_000
# A line, or a part of a very long one.
_PIECE = re.compile(r"[^\n]{1,1000}\n?|\n")
_PIECES_PER_CHUNK = 32
# A larger image is scaled down, so that a page has room for many.
_LARGEST_IMAGE_BYTES = 20_000
_LONGEST_SIDE = 448


class TextTable:
    """Stores each distinct text of a group once, since most of them repeat. Steps refer to entries by id."""

    def __init__(self) -> None:
        self._ids: dict[Hashable, int] = {}

    def add(self, text: object) -> int | None:
        """Add a text, without its middle if it is very long."""
        return None if text is None else self._id_of(_shortened(str(text), _LONGEST_TEXT))

    def add_whole(self, text: str) -> int | None:
        return self._id_of(text) if text else None

    def add_list(self, texts: Iterable[str]) -> int:
        return self._id_of(tuple(self.add(text) for text in texts))

    def add_prompt(self, prompt: str) -> int | None:
        """Add a whole prompt as a list of lists of lines, so that what it shares with other prompts is stored once."""
        if not prompt:
            return None
        pieces = [self._id_of(piece) for piece in _PIECE.findall(prompt)]
        chunks = [pieces[start : start + _PIECES_PER_CHUNK] for start in range(0, len(pieces), _PIECES_PER_CHUNK)]
        return self._id_of(tuple(self._id_of(tuple(chunk)) for chunk in chunks))

    def add_images(self, images: Iterable[EncodedImage]) -> int | None:
        """Add a list with each image's mark and data URL. An image of which the log has only the hash is left out."""
        pairs = [(self._id_of(image.mark), self._id_of(_thumbnail(image))) for image in images if image.data]
        return self._id_of(tuple(map(self._id_of, pairs))) if pairs else None

    def entries(self) -> list[Any]:
        return list(self._ids)

    def _id_of(self, entry: Hashable) -> int:
        return self._ids.setdefault(entry, len(self._ids))


def prompt_text(decision: Decision) -> str:
    """Return the templated prompt if it was stored, and otherwise the tools and messages that the model was given."""
    if decision.prompt or not decision.chat:
        return decision.prompt
    parts = [f"[{message['role']}]\n{_message_body(message)}" for message in decision.chat.messages]
    if decision.chat.tools:
        parts.insert(0, "\n".join(["[tools]", *map(as_json, decision.chat.tools)]))
    return "\n\n".join(parts)


def reply_text(decision: Decision) -> str:
    return decision.completion or _message_body(decision.completion_message)


def extra_columns(row: Row) -> dict[str, str]:
    """Return, as text, the row's values in columns that are not part of the rollout format."""
    names = [name for name in row if name not in COLUMNS and name not in COLUMN_TYPES]
    return {name: _shortened(_value_text(row[name]), _LONGEST_VALUE) for name in names if not is_absent(row[name])}


def _message_body(message: Mapping[str, Any]) -> str:
    """The content, and then a line for each other field, such as `tool_calls`."""
    lines = [_value_text(message["content"])] if message.get("content") else []
    for name, value in message.items():
        if value and name not in ("role", "content", "images"):
            lines.append(f"{name}: {_value_text(value)}")
    return "\n".join(lines)


@lru_cache(maxsize=256)
def _thumbnail(image: EncodedImage) -> str:
    if len(image.data) <= _LARGEST_IMAGE_BYTES:
        return data_url(image.data)
    pixels = to_pil(image)
    pixels.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    pixels.save(file, "JPEG")
    return data_url(file.getvalue())


def _value_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.6g}"
    return json.dumps(value, ensure_ascii=False, default=str)


def _shortened(text: str, limit: int) -> str:
    """The checksum keeps texts apart that differ only in the part that is left out."""
    if len(text) <= limit:
        return text
    half = limit // 2 - 50
    note = f"[{len(text) - 2 * half:,} characters are left out of this page, checksum {checksum([text])[:8]}]"
    return f"{text[:half]} {note} {text[-half:]}"

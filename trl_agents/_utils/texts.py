"""Text from outside: from an environment, a critic or a server."""

import re

# No prompt could hold more, and every step's text is tokenized, sent between processes and saved.
MOST_CHARACTERS = 1_000_000
MOST_ACTIONS = 10_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_TERMINAL_CODE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def storable(text: str) -> str:
    """A plain `str` that tokenizers and Parquet take. Half of a character, as bad decoding leaves, becomes U+FFFD."""
    # A subclass, such as an enum's member, might not survive the trip from a worker.
    plain = str.__str__(text)
    return plain if plain.isascii() else _SURROGATE.sub("\ufffd", plain)


def printable(text: str) -> str:
    """Without what a terminal would take for a command, such as to clear the screen or to write over a line."""
    return _TERMINAL_CODE.sub("", storable(text))


def without_middle(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def task_name(task_id: object) -> str:
    """pandas turns whole numbers into floats once a column has had a gap."""
    return str(int(task_id) if isinstance(task_id, float) and task_id.is_integer() else task_id)

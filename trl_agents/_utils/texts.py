"""Sanitizing text from an environment, a critic or a server."""

import re

# No prompt could hold more, and every step's text is tokenized, sent between processes and saved.
MOST_CHARACTERS = 1_000_000
MOST_ACTIONS = 10_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_TERMINAL_CODE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)


def storable(text: str) -> str:
    """Return a plain `str` that tokenizers and Parquet accept. Lone surrogates from bad decoding become U+FFFD."""
    # A subclass of `str`, such as an enum member, might fail to pickle on its way from a worker.
    plain = str.__str__(text)
    return plain if plain.isascii() else _SURROGATE.sub("\ufffd", plain)


def printable(text: str) -> str:
    """Remove terminal control codes, such as those that clear the screen or overwrite a line."""
    return _TERMINAL_CODE.sub("", storable(text))


def without_middle(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def task_name(task_id: object) -> str:
    """Return a task id as text. 3.0 becomes "3", since pandas makes floats of a column with missing values."""
    return str(int(task_id) if isinstance(task_id, float) and task_id.is_integer() else task_id)

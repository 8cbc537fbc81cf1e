"""Markdown for model and dataset cards, with users' text escaped."""

import re
from collections.abc import Iterable


def plain(value: object) -> str:
    """Return the value as one line of text, with Markdown and HTML escaped."""
    text = " ".join(str(value).split())
    # An underscore inside a word starts no emphasis.
    return re.sub(r"[\\`*\[\]<>|&#!~$]|\b_|_\b", lambda match: f"&#{ord(match[0])};", text)


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *(map(plain, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

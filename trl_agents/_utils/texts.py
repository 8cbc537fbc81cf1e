"""Text from outside: from an environment, a critic or a server."""

import re

# No prompt could hold more, and every step's text is tokenized, sent between processes and saved.
MOST_CHARACTERS = 1_000_000
MOST_ACTIONS = 10_000

_SURROGATE = re.compile("[\ud800-\udfff]")


def storable(text: str) -> str:
    """A plain `str` that tokenizers and Parquet take. Half of a character, as bad decoding leaves, becomes U+FFFD."""
    # A subclass, such as an enum's member, might not survive the trip from a worker.
    return _SURROGATE.sub("\ufffd", str.__str__(text))

"""Formats errors of environments and tools for printing and saving, without their credentials."""

import re
import traceback

_URL = re.compile(r"(?<=://)\S+")
_USER_AND_PASSWORD = re.compile(r"^(?:[^/:]*:.*|[^/]*)@")
# The frames of an exception group are indented with a "|" margin.
_FRAME = re.compile(r'[ |]+File "')
_QUERY_VALUE = re.compile(r"([?&][^=&]+=)[^&'\"]+")


def without_credentials(text: str) -> str:
    """Mask the credentials and query values of URLs, which HTTP clients quote in full in their errors."""

    def masked(address: re.Match[str]) -> str:
        return _QUERY_VALUE.sub(r"\1***", _USER_AND_PASSWORD.sub("***@", address[0]))

    return _URL.sub(masked, text)


def traceback_text(error: BaseException) -> str:
    """Return a traceback with files, line numbers and messages. Source lines are omitted, as one may hold a secret."""
    parts = traceback.format_exception(error)
    parts = [part.partition("\n")[0] + "\n" if _FRAME.match(part) else part for part in parts]
    return without_credentials("".join(parts))

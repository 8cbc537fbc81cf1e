"""Errors of environments and tools, as text that may be printed and saved."""

import re
import traceback

_ADDRESS = re.compile(r"(?<=://)\S+")
_USER_AND_PASSWORD = re.compile(r"^(?:[^/:]*:.*|[^/]*)@")
# The frames of an exception group have a margin.
_FRAME = re.compile(r'[ |]+File "')
_QUERY_VALUE = re.compile(r"([?&][^=&]+=)[^&'\"]+")


def without_credentials(text: str) -> str:
    """HTTP clients quote the whole address in their errors. Keep its host and path, and its query's names."""

    def masked(address: re.Match[str]) -> str:
        return _QUERY_VALUE.sub(r"\1***", _USER_AND_PASSWORD.sub("***@", address[0]))

    return _ADDRESS.sub(masked, text)


def traceback_text(error: BaseException) -> str:
    """Files, line numbers and messages. The source lines are left out, since a key may be written in one."""
    parts = traceback.format_exception(error)
    parts = [part.partition("\n")[0] + "\n" if _FRAME.match(part) else part for part in parts]
    return without_credentials("".join(parts))

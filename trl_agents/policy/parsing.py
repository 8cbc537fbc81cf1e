"""Finding the action in a written reply."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from trl_agents.episodes import ParsedAction

# A parser may also return just the action, or None if there is none.
ActionParser = Callable[[str, Sequence[str]], ParsedAction | str | None]

ACTION_END = re.compile(r"</action>", re.IGNORECASE)
_ACTION = re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.IGNORECASE | re.DOTALL)
_THOUGHT = re.compile(r"<think>.*</think>", re.IGNORECASE | re.DOTALL)
_WRAPPING = " .\"'`\u2018\u2019\u201c\u201d\u3002"


def parse_action(reply: str, actions: Sequence[str]) -> ParsedAction:
    """Take the first complete `<action>…</action>`. The reply is well formed if `<think>…</think>` came before it.

    If the text differs from exactly one admissible action only in case, spacing, surrounding quotes or a full stop, it
    is that action. Any other text goes to the environment as written.
    """
    match = _ACTION.search(reply)
    written = match[1].strip() if match else ""
    if not match or not written:
        return ParsedAction("", well_formed=False)
    well_formed = bool(_THOUGHT.search(reply, 0, match.start()))
    return ParsedAction(match_action(written, actions) or written, well_formed)


def apply_parser(parser: ActionParser, reply: str, actions: Sequence[str]) -> ParsedAction:
    parsed = parser(reply, actions)
    action, well_formed = parsed if isinstance(parsed, tuple) else (parsed, True)
    if not isinstance(action, str | None):
        raise ValueError(f"`action_parser` returned {parsed!r:.80}. Return a string, None or a `ParsedAction`.")
    return ParsedAction(action or "", bool(well_formed and action))


def match_action(written: str, actions: Sequence[str]) -> str | None:
    """The admissible action that a text stands for, if there is exactly one."""
    if written in actions:
        return written
    plain = _plain(written)
    alike = {action for action in actions if _plain(action) == plain}
    return alike.pop() if len(alike) == 1 else None


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).strip(_WRAPPING)

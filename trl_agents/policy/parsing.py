"""Parses the action from a generated reply."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import regex

from trl_agents.episodes import ParsedAction, Situation

# A parser may also return just the action, or None if there is none.
ActionParser = Callable[[str, Sequence[str]], ParsedAction | str | None]

ACTION_END = re.compile(r"</action>", re.IGNORECASE)
_THOUGHT_OR_ACTION = re.compile(r"<think>.*?</think>|<action>((?:(?!<action>).)*?)</action>", re.I | re.DOTALL)
_ANY_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.IGNORECASE | re.DOTALL)
# If a server's template opens the thought, the reply has only the closing tag.
_ENDS_A_THOUGHT = re.compile(r"(?:(?!<think>).)*?</think>", re.IGNORECASE | re.DOTALL)
_OPEN_THOUGHT = re.compile(r"<think>(?!.*</think>).*", re.IGNORECASE | re.DOTALL)
_THINK_TAGS = re.compile(r"</?think>", re.IGNORECASE)
_BOXED = regex.compile(r"\\boxed(\{(?:[^{}]|(?1))*+\})")
_QUOTES = " \"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d"
# A full stop after a space or another dot is part of the action, as in "cd ..".
_FULL_STOP = re.compile(r"(?<![\s.])[.\u3002\u0964\u06d4]$")
_SPACE_BY_A_SIGN = re.compile(r" ?([^\w\s.]) ?")


def parse_action(reply: str, actions: Sequence[str]) -> ParsedAction:
    """Take the first complete `<action>…</action>` that is not inside a closed `<think>…</think>`.

    The reply is well formed if such a block came before it. If the text differs from exactly one admissible action
    only in case, spacing, surrounding quotes or a full stop, it is that action. Any other text goes to the environment
    as written.
    """
    for thoughts, match in enumerate(_THOUGHT_OR_ACTION.finditer(_opened(reply))):
        if match[1] is not None:
            written = match[1].strip()
            action = (match_action(written, actions) or written) if written else ""
            return ParsedAction(action, well_formed=bool(action and thoughts))
    return ParsedAction("", well_formed=False)


def has_acted(reply: str) -> bool:
    """Return whether a partial reply has closed its action. Tags inside a thought do not count."""
    return bool(ACTION_END.search(_ANY_THOUGHT.sub("", reply)))


def split_thoughts(reply: str) -> tuple[str, str]:
    """Return a reply's thoughts, closed or not, and the rest of it."""
    reply = _opened(reply)
    return _THINK_TAGS.sub("", "".join(_ANY_THOUGHT.findall(reply))), _ANY_THOUGHT.sub("", reply)


def is_ours(parser: ActionParser) -> bool:
    return (getattr(parser, "__module__", None) or "").startswith("trl_agents.")


def read_reply(parser: ActionParser, reply: str, situation: Situation, cut_off: bool = False) -> ParsedAction:
    """Parse a reply. A user's parser gets it unchanged.

    The built-in parsers ignore a truncated thought. If no action is tagged and the environment asks for `\\boxed{}`,
    they take the last box.
    """
    if not is_ours(parser):
        return apply_parser(parser, reply, situation.actions)
    parsed = apply_parser(parser, _OPEN_THOUGHT.sub("", reply) if cut_off else reply, situation.actions)
    if not parsed.action and "\\boxed" in situation.goal + situation.rules + situation.observation:
        boxes = _BOXED.findall(split_thoughts(reply)[1])
        if boxes:
            return ParsedAction(f"\\boxed{boxes[-1]}")
    return parsed


def _opened(reply: str) -> str:
    return "<think>" + reply if _ENDS_A_THOUGHT.match(reply) else reply


def apply_parser(parser: ActionParser, reply: str, actions: Sequence[str]) -> ParsedAction:
    parsed = parser(reply, actions)
    action, well_formed = parsed if isinstance(parsed, tuple) else (parsed, True)
    if not isinstance(action, str | None):
        raise ValueError(f"`action_parser` returned {parsed!r:.80}. Return a string, None or a `ParsedAction`.")
    return ParsedAction(action or "", bool(well_formed and action))


def match_action(written: str, actions: Sequence[str]) -> str | None:
    """Return the admissible action that a text matches, or None unless there is exactly one."""
    if written in actions:
        return written
    plain = _plain(written)
    alike = {action for action in actions if _plain(action) == plain}
    return alike.pop() if len(alike) == 1 else None


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _SPACE_BY_A_SIGN.sub(r"\1", _FULL_STOP.sub("", text.strip(_QUOTES)).strip(_QUOTES))

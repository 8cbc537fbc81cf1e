"""Parses an observation into nested lists of words: lines, sentences, enumerations and brackets, including JSON."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?"
    r"|(?:Nov|Dec)(?:ember)?)"
)
_WEEKDAY = r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?,? +"
_DATE_IN_DIGITS = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
_DATE = rf"{_DATE_IN_DIGITS}|\d\d?[ /-]{_MONTH}(?:[ /-]\d{{4}})?|{_MONTH} +\d\d?(?:,? \d{{4}})?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b|Z| ?[+-]\d\d:?\d\d)?"
_ZONE = r" (?:UTC|GMT|[ECMP][SD]T|CES?T|[BIJ]ST)\b(?: \d{4}\b)?"
_DAY = rf"(?:{_WEEKDAY})?(?:{_DATE})|{_WEEKDAY}"
TIME = re.compile(rf"\b(?:(?:{_DAY})(?: at |[T:, ]*))?{_CLOCK}(?:{_ZONE})?(?:(?: on |,? )(?:{_DAY})\b)?")
# An id or a decimal number is one word, and so is a date with its time.
_WORD = re.compile(rf"{TIME.pattern}|\w+(?:[-.]\w+|(?<=\d),\d{{3}}\b)*")
# A line of symbols and single characters is a row of a map or a board, in which every space counts.
_ROW = r"""(?m:^(?:[^\w\n"\[\]{}]|\b\w\b)+$)"""
_TOKEN = re.compile(rf"{_ROW}|{_WORD.pattern}|\n|\S")
_CLOSING = {"(": ")", "[": "]", "{": "}", '"': '"'}
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Listing:
    """Items that could come in another order.

    `kind` is the opening bracket, a comma, "sentences", "words", or "lines" after their bullet.
    """

    kind: str
    items: tuple["Item", ...]


Part = str | Listing
Item = tuple[Part, ...]


@lru_cache(maxsize=256)
def words_in(text: str) -> tuple[str, ...]:
    return tuple(filter(_is_word, _TOKEN.findall(text)))


def is_word(part: Part) -> bool:
    return isinstance(part, str) and _is_word(part)


@lru_cache(maxsize=2**14)
def _is_word(token: str) -> bool:
    return _WORD.fullmatch(token) is not None


def outline(text: str) -> Item:
    """Parse the text. Every token is kept, apart from white space and the separators between items."""
    parts: list[Part] = []
    run: list[Item] = []
    for line in filter(None, _split(_nested(_TOKEN.findall(text)), {"\n"})):
        is_heading = line[-1] == ":"
        if run and (is_heading or _bullet(line) != _bullet(run[-1])):
            parts.append(_lines(run))
            run = []
        if is_heading:
            parts += line
        else:
            run.append(line)
    return (*parts, _lines(run)) if run else tuple(parts)


def _nested(tokens: Sequence[str]) -> list[Part]:
    """Turn bracketed spans into listings. A bracket that is never closed stays a plain token."""
    stack: list[list[Part]] = [[]]
    for token in tokens:
        opening = stack[-1][0] if len(stack) > 1 else None
        if isinstance(opening, str) and token == _CLOSING[opening]:
            inside = [part for part in stack.pop()[1:] if part != "\n"]
            items = [_enumeration(inside)] if opening == '"' else _split(inside, {","})
            stack[-1].append(Listing(opening, tuple(items)))
        elif token in _CLOSING and opening != '"' and len(stack) < _MAX_DEPTH:
            stack.append([token])
        else:
            stack[-1].append(token)
    return [part for level in stack for part in level]


def _lines(lines: Sequence[Item]) -> Listing:
    outlined = []
    for line in lines:
        sentences = _split(line[:-1] if line[-1] == "." else line, {"|", "."})
        outlined.append((Listing("sentences", tuple(map(_enumeration, sentences))),))
    return Listing(f"{_bullet(lines[0])}lines", tuple(outlined))


def _enumeration(sentence: Sequence[Part]) -> Item:
    """Split a sentence into its label and its items, as in "In stock: tea, milk and salt" or "files: a.txt b.txt"."""
    items = _split(sentence, {",", ";"})
    if "and" in items[-1]:
        items[-1:] = filter(None, _split(items[-1], {"and"}))
    if len(items) < 2:
        label = _after_colon(sentence, 1)
        return (*sentence[:label], Listing("words", tuple((part,) for part in sentence[label:])))
    colons = items[-1].count(":")
    # The label may have commas too. It ends in the last item that has more colons than a listed one.
    start = max((number for number, item in enumerate(items) if item.count(":") > colons), default=0)
    first, second = items[start : start + 2]
    extra_colons = first.count(":") - colons
    label = _after_colon(first, extra_colons) if extra_colons > 0 else max(len(first) - len(second), 0)
    before = (part for item in items[:start] for part in (*item, ","))
    return (*before, *first[:label], Listing(",", (first[label:], *items[start + 1 :])))


def _after_colon(parts: Sequence[Part], count: int) -> int:
    """Return the index after the first `count` colons, or 0 if there are fewer."""
    places = [place + 1 for place, part in enumerate(parts) if part == ":"]
    return places[count - 1] if len(places) >= count else 0


def _bullet(line: Item) -> str:
    return line[0] if isinstance(line[0], str) and not is_word(line[0]) else ""


def _split(parts: Sequence[Part], separators: set[str]) -> list[Item]:
    items: list[list[Part]] = [[]]
    for part in parts:
        if isinstance(part, str) and part in separators:
            items.append([])
        else:
            items[-1].append(part)
    return list(map(tuple, items))

"""Converts ANSI-coloured text to plain text that describes the colours in words."""

import re

_CODE = re.compile(r"\x1b\[([\d;]*)m")
_NAMES = ("grey", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
# Gymnasium marks the agent's position this way. The brackets already show it, so it gets no note.
_CURSOR = "on red"


def without_colours(picture: str) -> str:
    """Strip the ANSI codes, bracket any text with a coloured background, and append a line that lists the colours."""
    text = ""
    plain = ""
    notes = []
    colours: dict[bool, str] = {}
    for place, piece in enumerate(_CODE.split(picture)):
        if place % 2:
            colours = _after(colours, piece)
            continue
        described = " ".join(colours[behind] for behind in sorted(colours))
        if piece and described not in ("", _CURSOR):
            row = plain.count("\n") + 1
            column = len(plain.rpartition("\n")[2]) + 1
            notes.append(f"{piece!r} in row {row}, column {column} is {described}")
        text += f"[{piece}]" if piece and True in colours else piece
        plain += piece
    return f"{text.rstrip()}\nColours: {'; '.join(notes)}." if notes else text


def _after(colours: dict[bool, str], code: str) -> dict[bool, str]:
    """Return the colours after an ANSI code. The key False holds the foreground, and True the background."""
    colours = dict(colours)
    numbers = [int(number or 0) for number in code.split(";")]
    while numbers:
        kind, digit = divmod(numbers.pop(0), 10)
        behind = kind in (4, 10)
        if kind == digit == 0:
            colours.clear()
        elif kind in (3, 4, 9, 10) and digit == 9:
            colours.pop(behind, None)
        elif kind in (3, 4, 9, 10):
            if digit < 8:
                name = _NAMES[digit]
            else:
                # An 8 is followed by a number in the palette, or by red, green and blue.
                count = 2 if numbers[:1] == [5] else 4
                name = f"colour {numbers[1:count]}"
                numbers = numbers[count:]
            if kind > 4:
                name = f"bright {name}"
            colours[behind] = f"on {name}" if behind else name
    return colours

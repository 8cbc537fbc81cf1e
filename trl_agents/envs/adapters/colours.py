"""A picture for a terminal as plain text, with what its colours said put into words."""

import re

_CODE = re.compile(r"\x1b\[([\d;]*)m")
_NAMES = ("grey", "red", "green", "yellow", "blue", "magenta", "cyan", "white")
# Gymnasium's mark of where the agent is. The brackets say all of it.
_CURSOR = "on red"


def without_colours(picture: str) -> str:
    """What has a coloured background is put in brackets. A last line says where each colour was."""
    text, plain, notes, colours = "", "", [], dict[bool, str]()
    for place, piece in enumerate(_CODE.split(picture)):
        if place % 2:
            colours = _after(colours, piece)
            continue
        described = " ".join(colours[behind] for behind in sorted(colours))
        if piece and described not in ("", _CURSOR):
            row, column = plain.count("\n") + 1, len(plain.rpartition("\n")[2]) + 1
            notes.append(f"{piece!r} in row {row}, column {column} is {described}")
        text, plain = text + (f"[{piece}]" if piece and True in colours else piece), plain + piece
    return f"{text.rstrip()}\nColours: {'; '.join(notes)}." if notes else text


def _after(colours: dict[bool, str], code: str) -> dict[bool, str]:
    """The colour of the text, under False, and that behind it, under True."""
    colours, numbers = dict(colours), [int(number or 0) for number in code.split(";")]
    while numbers:
        kind, digit = divmod(numbers.pop(0), 10)
        behind = kind in (4, 10)
        if kind == digit == 0:
            colours.clear()
        elif kind in (3, 4, 9, 10) and digit == 9:
            colours.pop(behind, None)
        elif kind in (3, 4, 9, 10):
            # An 8 is followed by a number in the palette, or by red, green and blue.
            count = 0 if digit < 8 else 2 if numbers[:1] == [5] else 4
            name, numbers = _NAMES[digit] if digit < 8 else f"colour {numbers[1:count]}", numbers[count:]
            colours[behind] = "on " * behind + "bright " * (kind > 4) + name
    return colours

"""Text captions for minigrid's egocentric view, after Carta et al. 2023.

A view is an array [column, row, (kind, colour, state)] with the agent in the middle of the last row, looking up.
"""

from collections.abc import Iterator

import numpy as np

_DOOR_STATES = ("open", "closed", "locked")
_SCENERY = ("unseen", "empty", "floor")

Offsets = list[tuple[int, str]]


def full_caption(view: np.ndarray) -> str:
    """Describe in sentences the carried object, the walls straight ahead, left and right, and each visible object."""
    parts = [f"You carry {_with_article(name)}" for name in _carried(view)]
    for name, offsets in [*_walls(view), *_objects(view)]:
        where = " and ".join(f"{count} {'steps' if count > 1 else 'step'} {way}" for count, way in offsets)
        parts.append(f"You see {_with_article(name)} {where}")
    return ", ".join(parts) or "You see nothing"


def terse_caption(view: np.ndarray) -> str:
    """List the carried object and each visible one, such as "red key 2 left 1 forward". Walls are left out."""
    parts = [f"carrying {name}" for name in _carried(view)]
    parts += [" ".join([name, *(f"{count} {way}" for count, way in offsets)]) for name, offsets in _objects(view)]
    return ", ".join(parts) or "nothing"


def _agent(view: np.ndarray) -> tuple[int, int]:
    return view.shape[0] // 2, view.shape[1] - 1


def cell_name(cell: np.ndarray) -> str | None:
    """Return the name of a cell's content, such as "red key" or "wall", or None if it is empty."""
    from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

    kind = IDX_TO_OBJECT[cell[0]]
    if kind in _SCENERY:
        return None
    if kind == "wall":
        return "wall"
    name = f"{IDX_TO_COLOR[cell[1]]} {kind}"
    return f"{_DOOR_STATES[cell[2]]} {name}" if kind == "door" else name


def _carried(view: np.ndarray) -> list[str]:
    # minigrid draws what the agent carries in the agent's own cell.
    name = cell_name(view[_agent(view)])
    return [name] if name else []


def _walls(view: np.ndarray) -> Iterator[tuple[str, Offsets]]:
    x, y = _agent(view)
    for way, cells in (("forward", view[x, y - 1 :: -1]), ("left", view[x - 1 :: -1, y]), ("right", view[x + 1 :, y])):
        for distance, cell in enumerate(cells, start=1):
            name = cell_name(cell)
            if name:
                if name == "wall":
                    yield name, [(distance, way)]
                break


def _objects(view: np.ndarray) -> Iterator[tuple[str, Offsets]]:
    x, y = _agent(view)
    for column, row in np.ndindex(view.shape[:2]):
        name = cell_name(view[column, row])
        if name and name != "wall" and (column, row) != (x, y):
            offsets = [(abs(column - x), "left" if column < x else "right"), (y - row, "forward")]
            yield name, [(count, way) for count, way in offsets if count]


def _with_article(name: str) -> str:
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"

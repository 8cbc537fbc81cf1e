"""Attention windows of a model's layers, and the length at which LongRoPE switches frequencies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

FULL = "full_attention"
_SIZES = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class Window(NamedTuple):
    size: int
    chunked: bool

    def floor(self, positions: Any) -> Any:
        """Return the first position that each of `positions` attends to."""
        return positions // self.size * self.size if self.chunked else positions - self.size + 1


def windows_of(config: Any) -> dict[str, Window | None] | None:
    """Return the window (or None) of each layer type, or None if some layers do not use masked attention."""
    config = config.get_text_config()
    implied = [kind for kind, name in _SIZES.items() if getattr(config, name, None)][:1]
    kinds = set(getattr(config, "layer_types", None) or implied)
    if not kinds:
        kinds = {FULL}
    if kinds - {FULL, *_SIZES} or "local" in getattr(config, "attention_layers", ()):
        return None
    sizes = {kind: getattr(config, _SIZES.get(kind, ""), None) for kind in sorted(kinds)}
    return {kind: size and Window(size, kind == "chunked_attention") for kind, size in sizes.items()}


def masks_for(config: Any, length: int, make: Callable[[Window | None], Tensor]) -> Tensor | dict[str, Tensor]:
    """Return the `attention_mask` for sequences of at most `length`: one mask, or one for each layer type."""
    windows = {kind: one if one and one.size < length else None for kind, one in (windows_of(config) or {}).items()}
    distinct = set(windows.values()) if windows else {None}
    masks = {window: make(window) for window in distinct}
    if len(masks) == 1:
        return masks.popitem()[1]
    return {kind: masks[window] for kind, window in windows.items()}


@contextmanager
def narrowed(config: Any, size: int) -> Iterator[None]:
    """Temporarily set the attention windows to `size`, since a window has no effect on shorter test sequences."""
    config = config.get_text_config()
    before = {name: vars(config)[name] for name in _SIZES.values() if vars(config).get(name)}
    vars(config).update(dict.fromkeys(before, size))
    try:
        yield
    finally:
        vars(config).update(before)


def longrope_threshold(config: Any) -> int | None:
    """Return the length beyond which one sequence switches a whole batch to LongRoPE's other frequencies, or None."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [one for one in (rope, *rope.values()) if isinstance(one, dict) and one.get("rope_type") == "longrope"]
    return kinds[0]["original_max_position_embeddings"] if kinds else None

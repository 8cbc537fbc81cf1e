"""Progress bars."""

import sys

from tqdm.auto import tqdm

from trl_agents._utils.ranks import rank_and_count

# A job's log keeps every state of a bar, so there it is only a sign of life.
_SECONDS_IN_A_LOG = 30.0


def bar(label: str, total: int, unit: str, shown: bool = True, initial: int = 0) -> tqdm:
    """Return a bar that the first rank shows while it is open."""
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        leave=False,
        disable=not shown or rank_and_count()[0] > 0,
        miniters=0,
        smoothing=0,
        bar_format=f"{{l_bar}}{{bar}}| of {total} {unit} [{{elapsed}}<{{remaining}}]",
        **{} if is_live else {"mininterval": _SECONDS_IN_A_LOG, "delay": _SECONDS_IN_A_LOG},
    )


def duration(seconds: float) -> str:
    """Return a rough time in words, such as "12 min"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

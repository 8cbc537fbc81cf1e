"""Progress bars."""

import sys

from tqdm.auto import tqdm

from trl_agents._utils.ranks import rank_and_count

# A log file keeps every refresh of a bar, so bars refresh rarely outside terminals and notebooks.
_LOG_REFRESH_SECONDS = 30.0


def bar(label: str, total: int, unit: str, shown: bool = True, initial: int = 0) -> tqdm:
    """Return a progress bar that is shown on the first rank only, and is cleared when it closes."""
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
        **({} if is_live else {"mininterval": _LOG_REFRESH_SECONDS, "delay": _LOG_REFRESH_SECONDS}),
    )


def duration(seconds: float) -> str:
    """Return a rough time in words, such as "12 min"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

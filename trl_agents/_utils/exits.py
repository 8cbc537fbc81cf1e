"""How commands and recipes end on a mistake in their input, or on Ctrl-C."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trl_agents._utils.errors import EnvironmentFailure, RankFailure

TRACEBACK_VARIABLE = "TRL_AGENTS_TRACEBACK"


@contextmanager
def short_errors() -> Iterator[None]:
    """Return a context in which a wrong value, a missing file and the like end the program with their message alone.

    Other errors keep their traceback.
    """
    try:
        yield
    except KeyboardInterrupt:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except (ValueError, OSError, ImportError, FloatingPointError, EnvironmentFailure, RankFailure) as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        notes = getattr(error, "__notes__", [])
        sys.exit("\n".join([f"Error: {error}", *notes, f"(Set {TRACEBACK_VARIABLE}=1 to see the traceback.)"]))

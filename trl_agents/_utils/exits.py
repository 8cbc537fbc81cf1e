"""How commands and recipes exit on bad input or on Ctrl-C."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trl_agents._utils.errors import EnvironmentFailure, RankFailure
from trl_agents._utils.texts import printable

TRACEBACK_VARIABLE = "TRL_AGENTS_TRACEBACK"
_INPUT_ERRORS = (ValueError, OSError, ImportError, FloatingPointError, EnvironmentFailure, RankFailure)
_MEMORY_ADVICE = (
    "The GPU ran out of memory. These save some without changing what is learnt: a lower `max_packed_tokens`, "
    "`per_device_eval_batch_size` or `vllm_gpu_memory_utilization`, and ZeRO-3 on more GPUs. LoRA on a model in bf16 "
    "saves most. A recipe's `--dry_run` shows where the memory goes."
)


def advise_on_memory(error: Exception) -> bool:
    """If torch ran out of memory, add advice to the error and return True."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(error, torch.OutOfMemoryError)):
        return False
    if _MEMORY_ADVICE not in getattr(error, "__notes__", ()):
        error.add_note(_MEMORY_ADVICE)
    return True


@contextmanager
def short_errors() -> Iterator[None]:
    """Exit with only the error's message if the block fails on a wrong value, a missing file or similar.

    Other errors keep their traceback.
    """
    try:
        yield
    except KeyboardInterrupt:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if not (advise_on_memory(error) or isinstance(error, _INPUT_ERRORS)) or os.environ.get(TRACEBACK_VARIABLE):
            raise
        notes = getattr(error, "__notes__", [])
        lines = [f"Error: {error}", *notes, f"(Set {TRACEBACK_VARIABLE}=1 to see the traceback.)"]
        sys.exit(printable("\n".join(lines)))

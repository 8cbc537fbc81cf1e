"""Uploads to the Hub that hold no secret and never end a run."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class Secret(str):
    """`Trainer` pickles its arguments into every checkpoint, and uploads them. This is pickled as None."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "Secret":
        return self


def staging_folder(output_dir: str) -> str:
    """`Trainer` saves to its output folder and uploads all of it. This one has nothing else in it."""
    # The folder's name is the repository's default name.
    staging = Path(output_dir, "_hub", Path(output_dir).absolute().name)
    staging.mkdir(parents=True, exist_ok=True)
    return str(staging)


def is_refusal(error: Exception) -> bool:
    """Whether the Hub has said no, as opposed to being out of reach."""
    status = getattr(getattr(error, "response", None), "status_code", 500)
    return isinstance(error, ValueError) or (status < 500 and status != 429)


def report_upload(job: Future) -> None:
    with surviving_upload_errors():
        job.result()


def warn_of_failed_upload(error: BaseException) -> None:
    logger.warning(f"An upload to the Hub failed, and the model is saved only here. {type(error).__name__}: {error}")


@contextmanager
def surviving_upload_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors and its HTTP library's have no common base.
        warn_of_failed_upload(error)

"""Sharing work among the ranks of a distributed run. Every function also works in a single process."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from trl_agents._utils.errors import CollectiveError, Interrupted, RankFailure

Item = TypeVar("Item")


def rank_and_count() -> tuple[int, int]:
    # A process that has not imported torch is in no process group, and importing it would take seconds.
    dist = sys.modules.get("torch.distributed")
    grouped = dist is not None and dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if dist and grouped else (0, 1)


def usable_cores() -> int:
    """Return the number of CPU cores that this machine's ranks have in total."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def join_launched_ranks() -> None:
    """Initialize the process group of `accelerate launch` or `torchrun`, unless a trainer already has."""
    if int(os.environ.get("WORLD_SIZE", 1)) <= rank_and_count()[1]:
        return
    import torch
    import torch.distributed as dist

    from trl_agents._utils.hardware import own_device

    backend = "gloo"
    device = own_device()
    if device.type != "cpu":
        # A trainer that is created later reuses this group, and its gradients must not go through the CPU.
        torch.accelerator.set_device_index(device)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    # A rank may wait a long time for another rank that has longer episodes.
    dist.init_process_group(backend, timeout=timedelta(days=1))
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def leave_gloo_at_exit() -> None:
    """Destroy a gloo process group at exit.

    Otherwise gloo's threads abort a finished run if they free a tensor while Python shuts down.

    An NCCL group is not destroyed, because a failed rank would block there, waiting for the others.
    """
    if rank_and_count()[1] > 1:
        dist = sys.modules["torch.distributed"]
        if dist.get_backend() == "gloo":
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's slice of `items`. Slices are contiguous, so a group's similar prompts share a rank."""
    rank, ranks = rank_and_count()
    return items[len(items) * rank // ranks : len(items) * (rank + 1) // ranks]


def gather(value: Item) -> list[Item]:
    """Return the values of all ranks, in rank order."""
    values: list[Any] = [value] * rank_and_count()[1]
    if len(values) > 1:
        sys.modules["torch.distributed"].all_gather_object(values, value)
    return values


def shared(error: Exception) -> Exception:
    """Mark an error as raised by all ranks at the same point, so that collective calls still work after it."""
    vars(error)["_on_every_rank"] = True
    return error


def raised_on_every_rank(error: Exception) -> bool:
    return rank_and_count()[1] == 1 or "_on_every_rank" in vars(error)


def on_every_rank(work: Callable[[], Item]) -> list[Item]:
    """Run `work` on every rank and return all the results. If one rank raises, all ranks raise.

    `work` must not wait for other ranks. `Interrupted` is raised on all ranks or on none, so that they can save a
    checkpoint together.
    """
    result = None
    interruption = None
    try:
        result = work()
    except CollectiveError:
        raise
    except Interrupted as stop:
        interruption = stop.args[0]
    except Exception as error:
        gather((None, "".join(traceback.format_exception_only(error)).strip(), None))
        shared(error)
        raise
    outcomes: list[tuple[Any, str | None, int | None]] = gather((result, None, interruption))
    results, failures, interruptions = zip(*outcomes, strict=True)
    for rank, failure in enumerate(failures):
        if failure:
            raise shared(RankFailure(f"Rank {rank} failed with {failure}"))
    if any(interruptions):
        raise Interrupted(next(filter(None, interruptions)))
    return list(results)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a folder against other runs. The lock is released when the process ends, even if it is killed."""
    lock = FileLock(folder / ".lock", timeout=0)

    def claim() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise FileExistsError(f"Another run is writing to {folder} now. Choose another `output_dir`.") from None
        except (OSError, NotImplementedError):
            # Some network file systems have no locks.
            pass

    on_first_rank(claim)
    try:
        yield
    finally:
        lock.release()


def on_first_rank(work: Callable[[], Item]) -> Item:
    """Run `work` on the first rank, for example to write shared files. All ranks get its result or its error."""
    results: list[Any] = on_every_rank(lambda: work() if rank_and_count()[0] == 0 else None)
    return results[0]


def joined(shares: Iterable[Iterable[Item]]) -> list[Item]:
    return [item for share in shares for item in share]

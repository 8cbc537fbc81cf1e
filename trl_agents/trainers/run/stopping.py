"""Turns Ctrl-C and SIGTERM into a stop at a point where all ranks can write a checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from trl_agents._utils.errors import Interrupted
from trl_agents._utils.ranks import gather, rank_and_count


class StopSignals:
    """Handles stop signals. An update finishes first. Work that changes no weights, such as playing, stops at once."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._is_interruptible = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Listen for the signals. Once one has stopped the block, let it have its usual effect."""
        try:
            with self._listening():
                yield
        except Interrupted as stop:
            _pass_on(stop.args[0])

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """Install the handlers, except off the main thread and for signals that the process ignores."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: old for number, old in handlers.items() if in_main and old not in (signal.SIG_IGN, None)}
        owner = os.getpid()

        def receive(number: int, _frame: Any) -> None:
            if os.getpid() == owner:
                self._receive(number)
            else:
                # A forked child has inherited this handler.
                signal.signal(number, handlers[signal.Signals(number)])
                signal.raise_signal(number)

        for number in before:
            signal.signal(number, receive)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            self._received = None

    @contextmanager
    def breakable(self) -> Iterator[None]:
        """Let a signal raise `Interrupted` anywhere in this block, which must not contain collective operations."""
        try:
            self._is_interruptible = True
            self.check()
            yield
        finally:
            self._is_interruptible = False

    def check(self) -> None:
        """Raise if this rank has had a signal."""
        if self._received:
            raise Interrupted(self._received)

    def check_all_ranks(self) -> None:
        """Raise on all ranks if any has had a signal."""
        number = next(filter(None, gather(self._received)), None)
        if number:
            raise Interrupted(number)

    def _receive(self, number: int) -> None:
        if self._received:
            # A scheduler and a launcher may each send SIGTERM, so only a second Ctrl-C forces an immediate stop.
            if number == self._received == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self._received = number
        if rank_and_count()[0] == 0:
            # Python's own streams may be in the middle of a write.
            with suppress(OSError):
                os.write(2, b"\nStopping with a checkpoint. Press Ctrl-C again to stop without one.\n")
        if self._is_interruptible:
            self._is_interruptible = False
            raise Interrupted(number)


def _pass_on(number: int) -> NoReturn:
    """Let the signal have the effect that it would have had, but with Python's own clean-up."""
    handler = signal.getsignal(number)
    if handler is signal.default_int_handler:
        raise KeyboardInterrupt from None
    if callable(handler):
        handler(number, None)
    raise SystemExit(128 + number) from None

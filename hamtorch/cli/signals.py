"""Turns Ctrl-C and SIGTERM into one exception that always arrives."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

# Time for the command to tidy up, before the signal is raised again.
_SECONDS_TO_STOP = 3.0


class Stopped(BaseException):
    """The signal `args[0]` came. Lightning catches KeyboardInterrupt, but lets this through."""


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise `Stopped` in the block on SIGINT or SIGTERM."""
    reminders: list[threading.Timer] = []

    def stop(number: int, frame: object) -> NoReturn:
        # A finaliser or a library's bare `except` can swallow the exception, so ask again.
        reminders.append(threading.Timer(_SECONDS_TO_STOP, signal.raise_signal, [number]))
        reminders[-1].start()
        raise Stopped(number)

    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for reminder in reminders:
            reminder.cancel()
        for number, handler in handlers.items():
            signal.signal(number, handler)

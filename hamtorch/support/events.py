"""Writes a TensorBoard run."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from hamtorch.support.files import StrPath


class EventWriter:
    """A new event file in `folder`, with the methods of `SummaryWriter` that are needed here.

    That class writes from a thread, where a full disk prints a traceback, names no file and may go
    unnoticed. Here it is an OSError from the call that met it.
    """

    def __init__(self, folder: StrPath) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self.path = Path(folder, f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}")
        self._records = RecordWriter(self.path.open("xb"))
        self._write(Event(file_version="brain.Event:2"))

    def add_summary(self, value: Any, step: int = 0) -> None:
        """Write one of the values that `torch.utils.tensorboard.summary` makes."""
        self._write(Event(summary=value, step=int(step)))

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        """Write one point of a curve."""
        self.add_summary(summary.scalar(tag, value), step)

    def add_histogram(self, tag: str, values: Any, step: int, bins: int) -> None:
        """Write the histogram of an array."""
        self.add_summary(summary.histogram(tag, values, bins), step)

    def add_image(self, tag: str, image: Any, step: int, dataformats: str) -> None:
        """Write an image of values from 0 to 1, whose axes are named as in "HWC"."""
        self.add_summary(summary.image(tag, image, dataformats=dataformats), step)

    def close(self) -> None:
        """Close the file."""
        self._records.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        try:
            self._records.write(event.SerializeToString())
            self._records.flush()
        except OSError as error:
            with suppress(OSError):
                self.close()
            raise OSError(error.errno, error.strerror, str(self.path)) from None

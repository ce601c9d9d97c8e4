"""Reads patterns from any supported source, and writes results back in the same form."""

import math
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from torch import Tensor

from hamtorch.io.text import read_table, write_table
from hamtorch.maths.patterns import as_patterns
from hamtorch.support.files import StrPath, atomic_path

MAX_VALUES = 2**27
MAX_TEXT_BYTES = 2**26


@dataclass(frozen=True)
class PatternFile:
    """Patterns, and what is needed to write others like them.

    Attributes:
        values: (count, ...), in the file's own values.
        delimiter: What separated the values of a text file.
    """

    values: Tensor
    delimiter: str | None = None

    def write(self, path: StrPath, values: Tensor) -> None:
        """Write `values`, whole, in the form that these patterns were read from."""
        with atomic_path(path) as scratch:
            if self.delimiter is not None:
                write_table(scratch, values.flatten(1).numpy(), self.delimiter)
            else:
                with scratch.open("wb") as file:
                    np.save(file, values.numpy())


def read_patterns(path: StrPath) -> PatternFile:
    """Read a `.npy` array of shape (count, ...), or delimited text with one pattern a row."""
    path = Path(path)
    try:
        if path.suffix.lower() == ".npy":
            return PatternFile(as_patterns(_read_array(path)))
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise ValueError(
                f"{size:,} bytes of text is past the limit of {MAX_TEXT_BYTES:,}; use .npy"
            )
        table, delimiter = read_table(path)
        return PatternFile(as_patterns(table), delimiter)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_array(path: Path) -> np.ndarray:
    if path.stat().st_size == 0:
        raise ValueError("the file is empty")
    try:
        # Mapping reads the header alone and refuses pickled objects.
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError, OverflowError) as error:
        raise ValueError(f"it is not a whole .npy array of numbers ({error})") from None
    if math.prod(array.shape) > MAX_VALUES:
        raise ValueError(f"shape {array.shape} is past the limit of {MAX_VALUES:,} values")
    return array[None] if array.ndim == 1 else array

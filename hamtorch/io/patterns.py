"""Reads patterns from any supported source, and writes results back in the same form."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from torch import Tensor

from hamtorch.io.images import SUFFIXES, image_paths, read_images, write_image
from hamtorch.io.text import read_table, write_table
from hamtorch.patterns.coercion import as_patterns
from hamtorch.support.files import StrPath, atomic_path

MAX_VALUES = 2**27
MAX_TEXT_BYTES = 2**26
_DELIMITERS = {".csv": ",", ".txt": " "}


@dataclass(frozen=True)
class PatternFile:
    """Patterns, and what is needed to write others like them.

    Attributes:
        values: (count, ...), in the file's own values. Images are grey, from 0 to 255.
        delimiter: What separated the values of a text file.
        images: The image files, if that is what the patterns were.
        folder: Whether the images came from a folder.
    """

    values: Tensor
    delimiter: str | None = None
    images: tuple[Path, ...] = ()
    folder: bool = False

    def outputs(self, path: Path) -> list[Path]:
        """The files that `write` makes at `path`. Images are PNG, because JPEG would alter them."""
        if self.folder:
            stems = Counter(image.stem.lower() for image in self.images)
            return [
                path / f"{each.stem if stems[each.stem.lower()] == 1 else each.name}.png"
                for each in self.images
            ]
        if self.images and path.suffix.lower() != ".png":
            raise ValueError(f"the result of an image is a PNG, so {path} must end in .png")
        if not self.images and path.suffix.lower() in SUFFIXES:
            raise ValueError(f"the result of an array or table is one too, so {path} is misnamed")
        return [path]

    def write(self, path: Path, values: Tensor) -> None:
        """Write `values` in the form of these patterns, or as the suffix of `path` asks."""
        if self.images:
            for target, pixels in zip(self.outputs(path), values.numpy(), strict=True):
                write_image(target, pixels)
            return
        suffix = path.suffix.lower()
        delimiter = {".npy": None, ".tsv": "\t"}.get(
            suffix, self.delimiter or _DELIMITERS.get(suffix)
        )
        with atomic_path(path) as scratch:
            if delimiter is not None:
                write_table(scratch, values.flatten(1).double().numpy(), delimiter)
            else:
                with scratch.open("wb") as file:
                    np.save(file, values.numpy())


def holds_images(path: StrPath) -> bool:
    """Whether `path` is an image or a folder."""
    return Path(path).is_dir() or Path(path).suffix.lower() in SUFFIXES


def read_patterns(
    path: StrPath, image_shape: tuple[int, ...] | None = None, gaps: bool = False
) -> PatternFile:
    """Read a `.npy` array (count, ...), delimited text with one pattern a row, or images.

    Images are resized to `image_shape`, (height, width), if it is given. With `gaps`, a value
    may be NaN.
    """
    path = Path(path)
    size = path.stat().st_size
    try:
        if holds_images(path):
            paths = image_paths(path) if path.is_dir() else [path]
            greys = as_patterns(read_images(paths, image_shape, MAX_VALUES))
            return PatternFile(greys, images=tuple(paths), folder=path.is_dir())
        if path.suffix.lower() == ".npy" and size:
            return PatternFile(as_patterns(_read_array(path), finite=not gaps))
        if size > MAX_TEXT_BYTES:
            raise ValueError(
                f"{size:,} bytes of text is past the limit of {MAX_TEXT_BYTES:,}; use .npy"
            )
        table, delimiter = read_table(path, gaps)
        return PatternFile(as_patterns(table, finite=not gaps), delimiter)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_array(path: Path) -> np.ndarray:
    try:
        # Mapping reads the header alone and refuses pickled objects.
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError, OverflowError) as error:
        raise ValueError(f"it is not a whole .npy array of numbers ({error})") from None
    if math.prod(array.shape) > MAX_VALUES:
        raise ValueError(f"shape {array.shape} is past the limit of {MAX_VALUES:,} values")
    return array[None] if array.ndim == 1 else array

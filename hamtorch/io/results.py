"""Writes results in the form of the probes, or in the format that the output's suffix names."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from hamtorch.io.images import THREADED_PIXELS, picture_bytes
from hamtorch.io.scales import PictureScale
from hamtorch.io.source import PatternFile, TextStyle
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.base import Memory
from hamtorch.patterns.precision import survives
from hamtorch.support.files import bytes_of

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " ", ".dat": " ", ".data": " ", ".out": " "}
_SHEET_COLUMNS, _SHEET_ROWS = 2**14, 2**20


def _write_mat(file: BinaryIO, values: np.ndarray) -> None:
    import scipy.io

    scipy.io.savemat(file, {"patterns": values})


def _write_workbook(file: BinaryIO, values: np.ndarray) -> None:
    import openpyxl

    rows = values.reshape(len(values), -1)
    if rows.shape[1] > _SHEET_COLUMNS or len(rows) > _SHEET_ROWS:
        raise ValueError(f"results of shape {rows.shape} do not fit on a sheet; write .npy or .csv")
    if not survives(torch.from_numpy(rows), torch.float64):
        raise ValueError("a sheet would round these integers; write .npy or .csv")
    book = openpyxl.Workbook()
    for number, row in enumerate(rows.astype(np.float64).tolist(), 1):
        for column, value in enumerate(row, 1):
            # openpyxl would round a number to 16 digits, but it writes text as it is.
            book.worksheets[0].cell(number, column, repr(value).removesuffix(".0")).data_type = "n"
    book.save(file)


_WRITERS: dict[str, Callable[[BinaryIO, np.ndarray], object]] = {
    ".npy": np.save,
    ".npz": lambda file, values: np.savez(file, patterns=values),
    ".pt": lambda file, values: torch.save(torch.from_numpy(values), file),
    ".pth": lambda file, values: torch.save(torch.from_numpy(values), file),
    ".mat": _write_mat,
    ".xlsx": _write_workbook,
}


@dataclass(frozen=True)
class Results:
    """Where and how what `memory` makes of the `probes` is written."""

    out: Path
    probes: PatternFile
    memory: Memory

    @property
    def scale(self) -> PictureScale | None:
        """How the results become pictures, if they do."""
        if self.out.suffix.lower() in {*_WRITERS, *_DELIMITERS}:
            return None
        if self._are_patterns:
            return self.probes.pictures and PictureScale.of(self.memory)
        return PictureScale.of_targets(self.memory)

    @property
    def in_folder(self) -> bool:
        """Whether `out` is a folder of pictures."""
        style = self.probes.pictures
        return self.scale is not None and (style.folder if style else len(self.probes.values) > 1)

    def paths(self) -> list[Path]:
        """The files that `contents` fills. Pictures are PNG, because JPEG would alter them."""
        suffix, scale = self.out.suffix.lower(), self.scale
        if scale is None:
            same_format = (
                self.probes.text and suffix == self.probes.files[0].suffix.lower() != ".gz"
            )
            if suffix and not same_format and suffix not in {*_WRITERS, *_DELIMITERS}:
                known = ", ".join([".csv", ".tsv", ".txt", *_WRITERS])
                raise ValueError(f"{self.out} is misnamed: these results can be written as {known}")
            return [self.out]
        ending = ".png" if scale.white else ".tif"
        if self.in_folder:
            # Only the names of picture files are known to be safe and distinct as paths.
            names = self.probes.pictures and self.probes.names
            names = names or tuple(map(str, range(len(self.probes.values))))
            return [self.out / f"{name}{ending}" for name in names]
        if suffix != ending:
            raise ValueError(f"the result is a picture, so {self.out} must end in {ending}")
        return [self.out]

    def contents(self, states: Tensor) -> dict[Path, bytes]:
        """The bytes of each file, for `states` (count, *output_shape)."""
        paths, scale = self.paths(), self.scale
        if scale is not None:
            pixels = scale.pixels(states, self.probes.layout)
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                map_function = pool.map if pixels[0].size > THREADED_PIXELS else map
                pictures = map_function(partial(picture_bytes, white=scale.white), pixels)
                return dict(zip(paths, pictures, strict=True))
        states = states.cpu().float() if states.dtype == torch.bfloat16 else states.cpu()
        values, suffix = states.contiguous().numpy(), self.out.suffix.lower()
        if self._are_patterns and not self.probes.pictures:
            values = values.reshape(len(values), *self.probes.layout)
        if suffix in _WRITERS or not (suffix or self.probes.text):
            return {self.out: bytes_of(lambda file: _WRITERS[suffix or ".npy"](file, values))}
        return {self.out: self._text(values, self._style(suffix))}

    @property
    def _are_patterns(self) -> bool:
        return self.memory.targets is None and self.memory.output_shape == self.memory.shape

    def _style(self, suffix: str) -> TextStyle:
        style, usual = self.probes.text, _DELIMITERS.get(suffix, " ")
        if style is None or not self._are_patterns:
            return TextStyle(usual)
        same = suffix in ("", self.probes.files[0].suffix.lower())
        # Where a comma is the decimal mark, .csv means semicolons.
        return style if same or (suffix, style.delimiter) == (".csv", ";") else TextStyle(usual)

    def _text(self, values: np.ndarray, style: TextStyle) -> bytes:
        # Many probes come to few patterns, and formatting numbers is slow, so each is done once.
        distinct = RowIndex(torch.from_numpy(values).reshape(len(values), -1))
        values = values[distinct.first.numpy()]
        levels, delimiter = self.memory.levels, style.delimiter
        drawn = bool(style.symbols) and levels is not None and len(levels) == 2
        if levels is not None and drawn:
            values = values > levels.middle
        is_integer = values.dtype.kind != "f" or np.array_equal(values, values.round())
        if not delimiter and not (is_integer and values.min() >= 0 and values.max() <= 9):
            delimiter = " "
        grids = style.grids and values.ndim == 3
        save = partial(np.savetxt, fmt="%d" if is_integer else "%s", delimiter=delimiter)
        if grids:
            texts = [bytes_of(partial(save, X=grid)) for grid in values]
        else:
            texts = bytes_of(partial(save, X=values.reshape(len(values), -1))).splitlines(True)
        data = (b"\n" if grids else b"").join([texts[index] for index in distinct.groups.tolist()])
        return (
            data.decode().translate(str.maketrans("01", style.symbols)).encode() if drawn else data
        )

"""The table of readers for files that are not pictures."""

import gzip
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from hamtorch.io.arrays import read_idx, read_mat, read_npy, read_npz, read_pt
from hamtorch.io.options import Options, ReadError
from hamtorch.io.source import PatternFile
from hamtorch.io.text import read_text
from hamtorch.io.workbooks import read_workbook


class Format(NamedTuple):
    """A reader, how its files start and are named, and which of the options it takes."""

    read: Callable[[BinaryIO, Options], PatternFile]
    signature: bytes
    suffixes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


def _refuse(reason: str, file: BinaryIO, options: Options) -> PatternFile:
    raise ReadError(f"it is {reason}; save its arrays as .npz")


_TEXT = Format(read_text, b"", options=("rows", "decimal", "encoding"))
_FORMATS = (
    Format(read_npy, rb"\x93NUMPY", (".npy",)),
    Format(read_npz, rb"PK\x03\x04.{26}[^\0]*?\.npy", (".npz",), ("array",)),
    Format(read_pt, rb"PK\x03\x04.*data\.pkl|\x80\x02\x8a\nl\xfc", (".pt", ".pth"), ("array",)),
    Format(
        read_workbook,
        rb"PK\x03\x04.{26}(\[Content_Types]|docProps/|_rels/|xl/)",
        (".xlsx", ".xlsm"),
        ("array", "rows", "decimal"),
    ),
    # MATLAB's -ascii option writes text under the suffix .mat. Version 4 has only numbers.
    Format(read_mat, rb"MATLAB \d\.\d MAT|..\0\0.{8}[\0\x01]\0\0\0[^\0]\0\0\0\w", (), ("array",)),
    Format(read_idx, rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]"),
    Format(partial(_refuse, "a Matrix Market file"), rb"%%MatrixMarket"),
    Format(
        partial(_refuse, "a pickle, and loading one could run code"),
        rb"\x80[\x02-\x05]|\([dl]p\d\n",
        (".pkl", ".pickle", ".joblib"),
    ),
)


def read_file(path: Path, options: Options) -> PatternFile:
    """The values in a file, which may be gzipped, in the shape that it gives them."""
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            start, suffix = file.peek(256)[:256], Path(path.name.lower().removesuffix(".gz")).suffix
            matches = [entry for entry in _FORMATS if re.match(entry.signature, start, re.DOTALL)]
            matches += [entry for entry in _FORMATS if suffix in entry.suffixes]
            entry = next(iter(matches), _TEXT)
            refuse_unused(options, "this format", "label_column", *entry.options)
            return replace(entry.read(file, options), files=(path,))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ReadError(f"it is not a whole gzip file ({error})") from None


def refuse_unused(options: Options, what: str, *used: str) -> None:
    """Raise if `options` has one for tables or arrays that is not among those `used`."""
    for name in ("label_column", "rows", "array", "decimal", "encoding"):
        if name not in used and getattr(options, name) is not None:
            raise ReadError(f"{name}= does not apply to {what}")

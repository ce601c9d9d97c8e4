"""The one reader of pattern files: it tells the format, and hands the file to that one's reader."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from hamtorch.io import arrays
from hamtorch.io.folders import holds_pictures
from hamtorch.io.images import read_pictures
from hamtorch.io.options import MAX_VALUES, AmbiguityError, Options
from hamtorch.io.scales import PictureScale
from hamtorch.io.shapes import in_shape
from hamtorch.io.source import PatternFile
from hamtorch.io.text import read_text
from hamtorch.nn.base import Memory
from hamtorch.patterns.frames import HEADINGS
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath

MAX_BYTES = 8 * MAX_VALUES + 2**16
_NPY, _GZIP, _ZIP = b"\x93NUMPY", b"\x1f\x8b", b"PK\x03\x04"


def read_patterns(
    path: StrPath,
    *,
    shape: int | Sequence[int] | None = None,
    label_column: str | int | None = None,
    rows: str | None = None,
    array: str | None = None,
    decimal: str | None = None,
    size: int | str | None = None,
    grey: bool = False,
    depth: int | None = None,
    gaps: bool = False,
    like: Memory | None = None,
) -> PatternFile:
    """Read the patterns in a table, an array file, a picture or a folder of pictures.

    Nothing is dropped, merged or rounded unasked. Where a file could mean two things, the error
    names the ambiguity and the argument that settles it.

    Args:
        path: Text, `.xlsx`, `.npy`, `.npz`, `.pt`, `.mat` or idx, also gzipped; or pictures.
        shape: The shape of one pattern, such as (7, 5) for 7 rows of 5.
        label_column: The column that names the patterns: "first", "last", its heading or its
            number from 1; or "none" to keep every column of numbers.
        rows: The lines of a table that hold the patterns, such as "2:7" or "2:", from 1.
        array: The array or sheet to read from a file of several; "all" if each array is a pattern.
        decimal: "point" or "comma", the mark that starts the decimals of a number in text.
        size: Resize pictures to this many pixels a side, or to such as "48x32", width first.
        grey: Make colour pictures grey.
        depth: 8 scales pictures of 16 bits to 0 to 255.
        gaps: Allow blank cells, NaN and `?`, which become NaN.
        like: A memory that these are probes for. They get its shape, and pictures its size,
            colour and range of values.

    Returns:
        The tensor `values`, the patterns' `names` or None, and lists of what was `left_out` and
        of any `changes`. Its `summary()` says all that in a few lines.

    Raises:
        ValueError: If the file is faulty or ambiguous, or if different inputs would become the
            same pattern.

    Shape:
        `values`: (count, *shape).

    Example:
        >>> import pathlib, tempfile
        >>> import hamtorch as ham
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "letters.csv")
        ...     _ = path.write_text("T,1,1,0,1\\nL,1,0,1,1\\n")
        ...     letters = ham.read_patterns(path, shape=(2, 2), label_column="first")
        >>> letters.names, letters.values[0].tolist()
        (('T', 'L'), [[1.0, 1.0], [0.0, 1.0]])
    """
    path = Path(path)
    path.stat()
    pictures = holds_pictures(path)
    if not pictures and (size is not None or grey or depth is not None):
        raise ValueError(f"size=, grey= and depth= are for pictures, and {path} holds none")
    if decimal not in (None, "point", "comma"):
        raise ValueError(f'decimal= must be "point" or "comma", got {decimal!r}')
    if depth not in (None, 8):
        raise ValueError(f"depth= can only be 8, got {depth!r}")
    sides: Any = [shape] if isinstance(shape, Integral) else shape
    options = Options(
        shape=None if shape is None else tuple(check_integer("shape=", side, 1) for side in sides),
        label_column=None if label_column is None else str(label_column),
        rows=None if rows is None else _line_range(rows),
        array=array,
        decimal=decimal,
        size=None if size is None else _picture_size(size),
        colour=False if grey else None,
        white=None if depth is None else 255,
        gaps=gaps,
        expected=None if like is None else like.shape,
        headings=None if like is None else like.settings.get(HEADINGS),
    )
    if like is None:
        return read_with(path, options).checked_distinct()
    if pictures:
        scale = PictureScale.of(like)
        source = scale.patterns(read_with(path, scale.options(options)))
    else:
        source = read_with(path, options)
        if source.text and source.text.symbols and like.levels and len(like.levels) == 2:
            low, high = like.levels.values.tolist()
            drawn = source.values.to(like.levels.values.dtype)
            source = replace(source, values=low * (1 - drawn) + high * drawn)
    with _naming(path):
        return in_shape(source, Options(expected=like.shape))


def read_with(path: Path, options: Options) -> PatternFile:
    """`read_patterns`, once its arguments are checked."""
    # Infinities are reported by their position, after whatever arithmetic they upset.
    with _naming(path), np.errstate(all="ignore"):
        if holds_pictures(path):
            _refuse_unused(options, "pictures", "label_column", "rows", "array", "decimal")
            source = read_pictures(path, options)
        else:
            source = replace(_read_file(path, options), files=(path,))
        source = in_shape(source, options)
        if source.values.is_floating_point():
            _check_finite(source, options.gaps)
        return source


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except AmbiguityError as error:
        raise type(error)(f"{path}: {error.reason}", error.remedy) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_file(path: Path, options: Options) -> PatternFile:
    with path.open("rb") as file:
        start = file.peek(8)[:8]
        if start.startswith(_NPY) and path.is_file():
            _refuse_unused(options, "an array", "rows", "array", "decimal")
            return arrays.read_npy(path, options)
        try:
            too_large = path.stat().st_size > MAX_BYTES
            data = (
                b""
                if too_large
                else _all_of(gzip.GzipFile(fileobj=file) if start[:2] == _GZIP else file)
            )
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"it is not a whole gzip file ({error})") from None
    if too_large or len(data) > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES:,} bytes")
    if not data:
        raise ValueError("the file is empty")
    reader, unused = _reader(data, Path(path.name.lower().removesuffix(".gz")).suffix)
    _refuse_unused(options, "this format", *unused)
    return reader(data, options)


def _all_of(file: Any) -> bytes:
    parts: list[bytes] = []
    while sum(map(len, parts)) <= MAX_BYTES and (part := file.read(2**27)):
        parts.append(part)
    return b"".join(parts)


def _reader(data: bytes, suffix: str) -> tuple[Callable[[bytes, Options], PatternFile], list[str]]:
    """The reader of a file that starts as `data` does, and the options that it has no use for."""
    zipped, for_tables = data.startswith(_ZIP), ["rows", "decimal"]
    if data.startswith(_NPY) or (suffix == ".npy" and not zipped):
        return arrays.read_npy, [*for_tables, "array"]
    if suffix in (".pt", ".pth"):
        return arrays.read_pt, for_tables
    if suffix in (".xlsx", ".xlsm") or (zipped and b"xl/workbook" in data[-(2**16) :]):
        from hamtorch.io.workbooks import read_workbook

        return read_workbook, []
    if suffix == ".npz" or (zipped and b".npy" in data[:256]):
        return arrays.read_npz, for_tables
    # MATLAB's -ascii option writes text under the same suffix.
    if data.startswith(b"MATLAB ") or (suffix == ".mat" and b"\0" in data[:20]):
        return arrays.read_mat, for_tables
    if data[:2] == b"\0\0" and len(data) > 4 and data[2] in arrays.IDX_TYPES:
        return arrays.read_idx, [*for_tables, "array"]
    return read_text, ["array"]


def _refuse_unused(options: Options, what: str, *names: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ValueError(f"{name}= does not apply to {what}")


def _check_finite(source: PatternFile, gaps: bool) -> None:
    # A sum is finite only if every value is, and it is far quicker to find.
    if source.values.sum().isfinite():
        return
    wrong = source.values.isinf() if gaps else ~source.values.isfinite()
    for index, *_ in wrong.nonzero()[:1].tolist():
        if source.values[index].isinf().any():
            raise ValueError(f"{source.name_of(index)} holds infinity")
        remedy = "probes may have unknown values, with gaps=True"
        raise AmbiguityError(f"{source.name_of(index)} holds NaN", remedy)


def _line_range(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"(\d*)[:-](\d*)", str(text))
    if match is None or (match[2] and not 0 < int(match[1] or 1) <= int(match[2])):
        raise ValueError(f"rows= must be a first and last line, such as 2:7 or 2:, got {text!r}")
    return int(match[1] or 1), int(match[2]) if match[2] else None


def _picture_size(size: int | str) -> tuple[int, int]:
    """(height, width) from such as 32 or "48x32", which gives the width first."""
    sides = re.split("[x×]", str(size).lower())
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise ValueError(f"size= must be such as 32 or 48x32, got {size!r}")
    return int(sides[-1]), int(sides[0])

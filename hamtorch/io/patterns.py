"""The one reader of pattern files, folders and lists of files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hamtorch.io.arrays import stacked
from hamtorch.io.folders import Listing, Paths, is_collection, list_files
from hamtorch.io.formats import read_file, refuse_unused
from hamtorch.io.hints import hints_for
from hamtorch.io.images import read_pictures
from hamtorch.io.options import GapError, NoNumbersError, Options, ReadError, check_value_count
from hamtorch.io.scales import PictureScale
from hamtorch.io.shapes import in_shape
from hamtorch.io.source import PatternFile
from hamtorch.nn.base import Memory
from hamtorch.patterns.frames import HEADINGS
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath


def read_patterns(
    path: StrPath | Sequence[StrPath],
    *,
    shape: int | Sequence[int] | None = None,
    label_column: str | int | None = None,
    rows: str | None = None,
    array: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    size: int | str | None = None,
    grey: bool = False,
    depth: int | None = None,
    white: int | None = None,
    background: int | None = None,
    gaps: bool = False,
    like: Memory | None = None,
    by_position: bool = False,
) -> PatternFile:
    """Read the patterns in a table, an array file, a picture, or several files.

    A number is data: only a file's structure, such as words, headings and comments, sets anything
    aside. Where a file could mean two things, the error names the argument that settles it.

    Args:
        path: Text, `.xlsx`, `.npy`, `.npz`, `.pt`, `.mat` or idx, also gzipped; or a picture.
            A folder or a list of paths has one pattern a file.
        shape: The shape of one pattern, such as (7, 5) for 7 rows of 5.
        label_column: The column that names the patterns: "first", "last", its heading or its
            number from 1. A range such as "257:267" is left out, and "none" keeps every column
            of numbers.
        rows: The lines of a table that hold the patterns, such as "2:7" or "2:", from 1.
        array: The array or sheet to read from a file of several; "all" if each array is a pattern.
        decimal: "point" or "comma", the mark that starts the decimals of a number in text.
        encoding: That of text, such as "cp1252". By default it is detected.
        size: Resize pictures to this many pixels a side, or to such as "48x32", width first.
        grey: Make colour pictures grey.
        depth: 8 scales pictures of 16 bits to 0 to 255.
        white: The value of white in pictures of 16 bits, such as 4095; by default 65535.
        background: The grey from 0 to 255 behind transparent pixels; by default white.
        gaps: Allow blank cells, NaN and `?`, which become NaN.
        like: A memory that these are probes for. They get its shape, and pictures its size,
            colour and range of values.
        by_position: Take the columns as they stand, whatever their headings.

    Returns:
        The tensor `values`, the patterns' `names` or None, and lists of what was `left_out`, of
        any `changes`, and of `hints` at other readings. Its `summary()` says all that.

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
    paths = Path(path) if isinstance(path, str | os.PathLike) else [Path(part) for part in path]
    if not paths:
        raise ValueError("path must name at least one file")
    listing = list_files(paths)
    if not listing.pictures and (grey or {size, depth, white, background} != {None}):
        raise ValueError(
            f"size=, grey=, depth=, white= and background= are for pictures, and {_called(paths)} "
            "holds none"
        )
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
        encoding=encoding,
        size=picture_size(size),
        colour=False if grey else None,
        scale_to=None if depth is None else 255,
        white=None if white is None else check_integer("white=", white, 1, 65535),
        background=None if background is None else check_integer("background=", background, 0, 255),
        gaps=gaps,
        by_position=by_position,
        expected=None if like is None else like.shape,
        headings=None if like is None or by_position else like.settings.get(HEADINGS),
    )
    if like is None:
        return read_with(paths, options, listing).checked_distinct()
    if listing.pictures:
        scale = PictureScale.of(like)
        source = scale.patterns(read_with(paths, scale.options(options), listing))
    else:
        source = read_with(paths, options, listing)
        if source.text and source.text.symbols and like.levels and len(like.levels) == 2:
            low, high = like.levels.values.tolist()
            drawn = source.values.to(like.levels.values.dtype)
            source = replace(source, values=low * (1 - drawn) + high * drawn)
    with _naming(paths):
        return in_shape(source, Options(expected=like.shape))


def read_with(paths: Paths, options: Options, listing: Listing | None = None) -> PatternFile:
    """`read_patterns`, once its arguments are checked."""
    listing = listing or list_files(paths)
    # Infinities are reported by their position, after whatever arithmetic they upset.
    with _naming(paths), np.errstate(all="ignore"):
        if listing.pictures:
            refuse_unused(options, "pictures")
            source = read_pictures(listing.files, options)
            if is_collection(paths) and source.pictures:
                source = replace(source, pictures=source.pictures._replace(folder=True))
        elif isinstance(paths, Path) and not is_collection(paths):
            source = read_file(paths, options)
            source = replace(source, hints=(*source.hints, *hints_for(source, options)))
        else:
            source = _one_pattern_each(listing.files, options, skips=isinstance(paths, Path))
        source = in_shape(replace(source, left_out=(*listing.others, *source.left_out)), options)
        if source.values.is_floating_point():
            _check_finite(source, options.gaps)
        return source


def _one_pattern_each(files: dict[str, Path], options: Options, skips: bool) -> PatternFile:
    """The stack of what `files` hold. If it `skips`, those without numbers are left out."""
    parts: dict[str, PatternFile] = {}
    left_out: list[str] = []
    for name, path in files.items():
        with _naming(Path(path.name)):
            try:
                part = read_file(path, options)
            except NoNumbersError:
                if not skips:
                    raise
                left_out.append(f"{path.name}, which has no numbers")
                continue
            options = replace(options, headings=options.headings or part.headings)
            shape = tuple(part.values.squeeze().shape)
            part = in_shape(part, options if options.widths else Options(shape=shape))
            first = next(iter(parts.values()), part)
            if len(part.values) > 1:
                raise ReadError(f"it holds {len(part.values):,} patterns, where each file is one")
            if part.values.shape != first.values.shape:
                raise ReadError(
                    f"its shape is {shape}, but that of {first.files[0].name} is "
                    f"{tuple(first.values.shape[1:])}",
                    "each file is one pattern, so join any tables of several; or give shape=",
                )
        parts[name] = part
        check_value_count(len(parts) * part.values.numel(), f"the size of {len(parts):,} files")
        left_out += [f"{note} of {path.name}" for note in part.unnamed().left_out]
    if not parts:
        raise ReadError("the folder has no pictures, tables or arrays")
    return replace(
        first,
        values=torch.from_numpy(stacked([part.values.numpy()[0] for part in parts.values()])),
        form="one file each",
        names=tuple(parts),
        left_out=tuple(left_out),
        changes=tuple({change: None for part in parts.values() for change in part.changes}),
        files=tuple(part.files[0] for part in parts.values()),
        text=first.text and first.text._replace(grids=len(first.layout) == 2),
    )


def _called(paths: Paths) -> str:
    return str(paths) if isinstance(paths, Path) else f"the list of {len(paths):,} files"


@contextmanager
def _naming(paths: Paths) -> Iterator[None]:
    try:
        yield
    except ReadError as error:
        raise type(error)(f"{_called(paths)}: {error.reason}", error.remedy) from None
    except ValueError as error:
        raise ValueError(f"{_called(paths)}: {error}") from None


def _check_finite(source: PatternFile, gaps: bool) -> None:
    # A sum is finite only if every value is, and it is far quicker to find.
    if source.values.sum().isfinite():
        return
    wrong = source.values.isinf() if gaps else ~source.values.isfinite()
    if wrong.any():
        index = int(wrong.nonzero()[0, 0])
        if source.values[index].isinf().any():
            raise ValueError(f"{source.name_of(index)} holds infinity")
        remedy = "probes may have unknown values, with gaps=True"
        raise GapError(f"{source.name_of(index)} holds NaN", remedy)


def _line_range(text: str) -> tuple[int, int | None]:
    match = re.fullmatch(r"(\d*)[:-](\d*)", str(text))
    if match is None or (match[2] and not 0 < int(match[1] or 1) <= int(match[2])):
        raise ValueError(f"rows= must be a first and last line, such as 2:7 or 2:, got {text!r}")
    return int(match[1] or 1), int(match[2]) if match[2] else None


def picture_size(size: int | str | None) -> tuple[int, int] | None:
    """(height, width) from such as 32 or "48x32", which gives the width first."""
    if size is None:
        return None
    sides = re.split("[x×]", str(size).lower())
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise ValueError(f"size= must be such as 32 or 48x32, got {size!r}")
    return int(sides[-1]), int(sides[0])

"""Finds the pictures in a folder, and names them."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

from PIL import Image

# Pillow only recognises the first five, and runs another program to draw EPS.
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS"}


@cache
def picture_formats() -> tuple[str, ...]:
    """The names of the formats that Pillow decodes itself."""
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PICTURES)


@cache
def picture_suffixes() -> frozenset[str]:
    """Their suffixes, in lower case."""
    formats = {*picture_formats(), "MPO"}
    return frozenset(end for end, name in Image.registered_extensions().items() if name in formats)


def holds_pictures(path: Path) -> bool:
    """Whether `path` is a picture or a folder."""
    return path.is_dir() or path.suffix.lower() in picture_suffixes()


def pictures_under(folder: Path) -> tuple[dict[str, Path], list[str]]:
    """The pictures in `folder` and below by name, with 2 before 10, and all else that is there."""
    pictures: list[tuple[str, Path]] = []
    others: list[str] = []
    visited = set()

    def visit(directory: Path, prefix: str) -> None:
        visited.add(directory.resolve())
        with os.scandir(directory) as entries:
            ordered = sorted(entries, key=lambda entry: (_counting(entry.name), entry.name))
        for entry in ordered:
            path, name = directory / entry.name, prefix + entry.name
            if entry.name.startswith((".", "__MACOSX")):
                others.append(name)
            elif entry.is_dir() and path.resolve() not in visited:
                visit(path, f"{name}/")
            elif entry.is_file() and path.suffix.lower() in picture_suffixes():
                pictures.append((name, path))
            else:
                others.append(name)

    visit(folder, "")
    stems = [name.rpartition(".")[0] for name, _ in pictures]
    uses = Counter(label.lower() for label in [*stems, *(name for name, _ in pictures)])
    named = zip(stems, pictures, strict=True)
    return {stem if uses[stem.lower()] == 1 else name: path for stem, (name, path) in named}, others


def _counting(name: str) -> str:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name.lower())

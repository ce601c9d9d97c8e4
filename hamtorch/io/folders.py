"""Finds the files in a folder or a list, and names them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hamtorch.io.images import is_sheet, picture_suffixes

Paths = Path | Sequence[Path]


class Listing(NamedTuple):
    """The `files` to read by their patterns' names, the `others`, and if those are `pictures`."""

    files: dict[str, Path]
    others: list[str]
    pictures: bool


def is_collection(paths: Paths) -> bool:
    """Whether `paths` is a folder or a list, and so has one pattern a file."""
    return not isinstance(paths, Path) or paths.is_dir()


def list_files(paths: Paths) -> Listing:
    """The files that `paths` names. Where a folder has pictures, its other files are left out."""
    paths = [paths] if isinstance(paths, Path) else paths
    folders = [path.resolve() if path.is_dir() else path.parent.resolve() for path in paths]
    root = Path(os.path.commonpath(folders))
    found: dict[str, Path] = {}
    for path, folder in zip(paths, folders, strict=True):
        path.stat()
        prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        found |= dict(_walk(path, prefix, set())) if path.is_dir() else {prefix + path.name: path}
    given = {*paths}
    files = {
        name: path
        for name, path in found.items()
        if path in given or (not _is_hidden(path.name) and path.is_file())
    }
    pictures = {name for name, path in files.items() if path.suffix.lower() in picture_suffixes()}
    has_pictures = any(files[name] in given or not is_sheet(files[name]) for name in pictures)
    files = {
        name: path
        for name, path in files.items()
        if (name in pictures) == has_pictures or path in given
    }
    stems = [re.sub(r"(?i)(?<=[^/])\.[^./]*(\.gz)?$", "", name) for name in files]
    uses = Counter(label.lower() for label in [*stems, *(set(files) - set(stems))])
    named = {
        stem if uses[stem.lower()] == 1 else name: path
        for stem, (name, path) in zip(stems, files.items(), strict=True)
    }
    return Listing(named, [name for name in found if name not in files], has_pictures)


def _walk(folder: Path, prefix: str, visited: set[Path]) -> Iterator[tuple[str, Path]]:
    """All that is in `folder` and below, by name, with 2 before 10."""
    visited.add(folder.resolve())
    with os.scandir(folder) as entries:
        ordered = sorted(entries, key=lambda entry: (_counting(entry.name), entry.name))
    for entry in ordered:
        path = folder / entry.name
        if entry.is_dir() and not _is_hidden(entry.name) and path.resolve() not in visited:
            yield from _walk(path, f"{prefix}{entry.name}/", visited)
        else:
            yield prefix + entry.name, path


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "~$"))


def _counting(name: str) -> str:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name.lower())

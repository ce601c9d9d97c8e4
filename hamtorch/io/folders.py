"""Finds the files in a folder or a list, and names them."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hamtorch.io.images import is_sheet, picture_suffixes

Paths = Path | Sequence[Path]
_SUFFIX = re.compile(r"(?i)(?<=[^/])\.[^./]*(\.gz)?$")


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
    folders = [(path if path.is_dir() else path.parent).resolve() for path in paths]
    root = os.path.commonpath(folders)
    listed: dict[str, Path] = {}
    found: dict[str, Path | None] = {}
    for path, folder in zip(paths, folders, strict=True):
        path.stat()
        prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        if path.is_dir():
            found.update(_walk(path, prefix, set()))
        else:
            found[prefix + path.name] = listed[prefix + path.name] = path
    files = {name: path for name, path in found.items() if path}
    pictures = {name for name, path in files.items() if path.suffix.lower() in picture_suffixes()}
    has_pictures = any(name in listed or not is_sheet(files[name]) for name in pictures)
    names = [name for name in files if name in listed or (name in pictures) == has_pictures]
    stems = [_SUFFIX.sub("", name) for name in names]
    uses = Counter(label.lower() for label in [*stems, *({*names} - {*stems})])
    named = {
        stem if uses[stem.lower()] == 1 else name: files[name]
        for stem, name in zip(stems, names, strict=True)
    }
    return Listing(named, sorted(found.keys() - {*names}, key=_counting), has_pictures)


def _walk(folder: Path, prefix: str, visited: set[Path]) -> Iterator[tuple[str, Path | None]]:
    """The names in `folder` and below, with 2 before 10, and the paths of its visible files."""
    visited.add(folder.resolve())
    with os.scandir(folder) as entries:
        ordered = sorted(entries, key=lambda entry: (_counting(entry.name), entry.name))
    for entry in ordered:
        path, is_visible = folder / entry.name, not entry.name.startswith((".", "__MACOSX", "~$"))
        if is_visible and entry.is_dir() and path.resolve() not in visited:
            yield from _walk(path, f"{prefix}{entry.name}/", visited)
        else:
            yield prefix + entry.name, path if is_visible and entry.is_file() else None


def _counting(name: str) -> str:
    return re.sub(r"\d+", lambda run: run[0].zfill(20), name.lower())

"""Writes that never damage what is already on disk."""

import errno
import itertools
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def check_writable(path: StrPath, *, overwrite: bool, sources: Iterable[StrPath] = ()) -> Path:
    """Raise now if a later write to `path` would fail, or would replace something unasked.

    It may never replace one of the `sources` that the result is made from.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder, where a file is needed", str(path))
    if any(path.resolve() == Path(source).resolve() for source in sources):
        raise FileExistsError(errno.EEXIST, "is an input, so it cannot be the output", str(path))
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(errno.EEXIST, "already exists; --overwrite replaces it", str(path))
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot write there ({error.strerror})", str(path)) from None
    return path


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, whole, when the block ends without an error.

    The scratch path is beside the target, because a rename is atomic only within a file system.
    """
    path = Path(path)
    scratch = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: StrPath, data: object) -> None:
    """Write `data` whole, as JSON."""
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(data, indent=1), encoding="utf-8")


def new_run_folder(logdir: StrPath, name: str) -> Path:
    """Create `logdir/name-date-time`, numbered if taken, so that no two runs share a folder."""
    Path(logdir).mkdir(parents=True, exist_ok=True)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    attempts = itertools.count(2)
    folder = Path(logdir, stem)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = Path(logdir, f"{stem}-{next(attempts)}")
        else:
            return folder

"""Writes that never damage what is already on disk."""

import errno
import itertools
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def check_writable(path: StrPath, *, overwrite: bool) -> Path:
    """Raise now if a later write to `path` would fail, or would replace something unasked."""
    path = Path(path)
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
    The block may create a file or a folder there.
    """
    path = Path(path)
    scratch = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        if scratch.is_dir():
            shutil.rmtree(scratch)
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

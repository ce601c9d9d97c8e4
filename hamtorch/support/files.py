"""Writes that never damage what is already on disk."""

import errno
import io
import itertools
import json
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]

_SCRATCH_PREFIX = ".partial-"


def check_writable(path: StrPath, *, overwrite: bool, sources: Iterable[StrPath] = ()) -> Path:
    """Raise now if a later write to `path` would fail, or would replace something unasked.

    It may never replace one of the `sources` that the result is made from.
    """
    check_all_writable([Path(path)], overwrite=overwrite, sources=sources)
    return Path(path)


def check_all_writable(
    paths: Iterable[Path], *, overwrite: bool, sources: Iterable[StrPath] = ()
) -> None:
    """`check_writable` for each of `paths`, in time that grows with the paths plus the sources."""
    # Inodes see through links, and through file systems that ignore case.
    inputs = {_inode(source) for source in sources} - {None}
    folders = set()
    for path in paths:
        folder = _resolve_file(path).parent
        if _inode(path) in inputs:
            raise FileExistsError(
                errno.EEXIST, "is an input, so it cannot be the output", str(path)
            )
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError(
                errno.EEXIST, "already exists; overwrite=True replaces it", str(path)
            )
        if folder not in folders:
            folders.add(folder)
            try:
                # Not `tempfile`, which on Windows can retry a refusal without end.
                scratch = _scratch_in(folder)
                scratch.touch(exist_ok=False)
                scratch.unlink()
            except OSError as error:
                reason = f"cannot write there ({error.strerror})"
                raise OSError(error.errno, reason, str(path)) from None


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that atomically becomes `path` when the block ends without an error.

    A symbolic link stays a link, and a replaced file keeps its permissions and owner. The writer
    must report its own errors: `np.save` and Pillow can lose the last one, so give their bytes to
    `write_files` instead.
    """
    with _replacing([Path(path)]) as (scratch,), _errors_naming(path):
        yield scratch


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file atomically. If any cannot be written, none is replaced."""
    with _replacing(list(contents)) as scratches:
        for scratch, (path, data) in zip(scratches, contents.items(), strict=True):
            with _errors_naming(path):
                scratch.write_bytes(data)


def bytes_of(write: Callable[[BinaryIO], object]) -> bytes:
    """What `write(file)` writes, such as `lambda file: np.save(file, array)`."""
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def write_json(path: StrPath, data: object) -> None:
    """Write `data` atomically, as JSON."""
    write_files({Path(path): json.dumps(data, indent=1).encode()})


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


@contextmanager
def _replacing(paths: list[Path]) -> Iterator[list[Path]]:
    """Yield empty files beside `paths`, since a rename is atomic only within a file system."""
    targets = [_resolve_file(path) for path in paths]
    scratches, originals = [], []
    try:
        for path, target in zip(paths, targets, strict=True):
            scratch = _scratch_in(target.parent, path.suffix)
            scratches.append(scratch)
            with _errors_naming(path):
                # A private file's next version must be private while it is written, too.
                scratch.touch(0o600 if target.exists() else 0o666)
                originals.append((target if target.exists() else scratch).stat())
        yield scratches
        for path, scratch, original in zip(paths, scratches, originals, strict=True):
            with _errors_naming(path):
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
                _copy_permissions(original, scratch)
        for path, scratch, target in zip(paths, scratches, targets, strict=True):
            with _errors_naming(path):
                scratch.replace(target)
    finally:
        for scratch in scratches:
            with suppress(OSError):
                scratch.unlink()


def _scratch_in(folder: Path, suffix: str = "") -> Path:
    return folder / f"{_SCRATCH_PREFIX}{secrets.token_hex(8)}{suffix}"


def _copy_permissions(original: os.stat_result, path: Path) -> None:
    # Only root can give a file away, and some file systems have no owners or permissions.
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, original.st_gid)
            os.chown(path, original.st_uid, -1)
    with suppress(PermissionError):
        path.chmod(stat.S_IMODE(original.st_mode))


@contextmanager
def _errors_naming(path: StrPath) -> Iterator[None]:
    """Blame `path` for errors that name a scratch file, or no file at all."""
    try:
        yield
    except OSError as error:
        if error.strerror and (error.filename is None or _SCRATCH_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _resolve_file(path: Path) -> Path:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder, where a file is needed", str(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "is a device or a pipe, where a file is needed", str(path))
    return Path(os.path.realpath(path))


def _inode(path: StrPath) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino

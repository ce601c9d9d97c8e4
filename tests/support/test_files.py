import errno
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hamtorch.support.files import atomic_path, check_writable, new_run_folder, write_files


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_runs_started_at_once_get_folders_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: new_run_folder(tmp_path / "logs", "run"), range(40)))
    assert len(set(folders)) == 40
    assert all(folder.is_dir() for folder in folders)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_replaced_file_keeps_its_permissions_and_its_link(mode, tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(mode)
    link.symlink_to("real")
    with atomic_path(link) as scratch:
        assert mode_of(scratch) == 0o600
        scratch.write_text("new")
    assert (link.is_symlink(), real.read_text(), mode_of(real)) == (True, "new", mode)


def test_a_new_file_gets_the_usual_permissions_whatever_its_writer_does(tmp_path):
    (tmp_path / "usual").touch()
    with atomic_path(tmp_path / "new") as scratch:
        scratch.unlink()
        scratch.touch(0o600)
    assert mode_of(tmp_path / "new") == mode_of(tmp_path / "usual")


def test_on_a_full_disk_no_file_is_replaced(tmp_path):
    resource = pytest.importorskip("resource")
    old = {tmp_path / "small": b"a", tmp_path / "large": b"b"}
    write_files(old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_files({tmp_path / "small": b"c", tmp_path / "large": bytes(2049)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(tmp_path / "large")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old


def test_pipes_and_other_names_of_an_input_are_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"):
        write_files({tmp_path / "pipe": b""})
    (tmp_path / "input").touch()
    (tmp_path / "alias").hardlink_to(tmp_path / "input")
    with pytest.raises(FileExistsError, match="is an input"):
        check_writable(tmp_path / "alias", overwrite=True, sources=[tmp_path / "input"])


def test_a_folder_that_refuses_a_file_is_tried_once_and_a_good_one_is_left_empty(
    tmp_path, monkeypatch
):
    check_writable(tmp_path / "out", overwrite=False)
    assert not list(tmp_path.iterdir())
    attempts = []

    def refuse(path, *_):
        attempts.append(path)
        assert len(attempts) == 1
        raise PermissionError(errno.EACCES, "Permission denied")

    # On Windows, `os.access` ignores a folder's permissions, so `tempfile` blames the name.
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    with pytest.raises(PermissionError, match=r"cannot write there \(Permission denied\).*out"):
        check_writable(tmp_path / "out", overwrite=False)

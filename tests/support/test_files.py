from concurrent.futures import ThreadPoolExecutor

from hamtorch.support.files import new_run_folder


def test_runs_started_at_once_get_folders_of_their_own(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: new_run_folder(tmp_path / "logs", "run"), range(40)))
    assert len(set(folders)) == 40
    assert all(folder.is_dir() for folder in folders)

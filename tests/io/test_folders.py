import numpy as np
import pytest
import torch

import hamtorch as ham

GRIDS = np.random.default_rng(0).integers(0, 2, (4, 5, 5))
GRIDS[:, 0, 0] = 1


def test_a_folder_has_one_pattern_a_file_in_any_format(tmp_path):
    (tmp_path / "more").mkdir()
    np.savetxt(tmp_path / "2.pat", GRIDS[0], "%d")
    np.savetxt(tmp_path / "10.csv.gz", GRIDS[1], delimiter=",")
    np.save(tmp_path / "a.npy", GRIDS[2:3].astype(bool))
    torch.save(torch.from_numpy(GRIDS[3]), tmp_path / "more" / "a.pt")
    (tmp_path / "README").write_text("Our letters\n")
    (tmp_path / ".DS_Store").write_text("1 2\n")
    found = ham.read_patterns(tmp_path)
    assert (found.values.tolist(), found.names) == (GRIDS.tolist(), ("2", "10", "a", "more/a"))
    assert found.left_out == (".DS_Store", "README, which has no numbers")


def test_a_list_keeps_its_order_and_takes_a_shape(tmp_path):
    paths = [tmp_path / name for name in ("z.txt", "a.txt", "b.txt")]
    for path, grid, layout in zip(paths, GRIDS, [(25, 1), (1, 25), (5, 5)], strict=False):
        np.savetxt(path, grid.reshape(layout), "%d")
    assert ham.read_patterns(paths[:2]).values.tolist() == GRIDS[:2].reshape(2, 25).tolist()
    with pytest.raises(ValueError, match=r"b.txt: its shape is \(5, 5\), but that of z.txt"):
        ham.read_patterns(paths)
    found = ham.read_patterns(paths, shape=(5, 5))
    assert (found.values.tolist(), found.names) == (GRIDS[:3].tolist(), ("z", "a", "b"))
    with pytest.raises(ValueError, match=r"z\.txt: it holds 5 patterns"):
        ham.read_patterns(paths, shape=5)


def test_a_file_that_was_listed_is_never_left_out(tmp_path):
    np.save(tmp_path / "a.npy", GRIDS[0])
    (tmp_path / "b.txt").write_text("words\n")
    with pytest.raises(ValueError, match=r"b\.txt: the file has no rows of numbers"):
        ham.read_patterns(sorted(tmp_path.iterdir()))
    with pytest.raises(FileNotFoundError):
        ham.read_patterns([tmp_path / "a.npy", tmp_path / "c.npy"])


def test_files_are_matched_by_their_headings(tmp_path):
    (tmp_path / "a.csv").write_text("age,height\n30,180\n31,181\n")
    (tmp_path / "b.csv").write_text("height,age\n150,60\n151,61\n")
    assert ham.read_patterns(tmp_path).values[1].tolist() == [[60, 150], [61, 151]]


def test_stacking_never_rounds_an_integer(tmp_path):
    (tmp_path / "a.csv").write_text("9007199254740993,1\n")
    (tmp_path / "b.csv").write_text("0.5,1\n")
    with pytest.raises(ValueError, match="too large to keep exactly"):
        ham.read_patterns(tmp_path)

import gzip
import os
import pickle
import struct

import numpy as np
import pytest
import scipy.io
import torch

import hamtorch as ham

PICTURES = np.random.default_rng(0).integers(0, 2, (3, 4, 5), dtype=np.uint8)
LABELS = np.array([7, 2, 4])
IDX = struct.pack(">4B3I", 0, 0, 8, 3, 3, 4, 5) + PICTURES.tobytes()
TENSOR = torch.from_numpy(PICTURES)
WRITERS = {
    "p.npy": lambda path: np.save(path, PICTURES),
    "p.npz": lambda path: np.savez_compressed(path, PICTURES),
    "labelled.npz": lambda path: np.savez(path, x=PICTURES, y=LABELS, note=np.array([print])),
    "p.pt": lambda path: torch.save(TENSOR.bfloat16().requires_grad_(), path),
    "list.pt": lambda path: torch.save(list(TENSOR), path),
    "labelled.pt": lambda path: torch.save((TENSOR, torch.from_numpy(LABELS)), path),
    "labelled.mat": lambda path: scipy.io.savemat(path, {"X": PICTURES, "labels": 1.0 * LABELS}),
    "images-idx3-ubyte": lambda path: path.write_bytes(IDX),
    "images-idx3-ubyte.gz": lambda path: path.write_bytes(gzip.compress(IDX)),
    "p.txt.gz": lambda path: path.write_bytes(gzip.compress(str(PICTURES).encode())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_patterns_and_refuses_a_cut_file(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    found = ham.read_patterns(path)
    assert found.values.tolist() == PICTURES.tolist()
    assert found.names == (("7", "2", "4") if "labelled" in name else None)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{name}: it is not a whole"):
        ham.read_patterns(path)


@pytest.mark.parametrize("dtype", [bool, ">i4", np.uint16, np.float16, np.longdouble])
def test_arrays_of_any_dtype_and_order(dtype, tmp_path):
    np.save(tmp_path / "p.npy", np.asfortranarray(PICTURES.astype(dtype)))
    assert ham.read_patterns(tmp_path / "p.npy").values.tolist() == PICTURES.tolist()


def test_faulty_arrays_name_the_cause(tmp_path, monkeypatch):
    path = tmp_path / "p.npy"
    for array, cause in [
        (np.array([[print]]), "could run code"),
        (np.array([[1, np.nan]]), "NaN"),
        (np.ones((0, 3)), "empty"),
        (np.ones(9), "shape=9"),
        (np.ones((2, 2), complex), "real numbers"),
        (np.full((2, 2), 2**63, np.uint64), "or more"),
    ]:
        np.save(path, array)
        with pytest.raises(ValueError, match=cause):
            ham.read_patterns(path)
    monkeypatch.setattr("hamtorch.io.options.MAX_VALUES", 59)
    for name in ("p.npy", "p.npz", "p.pt", "labelled.mat", "p.txt.gz"):
        WRITERS[name](tmp_path / name)
        with pytest.raises(ValueError, match="past the limit"):
            ham.read_patterns(tmp_path / name)


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-17, reason="long doubles are doubles here")
def test_long_doubles_that_would_be_rounded_are_refused(tmp_path):
    np.save(tmp_path / "p.npy", 1 + np.finfo(np.longdouble).eps * np.eye(2, dtype=np.longdouble))
    with pytest.raises(ValueError, match="long doubles"):
        ham.read_patterns(tmp_path / "p.npy")


def test_a_torch_file_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), tmp_path / "p.pt")
    with pytest.raises(ValueError, match="could run code"):
        ham.read_patterns(tmp_path / "p.pt")
    assert not (tmp_path / "ran").exists()


def test_several_arrays_are_a_doubt(tmp_path):
    np.savez(path := tmp_path / "p.npz", **dict(zip("TLX", PICTURES, strict=True)))
    with pytest.raises(ValueError, match='array="T", or array="all"'):
        ham.read_patterns(path)
    assert ham.read_patterns(path, array="L").values.tolist() == PICTURES[1].tolist()
    found = ham.read_patterns(path, array="all")
    assert (found.values.tolist(), found.names) == (PICTURES.tolist(), ("T", "L", "X"))


@pytest.mark.parametrize("shape", [(16,), (4, 4)])
def test_matlab_columns_and_pages_get_a_hint(shape, tmp_path):
    patterns = PICTURES[:, :, :4].reshape(3, *shape)
    scipy.io.savemat(path := tmp_path / "p.mat", {"P": np.moveaxis(patterns, 0, -1)})
    found = ham.read_patterns(path)
    assert found.values.shape == (*shape, 3)
    assert f"give shape={shape[0] if len(shape) == 1 else shape}" in found.summary()
    assert ham.read_patterns(path, shape=shape).values.tolist() == patterns.tolist()


def test_a_shape_never_scrambles_patterns(tmp_path):
    np.save(path := tmp_path / "p.npy", PICTURES)
    assert ham.read_patterns(path, shape=np.int64(20)).values.shape == (3, 20)
    for shape in [(5, 4), (10,), (2, 10)]:
        with pytest.raises(ValueError, match=r"holds 3 of shape \(4, 5\)"):
            ham.read_patterns(path, shape=shape)


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("name", ["p.pickle.gz", "p.gz"])
def test_a_pickle_is_called_one(name, protocol, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(pickle.dumps({"T": PICTURES}, protocol)))
    with pytest.raises(ValueError, match=r"is a pickle.*\.npz"):
        ham.read_patterns(tmp_path / name)


def matlab_string(name):
    """A variable of MATLAB's class `string`, which SciPy cannot write."""

    def element(kind, data):
        return struct.pack("<2I", kind, len(data)) + data + bytes(-len(data) % 8)

    numbers = [
        (6, struct.pack("<2I", 13, 0)),
        (5, struct.pack("<2i", 1, 1)),
        (1, b""),
        (6, bytes(4)),
    ]
    parts = [(6, struct.pack("<2I", 17, 0)), (1, name), (1, b"MCOS"), (1, b"string")]
    parts.append((14, b"".join(element(*part) for part in numbers)))
    return element(14, b"".join(element(*part) for part in parts))


def test_matlab_strings_cells_and_first_axes_of_one(tmp_path):
    scipy.io.savemat(path := tmp_path / "p.mat", {"X": PICTURES[:1]})
    path.write_bytes(path.read_bytes() + matlab_string(b"note"))
    assert ham.read_patterns(path).values.tolist() == PICTURES[:1].tolist()
    names = np.array(["T", "L", "XX"], object)
    scipy.io.savemat(path, {"X": PICTURES, "names": names, "note": "abc"}, do_compression=True)
    assert ham.read_patterns(path).names == ("T", "L", "XX")
    scipy.io.savemat(path, {"X": PICTURES[0]}, format="4")
    assert ham.read_patterns(path).values.tolist() == PICTURES[0].tolist()


def test_a_range_of_label_columns_is_left_out(tmp_path):
    table = np.c_[PICTURES[0], np.eye(4)[::-1], 7 + np.arange(4)]
    np.save(tmp_path / "p.npy", table)
    np.savetxt(tmp_path / "p.txt", table, "%d", "\t")
    for name in ("p.npy", "p.txt"):
        found = ham.read_patterns(tmp_path / name, label_column="6:10")
        assert (found.values.tolist(), found.names) == (PICTURES[0].tolist(), None)
        with pytest.raises(ValueError, match="no column '6:11'"):
            ham.read_patterns(tmp_path / name, label_column="6:11")

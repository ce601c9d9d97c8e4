"""Small files that expand past a limit are refused before room is made for them."""

import gzip
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import openpyxl
import pytest
import scipy.io
import scipy.sparse
import torch

import hamtorch as ham

HUGE = {"descr": "|u1", "fortran_order": False, "shape": (2**14, 2**14)}


def npy_header(path):
    with gzip.open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, HUGE)


def npz_of_many(path):
    with zipfile.ZipFile(path, "w") as archive:
        for name in "abc":
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, HUGE | {"shape": (2**13, 2**13)})


def compressed_struct(path):
    """A struct of shape (1, 1), whose header promises 2 GiB of fields."""
    scipy.io.savemat(path, {"s": {"x": np.eye(2)}})
    data = path.read_bytes()
    packed = zlib.compress(struct.pack("<2I", 14, 2**31) + data[136:])
    path.write_bytes(data[:128] + struct.pack("<2I", 15, len(packed)) + packed)


def far_column(path):
    book = openpyxl.Workbook()
    for row in range(1, 2000):
        book.active.cell(row, 2**14, 1)
    book.save(path)


WRITERS = {
    "lines.csv.gz": lambda path: path.write_bytes(50 * gzip.compress(b"0,1\n" * 2**20)),
    "wide row.csv": lambda path: path.write_text("1,1\n" * 2**14 + "1" + "," * 2**14),
    "drawing.txt": lambda path: path.write_text("# #\n" * 2**14 + "#" + " " * 2**14 + "#"),
    "header.npy.gz": npy_header,
    "many.npz": npz_of_many,
    "idx": lambda path: path.write_bytes(struct.pack(">4B2I", 0, 0, 8, 2, 2**14, 2**14)),
    "shared lists.pt": lambda path: torch.save([[[0.0] * 1000] * 1000] * 1000, path),
    "strides.pt": lambda path: torch.save(torch.ones(1).expand(2**14, 2**14), path),
    "sparse.mat": lambda path: scipy.io.savemat(path, {"x": scipy.sparse.eye(2**14, format="csc")}),
    "sparse fields.mat": lambda path: scipy.io.savemat(
        path, {"s": dict.fromkeys("abc", scipy.sparse.eye(2**13, format="csc"))}
    ),
    "struct.mat": compressed_struct,
    "far column.xlsx": far_column,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_refused_before_it_expands(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    assert path.stat().st_size < 2**19
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="past the limit"):
            ham.read_patterns(path)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()

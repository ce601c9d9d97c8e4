"""Arrays of many sizes and kinds come back as NumPy, pandas, torch and openpyxl saved them."""

import re
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import torch

import hamtorch as ham

KINDS = {
    "bits": lambda random, shape: random.integers(0, 2, shape),
    "signs": lambda random, shape: random.choice([-1, 1], shape),
    "small integers": lambda random, shape: random.integers(0, random.integers(3, 17), shape),
    "bytes": lambda random, shape: random.integers(0, 256, shape),
    # openpyxl writes 16 digits, so more could not come back from a workbook.
    "floats": lambda random, shape: random.normal(size=shape).round(random.integers(1, 13)),
    "one-hot": lambda random, shape: np.eye(shape[1], dtype=int)[
        random.integers(0, shape[1], shape[0])
    ],
    "sorted": lambda random, shape: np.sort(
        random.integers(0, random.choice([4, 100]), shape), random.choice([0, 1, None])
    ).reshape(shape),
    "counting": lambda random, shape: random.integers(2) + np.arange(np.prod(shape)).reshape(shape),
    "constant": lambda random, shape: np.full(shape, random.choice([0, 1, 7, 11, 255])),
}


def with_numpy(path, array, fmt=None, **options):
    np.savetxt(path, array, fmt or ("%d" if array.dtype.kind == "i" else "%s"), **options)


def with_pandas(path, array, prefix=None, **options):
    frame = pd.DataFrame(array) if prefix is None else pd.DataFrame(array).add_prefix(prefix)
    (frame.to_excel if path.suffix == ".xlsx" else frame.to_csv)(path, **options)


def with_openpyxl(path, array):
    book = openpyxl.Workbook()
    for row in array.tolist():
        book.active.append(row)
    book.save(path)


BINARY = {
    "p.npy": np.save,
    "p.npz": np.savez_compressed,
    "p.pt": lambda path, array: torch.save(torch.from_numpy(array), path),
    "p.mat": lambda path, array: scipy.io.savemat(path, {"X": array}),
}
TABLES = {
    "numpy.txt": partial(with_numpy, fmt="%.18e"),
    "numpy.csv": partial(with_numpy, delimiter=","),
    "numpy.tsv": partial(with_numpy, delimiter="\t", newline="\r\n"),
    "pandas.csv": with_pandas,
    "no index.csv": partial(with_pandas, index=False),
    "no header.csv": partial(with_pandas, header=False),
    "headed.csv": partial(with_pandas, prefix="x", index=False),
    "european.csv": partial(with_pandas, prefix="x", sep=";", decimal=",", encoding="utf-8-sig"),
    "pandas.xlsx": with_pandas,
    "openpyxl.xlsx": with_openpyxl,
}
# Each of these is a square picture and one value more.
ODD_WIDTHS = [257, 785, 1025]


def arrays(seed, repeats, counts, widths):
    random = np.random.default_rng(seed)
    for make in [*KINDS.values()] * repeats:
        yield make(random, (random.choice(counts), random.choice(widths)))


def asks(path, array):
    """Whether reading `path` asks a question. Either way, it must come to `array`."""
    try:
        assert np.array_equal(ham.read_patterns(path).values, array), path
        return False
    except ValueError as error:
        assert any(np.array_equal(values, array) for values in readings(path, error)), error
        return True


def readings(path, question, **answered):
    """What each answer that `question` offers leads to."""
    offers = re.findall(r'(rows|label_column|decimal|shape)="?([\w:]+)', str(question))
    for name, value in offers:
        if name not in answered:
            options = answered | {name: int(value) if name == "shape" else value}
            try:
                yield ham.read_patterns(path, **options).values
            except ValueError as error:
                yield from readings(path, error, **options)


@pytest.mark.parametrize("name", BINARY)
def test_every_binary_array_comes_back_unchanged(name, tmp_path):
    random = np.random.default_rng(0)
    odd = [random.normal(size=shape) for shape in [(1, 9), (9, 1), (1, 28, 28), (4, 4, 3), (1, 1)]]
    wide = arrays(1, 2, range(1, 30), ODD_WIDTHS)
    for array in [*arrays(0, 12, range(1, 70), range(1, 130)), *wide, *odd]:
        BINARY[name](tmp_path / name, array)
        values = ham.read_patterns(tmp_path / name).values.numpy()
        assert values.dtype == array.dtype and np.array_equal(values, array)


def test_tables_come_back_unchanged_and_seldom_ask(tmp_path):
    asked = []
    for seed, (name, save) in enumerate(TABLES.items()):
        # Workbooks are slow to write.
        repeats, widths = (2, range(2, 30)) if ".xlsx" in name else (14, range(2, 130))
        for array in arrays(seed, repeats, range(2, 70), [*widths, *ODD_WIDTHS[: repeats // 4]]):
            save(tmp_path / name, array)
            asked.append(asks(tmp_path / name, array))
    assert len(asked) > 1000 and np.mean(asked) <= 0.01


@pytest.mark.parametrize("name", TABLES)
def test_no_tiny_table_is_altered(name, tmp_path):
    """Here 0, 1, 2 could be either pandas' numbering or data, so these may often ask."""
    for array in arrays(2, 2 if ".xlsx" in name else 12, range(2, 6), range(2, 6)):
        TABLES[name](tmp_path / name, array)
        asks(tmp_path / name, array)

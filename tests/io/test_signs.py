"""Labels, totals and layouts that only the values or a heading's meaning give away."""

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from sklearn import datasets

import hamtorch as ham
from hamtorch.io.companions import read_targets

RANDOM = np.random.default_rng(0)
BITS, GREYS = RANDOM.integers(0, 2, (8, 25)), RANDOM.integers(0, 256, (7, 49))
FLOATS, LARGE = RANDOM.normal(size=(12, 24)).round(3), RANDOM.integers(0, 2, (5, 784))
DIGITS, LABELS = datasets.load_digits().data[:30], RANDOM.integers(0, 10, 30)
WORDS = [first + second for first in "abcde" for second in "vwxyz"]


@pytest.fixture
def saved(tmp_path):
    def save(rows, suffix=".csv"):
        path = tmp_path / f"p{suffix}"
        if suffix == ".npy":
            np.save(path, rows)
        else:
            path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return path

    return save


@pytest.mark.parametrize("suffix", [".csv", ".npy"])
@pytest.mark.parametrize(
    ("table", "asks", "answer", "expected"),
    [
        (np.c_[LABELS, DIGITS], "column 1 is", {"label_column": 1}, DIGITS),
        (np.c_[BITS, np.arange(8) % 2], "column 26 is", {"label_column": 26}, BITS),
        (np.c_[np.arange(8) // 4, BITS], "column 1 is", {"label_column": 1}, BITS),
        (np.c_[LARGE, [0, 1, 1, 0, 1]], "column 785 is", {"label_column": 785}, LARGE),
        (np.c_[FLOATS, FLOATS.sum(1)], "column 25 is", {"label_column": 25}, FLOATS),
        (GREYS.T, "shape=49 if each column", {"shape": 49}, GREYS),
        (
            DIGITS.T + GREYS[0, :30],
            "shape=64 if each column",
            {"shape": 64},
            DIGITS + GREYS[0, :30, None],
        ),
    ],
)
def test_values_raise_a_doubt(table, asks, answer, expected, suffix, saved):
    with pytest.raises(ValueError, match=asks):
        ham.read_patterns(saved(table, suffix))
    assert np.array_equal(ham.read_patterns(saved(table, suffix), **answer).values, expected)


@pytest.mark.parametrize("suffix", [".csv", ".npy"])
def test_clean_tables_raise_none(suffix, saved):
    digits = datasets.load_digits()
    ordered = digits.data[np.argsort(digits.target, kind="stable")]
    measured = [datasets.load_wine().data[:count] for count in (3, 25, 64)]
    counts = np.random.default_rng(1).poisson(2, (200, 100))
    tables = [digits.data[:360], ordered[::4], datasets.load_iris().data, np.eye(50), np.tri(26)]
    for table in [*tables, *measured, counts, BITS, GREYS, FLOATS]:
        assert np.array_equal(ham.read_patterns(saved(table, suffix)).values, table)


def test_headings_that_name_patterns_are_a_doubt_and_then_names(saved):
    names = [f"pattern{at}" for at in range(12)]
    with pytest.raises(ValueError, match="shape=24 if each column"):
        ham.read_patterns(path := saved([names, *FLOATS.T]))
    found = ham.read_patterns(path, shape=24)
    assert (found.values.tolist(), list(found.names)) == (FLOATS.tolist(), names)


def test_statistics_beside_and_below_are_left_out(saved):
    table = np.c_[FLOATS, FLOATS.sum(1)]
    below = {"min": table.min(0), "Summe": table.sum(0), "std": table.std(0, ddof=1)}
    rows = [*zip(["Max", *WORDS], table, strict=False), *below.items()]
    found = ham.read_patterns(
        saved([["", *WORDS[:24], "Total"], *([at, *row] for at, row in rows)])
    )
    assert (found.values.tolist(), found.names[0]) == (FLOATS.tolist(), "Max")
    assert "totals in column 'Total'" in found.left_out


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([GREYS.sum(0), *GREYS], "line 1 is the total"),
        ([np.linspace(400, 700, 49).round(1), *GREYS], "a header or a pattern"),
        ([[*WORDS[:24], "class_id"], *BITS], "column 'class_id'"),
        ([[*place, value] for place, value in np.ndenumerate(BITS)], "just one value"),
        ([["P ="], ["  1.0e+03 *"], *FLOATS], "printed for a screen"),
        ([[" Columns 1 through 24"], *FLOATS, [" Columns 25 through 48"], *FLOATS], "a screen"),
    ],
)
def test_rows_that_are_no_patterns(rows, cause, saved):
    with pytest.raises(ValueError, match=cause):
        ham.read_patterns(saved(rows))


def test_labels_beside_arrays(tmp_path):
    scipy.io.savemat(tmp_path / "p.mat", {"set": {"X": DIGITS, "y": 1.0 * LABELS}})
    torch.save([*zip(torch.tensor(DIGITS), LABELS.tolist(), strict=True)], tmp_path / "p.pt")
    for name in ("p.mat", "p.pt"):
        found = ham.read_patterns(tmp_path / name)
        assert (found.values.tolist(), found.names) == (DIGITS.tolist(), tuple(map(str, LABELS)))
    scipy.io.savemat(tmp_path / "p.mat", {"X": DIGITS[:, :5].T, "y": LABELS})
    with pytest.raises(ValueError, match="first axis or the last"):
        ham.read_patterns(tmp_path / "p.mat")


def test_targets_as_people_save_them(saved, tmp_path):
    np.savez(both := tmp_path / "p.npz", X=DIGITS, y=np.eye(10)[LABELS])
    keys = ham.read_patterns(both)
    assert keys.values.tolist() == DIGITS.tolist()
    for path in (both, saved(np.eye(10)[LABELS])):
        assert read_targets(path, keys).values.tolist() == np.eye(10)[LABELS].tolist()
    for top in ([], [["", 0]]):
        path = saved([*top, *enumerate(LABELS)])
        assert read_targets(path, keys).values.tolist() == LABELS.tolist()


def test_targets_go_to_the_patterns_that_they_name(saved, tmp_path):
    (folder := tmp_path / "pets").mkdir()
    for name, pixels in zip("abc", GREYS, strict=False):
        Image.fromarray(pixels.reshape(7, 7).astype("u1")).save(folder / f"{name}.png")
    keys = ham.read_patterns(folder)
    rows = [["file", "label"], ["pets/c.png", 3], ["pets/a.png", 1], ["pets/b.png", 2]]
    assert read_targets(saved(rows), keys).values.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="no target for 'b'"):
        read_targets(saved([*rows[:3], ["pets/d.png", 2]]), keys)


def test_no_icon_vanishes_on_the_background(tmp_path):
    def draw(*greys):
        for grey in greys:
            icon = np.dstack([np.full((4, 4), grey), 255 * np.eye(4)]).astype("u1")
            Image.fromarray(icon).save(tmp_path / f"{grey}.png")

    draw(0, 128, 255)
    icons = ham.read_patterns(tmp_path).values.int()
    assert (icons[:, 0, 0] - icons[:, 0, 1]).abs().min() >= 63
    memory = ham.store(icons, hidden=True)
    memory.settings["pictures"] = {"white": 255, "background": 0}
    with pytest.raises(ValueError, match="0 would vanish on the black"):
        ham.read_patterns(tmp_path, like=memory)
    draw(64, 192)
    with pytest.raises(ValueError, match="255 would vanish"):
        ham.read_patterns(tmp_path)

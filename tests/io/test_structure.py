"""Headings set numbers aside. Values never do, and at most give a hint."""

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
    ("table", "answer", "expected"),
    [
        (np.c_[LABELS + 20, DIGITS], {"label_column": "first"}, DIGITS),
        (np.c_[BITS, LABELS[:8]], {"label_column": "last"}, BITS),
        (np.c_[LABELS[:7], GREYS], {"label_column": "first"}, GREYS),
        (np.c_[FLOATS, LABELS[:12]], {"label_column": "last"}, FLOATS),
        (GREYS.T, {"shape": 49}, GREYS),
        (BITS[0].reshape(5, 5), {"shape": (5, 5)}, BITS[:1].reshape(1, 5, 5)),
    ],
)
def test_a_suspicion_is_a_hint_whose_option_works(table, answer, expected, suffix, saved):
    found = ham.read_patterns(path := saved(table, suffix))
    assert np.array_equal(found.values, table)
    ((option, value),) = answer.items()
    assert f"{option}={value!r}".replace("'", '"') in found.summary()
    assert np.array_equal(ham.read_patterns(path, **answer).values, expected)


def test_labels_like_the_values_are_hinted_at_by_the_width_of_text_alone(saved):
    table = np.c_[LARGE, [0, 1, 1, 0, 1]]
    assert 'label_column="last"' in ham.read_patterns(saved(table)).facts()["hints"][0]
    assert ham.read_patterns(saved(table, ".npy")).hints == ()


@pytest.mark.parametrize("suffix", [".csv", ".npy"])
def test_clean_tables_come_back_whole(suffix, saved):
    digits = datasets.load_digits()
    ordered = digits.data[np.argsort(digits.target, kind="stable")]
    measured = [datasets.load_wine().data[:count] for count in (3, 25, 64)]
    counts = np.random.default_rng(1).poisson(2, (200, 100))
    tables = [digits.data[:360], ordered[::4], datasets.load_iris().data, np.eye(50), np.tri(26)]
    for table in [*tables, *measured, counts, BITS, GREYS, FLOATS]:
        assert np.array_equal(ham.read_patterns(saved(table, suffix)).values, table)
    for table in (digits.data[:360], BITS, GREYS, FLOATS[:9]):
        assert ham.read_patterns(saved(table, suffix)).hints == ()


@pytest.mark.parametrize("ends", [(400, 700), (4000, 650)])
def test_a_header_of_numbers_is_data_and_gets_a_hint(ends, saved):
    found = ham.read_patterns(path := saved([np.linspace(*ends, 49).round(1), *GREYS]))
    assert len(found.values) == 8 and "may be a header" in found.summary()
    assert ham.read_patterns(path, rows="2:").values.tolist() == GREYS.tolist()


def test_headings_name_patterns_that_are_columns(saved):
    names = [f"pattern{at}" for at in range(12)]
    found = ham.read_patterns(saved([names, *FLOATS.T]), shape=24)
    assert (found.values.tolist(), list(found.names)) == (FLOATS.tolist(), names)


@pytest.mark.parametrize(
    ("heading", "is_label"), [("age", False), ("y", True), ("Class", True), ("class_id", True)]
)
def test_a_heading_says_whether_integers_beside_floats_are_labels(heading, is_label, saved):
    rows = [[label + 2, *row] for label, row in zip(LABELS, FLOATS, strict=False)]
    found = ham.read_patterns(saved([[heading, *(f"x{at}" for at in range(24))], *rows]))
    assert found.values.tolist() == (FLOATS.tolist() if is_label else rows)


def test_statistics_beside_and_below_are_left_out(saved):
    table = np.c_[FLOATS, FLOATS.sum(1)]
    below = {"min": table.min(0), "max": table.max(0), "Summe": table.sum(0), "std": table.std(0)}
    rows = [*zip(["Max", *WORDS], table, strict=False), *below.items()]
    found = ham.read_patterns(
        saved([["", *WORDS[:24], "Total"], *([at, *row] for at, row in rows)])
    )
    assert (found.values.tolist(), found.names[0]) == (FLOATS.tolist(), "Max")
    assert "totals in column 'Total'" in found.left_out


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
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
    assert ham.read_patterns(tmp_path / "p.mat", shape=5).names == tuple(map(str, LABELS))


def test_targets_as_people_save_them(saved, tmp_path):
    np.savez(both := tmp_path / "p.npz", X=DIGITS, y=np.eye(10)[LABELS])
    keys = ham.read_patterns(both)
    assert keys.values.tolist() == DIGITS.tolist()
    for path in (both, saved(np.eye(10)[LABELS])):
        assert read_targets(path, keys).values.tolist() == np.eye(10)[LABELS].tolist()
    scipy.io.savemat(tmp_path / "p.mat", {"X": DIGITS, "y": LABELS})
    assert read_targets(tmp_path / "p.mat", keys).values.tolist() == LABELS.tolist()
    for top in ([], [["", 0]]):
        path = saved([*top, *enumerate(LABELS)])
        assert read_targets(path, keys).values.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "targets", [[250000, 310500], [10001, 10011], [10, 11], ["02134", "94105"]]
)
def test_a_target_is_one_number(targets, saved):
    keys = ham.read_patterns(saved(BITS[:2], ".npy"))
    found = read_targets(saved([target] for target in targets), keys)
    assert found.values.tolist() == list(map(int, targets))


def test_targets_go_to_the_patterns_that_they_name(saved, tmp_path):
    (folder := tmp_path / "pets").mkdir()
    for name, pixels in zip("abc", GREYS, strict=False):
        Image.fromarray(pixels.reshape(7, 7).astype("u1")).save(folder / f"{name}.png")
    keys = ham.read_patterns(folder)
    rows = [["file", "label"], ["pets/c.png", 3], ["pets/a.png", 1], ["pets/b.png", 2]]
    assert read_targets(saved(rows), keys).values.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="no target for 'b'"):
        read_targets(saved([*rows[:3], ["pets/d.png", 2]]), keys)

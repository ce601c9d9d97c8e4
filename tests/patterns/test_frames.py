"""Data frames are matched by their headings, and keep their values."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import hamtorch as ham
from hamtorch.patterns.coercion import as_tensor

both_kinds = pytest.mark.parametrize("hidden", [False, True])


@pytest.fixture
def frame(generator):
    bits = ham.random_patterns(4, 24, (0, 1), generator=generator).long()
    return pd.DataFrame(bits.numpy(), columns=[f"px{index}" for index in range(24)])


def backwards(frame):
    return frame[frame.columns[::-1]]


@both_kinds
def test_columns_go_by_their_headings(hidden, frame):
    memory, values = ham.store(frame, hidden=hidden), torch.tensor(frame.to_numpy())
    turned = backwards(frame)
    assert memory.settings["headings"] == list(frame.columns)
    assert torch.equal(memory.recall(turned).state, values)
    assert torch.equal(memory(turned.rename(columns=str.upper)), values.float())
    assert torch.equal(memory.recall(turned.iloc[2]).state, values[2])
    assert torch.equal(memory.trajectory(turned.iloc[2]), values[2:3])
    assert torch.equal(memory.overlaps(turned, turned), memory.overlaps(values))
    assert ham.measure_recall(memory, patterns=turned).mean == 1
    gaps = turned.astype("Int64").assign(px0=pd.array([None] * 4, "Int64"))
    assert torch.equal(memory.recall(gaps, known=gaps.notna()).state.long(), values)


@both_kinds
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("convert", [np.array, torch.tensor, pd.DataFrame])
def test_a_mask_without_headings_follows_the_probes(hidden, keyed, convert, frame):
    values = torch.tensor(frame.to_numpy())
    memory = ham.store(frame, targets=values.roll(1, 0) if keyed else None, hidden=hidden)
    # Unlike a reversal, this order is not its own inverse.
    probes = frame[np.roll(frame.columns, 5)].astype(float)
    probes.iloc[:, :3] = np.nan
    mask = probes.notna().to_numpy()
    ordered = torch.tensor(probes[frame.columns].to_numpy())
    known = ordered.isfinite()

    state = memory.recall(probes, known=convert(mask)).state
    assert torch.equal(state, memory.recall(ordered, known=known).state)
    assert memory.nearest(probes, known=convert(mask))[0].flatten().tolist() == [0, 1, 2, 3]
    states = memory.trajectory(probes[:1], known=convert(mask[:1]))
    assert torch.equal(states, memory.trajectory(ordered[0], known=known[0]))


def test_the_constructor_keeps_the_headings_of_targets(frame):
    targets = pd.DataFrame({"u": [0, 0, 1, 1], "v": [1, 0, 0, 0]})
    trained = ham.store(frame, targets=targets, hidden=False)
    memory = ham.AssociativeMemory(
        trained.layer, trained.threshold, patterns=frame, targets=targets
    )
    assert ham.measure_recall(memory, frame, targets=backwards(targets)).mean == 1


PEOPLE = pd.DataFrame({"age": [23, 61], "member": [True, False], "height": [1.83, 1.6]})
GAPS = PEOPLE.assign(height=[1.83, np.nan])


def test_an_object_array_of_numbers_is_read():
    assert as_tensor(PEOPLE.to_numpy(), "rows").tolist() == [[23, 1, 1.83], [61, 0, 1.6]]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda memory: memory.recall({"age": 23}), "got dict; pass pandas.Series"),
        (lambda _: ham.store(scipy.sparse.eye(3).tocsr()), "got csr_matrix; .*toarray"),
        (lambda _: ham.store(torch.eye(3).to_sparse()), "sparse_coo tensor; .*to_dense"),
        (lambda _: ham.store(np.array([[1, "a"]], object)), "real numbers, got 'a'"),
        (lambda _: ham.store(np.array([[0.5, 2**53 + 1]], object)), "float64 would round"),
        (lambda _: ham.store(PEOPLE, damage=ham.damage.gaussian), r"call it .*gaussian\(...\)"),
        (lambda _: ham.store(PEOPLE, damage=lambda rows: rows), "must take both"),
        (lambda memory: memory.recall(GAPS, GAPS.notna()), r"got DataFrame of shape \(2, 3\)$"),
        (lambda memory: memory.recall(PEOPLE, known=["age"]), r"be boolean.*got \['age'\]"),
        (lambda _: ham.store(GAPS), "row 1, column 'height'"),
        (lambda _: ham.store(PEOPLE, targets=GAPS), "targets .* row 1, column 'height'"),
        (lambda memory: memory.recall(GAPS), "column 'height'; mark missing values"),
        (lambda memory: memory.recall(GAPS, known=[True] * 3), "'height'; known= is True there"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(ham.store(PEOPLE, hidden=True))


def test_a_type_error_inside_a_damage_is_left_alone():
    with pytest.raises(TypeError, match="has no len"):
        ham.corrupt(PEOPLE, damage=lambda rows, generator: len(generator))


def test_every_way_to_build_a_memory_keeps_the_headings(frame):
    grown = ham.store(backwards(frame)[2:], start=ham.store(frame[:2], hidden=True))
    assert grown.patterns.tolist() == frame.to_numpy().tolist()
    for memory in (
        grown,
        ham.AssociativeMemory.from_patterns(frame),
        ham.smallest_fan_in(frame, noise=0, hidden=True).memory,
    ):
        assert memory.settings["headings"] == list(frame.columns)


def test_python_and_the_command_read_each_others_headings(frame, command):
    frame.to_csv("p.csv", index=False)
    assert command("store p.csv --hidden --out m")[0] == 0
    assert ham.load("m").settings["headings"] == list(frame.columns)
    ham.save(ham.store(backwards(frame), hidden=True), "turned")
    probes = ham.read_patterns("p.csv", like=ham.load("turned")).values
    assert probes.tolist() == backwards(frame).to_numpy().tolist()


def test_targets_go_by_their_headings_too(frame, command):
    targets = pd.DataFrame({"u": [1, 2, 3, 4], "v": [5, 6, 7, 8]})
    turned, start = backwards(targets), ham.store(frame[:2], targets=targets[:2], hidden=True)
    streamed = ham.HiddenMemory(24).add(frame.iloc[0], targets.iloc[0])
    streamed.add(frame.iloc[1], turned.iloc[1]).add(frame.iloc[2], turned[2:3])
    for name, table in {
        "a": frame[:2],
        "b": frame[2:],
        "ta": targets[:2],
        "tb": turned[2:],
    }.items():
        table.to_csv(f"{name}.csv", index=False)
    assert command("store a.csv --targets ta.csv --hidden --out m")[0] == 0
    assert command("store b.csv --targets tb.csv --start m --out grown")[0] == 0
    for memory in (
        ham.store(frame[2:], targets=turned[2:], start=start),
        start.add(frame[2:], turned[2:]),
        streamed.add(frame[3:], turned[3:]),
        ham.load("grown"),
    ):
        assert memory.targets.tolist() == targets.to_numpy().tolist()
        assert ham.measure_recall(memory, frame, targets=turned).mean == 1

    renamed = turned.rename(columns={"u": "w"})
    with pytest.raises(ValueError, match=r"targets must have .*missing: 'u'; extra: 'w'"):
        start.add(frame, renamed)
    renamed[2:].to_csv("tb.csv", index=False)
    assert command("store b.csv --targets tb.csv --start m --out refused")[0] != 0


def test_the_row_labels_of_a_series_of_targets_are_no_headings(frame):
    labels = pd.Series([7, 8, 9, 6], list("abcd"))
    memory = ham.store(frame[:2], targets=labels[:2], hidden=True).add(frame[2:3], labels[2:3])
    assert memory.add(frame.iloc[3], labels[3:]).targets.tolist() == [7, 8, 9, 6]


def test_default_labels_are_no_headings(frame):
    plain = pd.DataFrame(frame.to_numpy())
    assert "headings" not in ham.store(plain, hidden=True).settings
    assert ham.store(frame, hidden=True).overlaps(plain).diagonal().tolist() == [1] * 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda frame: frame.drop(columns="px3"), r"\(missing: 'px3'\)"),
        (lambda frame: frame.assign(town="Oslo"), r"\(extra: 'town'\)"),
        (lambda frame: frame.iloc[0].rename({"px3": "x"}), "missing: 'px3'; extra: 'x'"),
        (lambda frame: frame.rename(columns={"px3": "px4"}), "repeats of 'px4'"),
        (lambda frame: frame.assign(px3="a").iloc[0], "got 'a' at 'px3'"),
    ],
)
def test_a_column_that_does_not_fit_is_named(change, cause, frame):
    with pytest.raises(ValueError, match=cause):
        ham.AssociativeMemory.from_patterns(frame).recall(change(frame))


@pytest.mark.parametrize(
    "column",
    [["a", "b"], pd.Categorical(["a", "b"]), pd.date_range("2020", periods=2), [2**53 + 1, 0]],
)
def test_a_column_that_is_not_numbers_is_named(column):
    with pytest.raises(ValueError, match="column 'odd' of patterns"):
        ham.store(pd.DataFrame({"age": [20.5, 30], "odd": column}))


def test_mixed_and_nullable_columns_keep_their_values():
    columns = {
        "member": [True, False],
        "income": [16_777_217, 3],
        "height": [1.83, 1.6],
        "vote": pd.array([None, True], "boolean"),
        "age": pd.array([7, None], "Int64"),
    }
    frame = pd.DataFrame(columns)
    expected = np.array([[1, 16_777_217, 1.83, np.nan, 7], [0, 3, 1.6, 1, np.nan]])
    np.testing.assert_array_equal(as_tensor(frame, "rows"), expected)
    np.testing.assert_array_equal(as_tensor(frame.iloc[1], "row"), expected[1])

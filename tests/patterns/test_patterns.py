import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hamtorch as ham
from hamtorch.patterns.coercion import as_targets
from hamtorch.patterns.levels import Levels, distinct_values


@given(st.integers(0, 12), st.sampled_from([(-1, 1), (0, 255), (-4, -1, 1, 4)]), st.integers(0, 99))
def test_corrupt_changes_exactly_that_many_positions(flips, levels, seed):
    generator = torch.Generator().manual_seed(seed)
    patterns = ham.random_patterns(3, 12, levels, networks=2, generator=generator)
    probes = ham.corrupt(patterns, flips, levels, ensemble=True, generator=generator)
    assert ((probes != patterns).sum(-1) == flips).all()
    assert set(probes.unique().tolist()) <= set(levels)


def test_corrupt_is_uniform_over_positions_and_other_levels(generator):
    probes = ham.corrupt(torch.zeros(30_000, 5), 1, (0, 1, 2, 3), generator=generator)
    for level in (1, 2, 3):
        assert (probes == level).double().mean(0) == pytest.approx([1 / 15] * 5, abs=0.005)


@pytest.mark.parametrize(("size", "flips", "sets"), [(5, 3, 10), (10, 9, 10)])
def test_every_set_of_positions_is_as_likely(size, flips, sets, generator):
    probes = ham.corrupt(torch.zeros(20_000, size), flips, (0, 1), generator=generator)
    shares = probes.unique(dim=0, return_counts=True)[1] / len(probes)
    assert shares.tolist() == pytest.approx([1 / sets] * sets, abs=0.008)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.long, torch.float64])
def test_corrupt_finds_the_levels_and_keeps_the_dtype(dtype):
    probes = ham.corrupt(torch.tensor([[0, 1, 1]], dtype=dtype), 3)
    assert probes.dtype == dtype
    assert probes.tolist() == [[1, 0, 0]]


def test_a_generator_leaves_global_state_alone(generator):
    before = torch.get_rng_state()
    patterns = ham.corrupt(ham.random_patterns(3, 9, generator=generator), 2, generator=generator)
    ham.AssociativeMemory.from_patterns(patterns).compact()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ham.corrupt(torch.ones(2, 3), 4), "flips must be"),
        (lambda: ham.corrupt(torch.zeros(2, 3), 1, (-1, 1)), "only the levels"),
        (lambda: ham.corrupt(torch.ones(2, 3, dtype=torch.uint8), 1, (-1, 1)), "cannot hold"),
        (lambda: ham.random_patterns(2, 3, (1, -1)), "ascending"),
        (lambda: ham.random_patterns(0, 3), "count must be"),
        (lambda: ham.corrupt(np.array([["a"]]), 1), "real numbers"),
    ],
)
def test_bad_arguments_name_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_a_grey_scale_gets_its_unused_values_but_few_levels_do_not():
    greys = torch.tensor([[value for value in range(0, 200, 2) if value != 50]])
    assert Levels.for_neurons(greys).values.tolist() == list(range(0, 200, 2))
    assert Levels.for_neurons(torch.tensor([[-2, -1, 1, 2]])).values.tolist() == [-2, -1, 1, 2]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
def test_distinct_values_are_torchs(dtype):
    values = torch.randint(9, (7, 5), generator=torch.Generator().manual_seed(0)).to(dtype)
    for limit in (None, 100):
        distinct = distinct_values(values, limit)
        assert distinct.dtype == dtype and torch.equal(distinct, values.unique())


def test_a_search_for_values_that_stops_early_keeps_both_extremes(monkeypatch):
    monkeypatch.setattr("hamtorch.patterns.levels._CHUNK_VALUES", 4)
    values = torch.tensor([5.0, 4, 6, 7, 3, 9, 0, 1])
    assert distinct_values(values, limit=3).tolist() == [0, 4, 5, 6, 7, 9]


@pytest.mark.parametrize(
    ("targets", "options", "cause"),
    [
        ([1, 2, 3], {}, "one row for each of 3"),
        ([1, 2], {"flat": False}, "one row for each of 3"),
        (7, {"flat": False}, "one row for each of 3"),
        ([[1, 2]] * 3, {"size": 4}, "4 values for each of the 3"),
        ([1, 2, float("nan")], {"flat": False}, r"NaN or infinity in targets\[2\]"),
        (["a", "b", "c"], {"flat": False}, "names="),
    ],
)
def test_bad_targets_are_refused(targets, options, cause):
    with pytest.raises(ValueError, match=cause):
        as_targets(targets, torch.ones(3, 5), **options)


def test_most_of_a_byte_means_all_256_greys():
    assert Levels.for_neurons(torch.arange(4, 222)[None]).values.tolist() == list(range(256))
    assert len(Levels.for_neurons(torch.arange(32)[None], None)) == 32

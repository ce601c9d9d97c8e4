import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import experiments.papers
import hamtorch as ham
from experiments.plain_storage import store_plainly
from hamtorch.multilevel import (
    Limits,
    bits_stored,
    distinct_patterns,
    even_thresholds,
    signed_levels,
    storage_rate,
    store,
    sweep,
)
from hamtorch.multilevel.retry import orderings

FOUR = (-2, -1, 1, 2)


@pytest.mark.parametrize("figure", ["4.5", "4.12"])
def test_the_printed_matrices_store_what_the_paper_says(figure):
    printed = json.loads(
        Path(experiments.papers.__file__).with_name("printed_matrices.json").read_text()
    )[figure]
    levels = signed_levels(256) if printed["levels"] == 256 else printed["levels"]
    threshold = ham.MultilevelThreshold(levels, even_thresholds(len(levels), printed["spacing"]))
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_weight(printed["matrix"]), threshold)
    assert (memory.recall(printed["patterns"]).steps == 0).tolist() == printed["stored"]


@given(
    st.sampled_from([2, 4, 8, 1100]),
    st.integers(1, 7),
    st.sampled_from([5, 50.5, 10**6]),
    st.integers(0, 999),
)
def test_the_compiled_loop_ends_on_the_plain_loops_weights(levels, count, spacing, seed):
    stairs, limits = (signed_levels(levels), even_thresholds(levels, spacing)), Limits(4, 5, 3)
    patterns = distinct_patterns(count, 7, stairs[0], generator=torch.Generator().manual_seed(seed))
    found = store(patterns, *stairs, method="delta", limits=limits, seed=seed)
    orders = orderings(count, limits, seed).numpy()
    weight, stored = store_plainly(patterns.long().numpy(), *map(np.array, stairs), orders, 4, 5)
    assert found.memory.layer.weight.tolist() == weight.tolist()
    assert bool(found.stored.all()) == stored == (found.reason == "every pattern is stored")


def test_sets_differ_in_two_neurons(generator):
    sets = distinct_patterns(6, 5, (-1, 1), networks=200, generator=generator)
    assert ((sets[:, :, None] != sets[:, None]).sum(-1) + 2 * torch.eye(6)).min() == 2
    with pytest.raises(ValueError, match="cannot draw"):
        distinct_patterns(9, 4, (-1, 1))


@pytest.mark.parametrize(
    ("size", "count", "levels", "spacing", "low", "high"),
    [
        (7, 7, 4, 50, 0.36, 0.45),
        (35, 36, 4, 100, 0.93, 0.97),
        (7, 1, 1100, 1e6, 0.95, 0.995),
        (7, 7, 8, 200, 0.1, 0.16),
    ],
)
def test_the_papers_rates(size, count, levels, spacing, low, high):
    assert (
        low
        <= storage_rate(size, count, signed_levels(levels), even_thresholds(levels, spacing)).rate
        <= high
    )


@pytest.mark.parametrize(
    ("levels", "spacing", "counts", "rates"),
    [
        ((-1, 1), 1, range(2, 7), (98, 87, 73, 55, 36)),
        (FOUR, 24, range(4, 7), (97, 86, 47)),
        ((-3, -1, 1, 3), 108, range(4, 7), (96, 81, 40)),
        ((-4, -1, 1, 4), 96, range(2, 7), (95, 93, 90, 83, 51)),
    ],
)
def test_table_1_1(levels, spacing, counts, rates):
    found = sweep([7], counts, [levels], [spacing], 4000, limits=(1, 100, 1), ceiling=False)
    assert [100 * each.rate for each in found] == pytest.approx(rates, abs=3.5)


def test_the_normalised_step_removes_the_collapse():
    case = 100, 101, FOUR, (-100, 0, 100)
    assert storage_rate(*case, trials=60, method="normalised").rate >= 0.95
    assert storage_rate(*case, trials=4, limits=(10, 100, 2)).rate == 0


def test_the_threshold_search_rescues_a_bad_spacing(generator):
    patterns = distinct_patterns(10, 40, FOUR, generator=generator)
    options = {"method": "delta", "limits": (10, 20, 2)}
    failed = store(patterns, FOUR, (-20, 0, 20), **options)
    assert "retries ran out" in failed.reason
    rescued = store(patterns, FOUR, (-20, 0, 20), adjustments=25, **options)
    assert rescued.bits == bits_stored(10, 40, 4) == 800
    assert rescued.memory.threshold.thresholds[-1] > 20


def test_numbers_too_large_to_be_exact_are_refused_or_stopped():
    with pytest.raises(ValueError, match="too large for exact"):
        store([[1, 10**6, -1]], method="delta")
    found = store([[10**5, 1]], (1, 10**5), (10**15,), method="delta")
    assert "outgrew exact arithmetic" in found.reason


@pytest.mark.parametrize(("levels", "spacing"), [(4, 50), (8, 200), (256, 1e5)])
def test_the_solver_stores_nearly_every_set(levels, spacing, generator):
    stairs = signed_levels(levels), even_thresholds(levels, spacing)
    sets = distinct_patterns(7, 7, stairs[0], networks=30, generator=generator)
    assert (
        sum(torch.equal(store(patterns, *stairs).memory(patterns), patterns) for patterns in sets)
        >= 29
    )
    assert storage_rate(7, 7, *stairs, method="solver").rate >= 0.98


@pytest.mark.parametrize("bias", [False, True])
def test_the_solver_names_exactly_the_neurons_that_enumeration_finds_impossible(bias, generator):
    # Weights up to 4 realise every threshold function of three inputs.
    options = torch.tensor(list(itertools.product(range(-4, 5), repeat=4))).float() * torch.tensor(
        [1, 1, 1, bias]
    )
    for patterns in ham.random_patterns(4, 4, networks=40, generator=generator):
        impossible = []
        for neuron in range(4):
            inputs = torch.cat([patterns[:, torch.arange(4) != neuron], torch.ones(4, 1)], 1)
            if not ((options @ inputs.T > 0) == (patterns[:, neuron] > 0)).all(1).any():
                impossible.append(neuron)
        assert list(store(patterns, (-1, 1), bias=bias).failed_neurons) == impossible


def test_the_solver_takes_the_widest_margin_and_respects_a_mask(generator):
    patterns = distinct_patterns(4, 12, FOUR, generator=generator)
    mask = torch.rand(12, 12, generator=generator) < 0.8
    layer = store(patterns, FOUR, (-50, 0, 50), mask=mask).memory.layer
    assert not layer.weight[~mask | torch.eye(12).bool()].any()
    distances = (layer(patterns).unsqueeze(-1) - torch.tensor([-50, 0, 50])).abs()
    assert distances.min().item() == pytest.approx(25, abs=1e-3)


def test_the_rule_never_beats_the_ceiling():
    (found,) = sweep([7], [7], [4], [50], trials=250)
    assert found.rate <= found.ceiling <= found.rate + 0.08

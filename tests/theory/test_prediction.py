import itertools
import math
from functools import partial

import numpy as np
import pytest
from scipy.stats import binom

import hamtorch as ham
from hamtorch import theory


def enumerated(size, count, min_weight, flips, order):
    """The error of a neuron and the recall of a pattern, over every set of patterns."""
    sets = np.array(list(itertools.product((-1, 1), repeat=size * count))).reshape(-1, count, size)
    target = sets[:, 0]
    probe = target * np.where(np.arange(size) < flips, -1, 1)
    if order == 1:
        weight = np.einsum("spi,spj->sij", sets, sets) * (1 - np.eye(size))
        field = np.einsum("sij,sj->si", weight * (abs(weight) >= min_weight), probe)
    else:
        field = np.einsum("spi,sp->si", sets, np.einsum("spj,sj->sp", sets, probe) ** 2 - size)
    wrong = np.where(field > 0, 1, -1) != target
    return wrong.mean(), 1 - wrong.any(1).mean()


TINY = [
    (5, 3, 0, 0, 1),
    (5, 3, 3, 1, 1),
    (4, 4, 4, 0, 1),
    (8, 2, 2, 2, 1),
    (4, 4, 0, 3, 1),
    (5, 3, 0, 0, 2),
    (8, 2, 0, 1, 2),
]


@pytest.mark.parametrize("case", TINY)
def test_tiny_cases_agree_with_enumeration(case):
    error, recall = enumerated(*case)
    assert theory.neuron_error(*case) == pytest.approx(error, abs=1e-12)
    assert ham.simulate(*case, trials=40_000).recall == pytest.approx(recall, abs=0.008)
    assert theory.recall_probability(*case) <= recall + 1e-9


@pytest.mark.parametrize(("size", "count"), [(400, 7), (100_000, 2000), (100_000, 400)])
def test_far_tails_keep_their_relative_precision(size, count):
    # Unpruned, the crosstalk is one binomial of (size - 1)(count - 1) signs.
    signs = (size - 1) * (count - 1)
    tie = (signs - size + 1) / 2
    exact = binom.cdf(math.ceil(tie) - 1, signs, 0.5) + binom.pmf(tie, signs, 0.5) / 2
    assert exact < 1e-12
    assert theory.neuron_error(size, count) == pytest.approx(exact, rel=1e-3, abs=0)


def test_a_vast_second_order_memory_approaches_the_normal_curve():
    case = 100_000, 70_000_000, 0, 0, 2
    # Dropping the j = k terms leaves a variance of 2N² for each pattern.
    normal = math.erfc(100_000 / math.sqrt(2 * 70_000_000) / math.sqrt(2)) / 2
    assert theory.neuron_error(*case) == pytest.approx(normal, rel=0.2, abs=0)


def test_weight_distribution():
    values, shares = theory.weight_distribution(4)
    assert (values.tolist(), (16 * shares).round(9).tolist()) == (
        [-4, -2, 0, 2, 4],
        [1, 4, 6, 4, 1],
    )
    values, shares = theory.weight_distribution(6, "gaussian")
    assert shares[abs(values) >= 4].sum() == pytest.approx(0.204, abs=5e-4)


def test_the_thesis_figures():
    assert theory.signal_to_noise(50, 5) == 3.5
    assert theory.signal_to_noise(20, 12, order=2) == pytest.approx(3.54, abs=0.005)
    assert theory.recall_probability(20, 12, order=2, method="thesis") == pytest.approx(
        0.996, abs=5e-4
    )
    assert theory.signal_to_noise(30, 4, flips=1) == pytest.approx(
        (29 * 27 + 29) / (30 * math.sqrt(87))
    )
    assert int(theory.largest_weight(200, 20)) == 13
    each = theory.weight_signal(200, 20)
    assert each.signal[1] == pytest.approx(199 * 4 / math.sqrt(40 * math.pi) * math.exp(-0.4) * 0.8)


@pytest.mark.parametrize(
    "case",
    [
        (60, 6, 4, 0),
        (80, 6, 4, 4),
        (60, 7, 0, 3),
        (140, 7, 5, 7),
        (140, 5, 5, 7),
        (150, 10, 4, 0),
        (175, 10, 4, 8),
        (60, 100, 0, 0, 2),
    ],
)
def test_the_prediction_is_close_below_simulation(case):
    measured, predicted = ham.simulate(*case, trials=3000), theory.recall_probability(*case)
    assert measured.recall > 0.9
    assert measured.recall - 0.03 <= predicted <= measured.interval[1]


@pytest.mark.parametrize(
    "case", [(100, 5, 0, 20), (100, 10, 4, 15), (60, 3, 0, 20), (60, 6, 0, 40)]
)
def test_many_flips_never_promise_too_much(case):
    assert theory.recall_probability(*case) <= ham.simulate(*case, trials=4000).interval[1]


def test_shared_overlaps_narrow_the_gap_of_independent_neurons():
    independent = (1 - theory.neuron_error(100, 5, flips=20)) ** 100
    assert independent == pytest.approx(0.869, abs=0.002)
    simulated = 0.961
    assert (independent + simulated) / 2 < theory.recall_probability(100, 5, flips=20) < simulated


def test_edges():
    assert (
        theory.recall_probability(10, 1) == theory.recall_probability(10, 1, method="thesis") == 1
    )
    assert theory.neuron_error(10, 3, min_weight=9) == pytest.approx(0.5)
    assert theory.recall_probability(10, 1, flips=10) == 0
    with pytest.raises(ValueError, match="use simulate"):
        theory.recall_probability(10, 3, min_weight=2, order=2)


@pytest.mark.parametrize("method", ["refined", "thesis"])
def test_numpy_numbers_work_as_python_numbers_do(method):
    assert theory.recall_probability(np.int32(100000), np.int32(100), method=method) == 1
    calls = [
        (partial(theory.recall_probability, method=method), (120, 9, 3, 5)),
        (partial(theory.neuron_error, method=method), (100, 120, 0, 9, 2)),
        (partial(theory.connections, method=method), (120, 9, 3)),
        (theory.largest_weight, (120, 100)),
        (lambda count: theory.weight_distribution(count, "gaussian")[1].tolist(), (127,)),
        (lambda count, flips: theory.design(count, 0.9, None, flips, method), (4, 100)),
        (lambda size: repr(theory.design(4, 0.9, size, method=method)), (120,)),
    ]
    for call, numbers in calls:
        assert call(*map(np.int8, numbers)) == call(*numbers)

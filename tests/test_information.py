import copy
import math

import pytest
import torch

import hamtorch as ham
from hamtorch.information import channel_matrix, survival, transfer


def test_an_erasure_channel_carries_the_thesis_figure_for_any_distribution():
    matrix = torch.cat([0.75 * torch.eye(3), torch.full((3, 1), 0.25)], 1)
    found = transfer(matrix, [0.5, 0.25, 0.25])
    assert found == pytest.approx((1.5, 0.375, 1.125, 0.75, 1.125))


def test_confusion_carries_less_than_the_thesis_says():
    found = transfer([[0.89, 0.11, 0], [0.11, 0.89, 0]])
    assert found.mutual_information == pytest.approx(0.5, abs=1e-3)
    assert found.thesis_information == pytest.approx(0.89)


def test_the_channel_of_a_memory_worked_by_hand():
    # Every neuron copies neuron 0, which copies neuron 1.
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_weight([[0, 1, 0], [1, 0, 0], [1, 0, 0]]))
    patterns = [[1, 1, 1], [1, 1, -1], [-1, 1, 1]]
    assert channel_matrix(memory, patterns).tolist() == [[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]
    noisy = channel_matrix(memory, patterns, flips=1, repeats=3000)
    assert noisy[0].tolist() == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


def test_bits_fall_as_magnitudes_go(generator):
    memory = ham.AssociativeMemory.from_patterns(ham.random_patterns(8, 100, generator=generator))
    rows = survival(memory, flips=3, repeats=10)
    assert [row.min_weight for row in rows] == [0, 2, 4, 6, 8]
    assert rows[0].connections == memory.connections == 9900
    assert rows[0].information == rows[1].information == rows[0].without
    assert rows[0].information.mutual_information == pytest.approx(3, abs=0.2)
    assert rows[-1].information.thesis_information == 0
    assert rows[2].bits_per_connection > 2 * rows[0].bits_per_connection


@pytest.mark.parametrize("distribution", [[1, 1], [1.5, -0.5], [1]])
def test_a_bad_distribution_is_refused(distribution):
    with pytest.raises(ValueError, match="2 probabilities"):
        transfer([[1, 0, 0], [0, 1, 0]], distribution)


def pruned_by_hand(memory, kept, **options):
    pruned = copy.deepcopy(memory)
    pruned.layer.restrict(kept)
    return transfer(channel_matrix(pruned, **options))


@pytest.mark.parametrize("kind", ["hebb", "covariance", "three levels", "quadratic"])
def test_survival_is_what_pruned_copies_carry(kind, generator):
    levels = {"covariance": (0, 1), "three levels": (-1, 0, 1)}.get(kind, (-1, 1))
    size = 12 if kind == "quadratic" else 50
    patterns = ham.random_patterns(5, size, levels, generator=generator).double()
    if kind == "quadratic":
        memory = ham.AssociativeMemory(
            ham.QuadraticLayer.from_patterns(patterns), patterns=patterns
        )
    else:
        prior = "projection" if kind == "three levels" else kind
        memory = ham.AssociativeMemory.from_patterns(patterns, prior=prior, density=0.8)
    options, mask = {"flips": 1, "repeats": 7}, memory.layer.mask
    rows, sizes = survival(memory, **options), memory.layer.masked_weight.abs()
    assert 1 < len(rows) <= 16 and rows[0].information.recall > 0
    for row, end in zip(rows, [row.min_weight for row in rows[1:]] + [math.inf], strict=True):
        kept = mask & (sizes >= row.min_weight)
        assert row.connections == kept.sum()
        assert row.information == pytest.approx(pruned_by_hand(memory, kept, **options))
        assert row.without == pytest.approx(
            pruned_by_hand(memory, ~kept | (sizes >= end), **options)
        )


def test_a_compact_memory_carries_what_its_dense_form_does(generator):
    patterns = ham.random_patterns(7, 60, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, min_weight=3)
    assert survival(memory.compact(), flips=2) == survival(memory, flips=2)


def test_a_hidden_memory_is_a_channel_but_has_no_strengths(generator):
    patterns = torch.randn(8, 20, generator=generator)
    for targets in (None, torch.arange(8)):
        memory = ham.store(patterns, targets=targets, hidden=True)
        assert transfer(channel_matrix(memory, flips=1)).mutual_information == pytest.approx(3)
    with pytest.raises(ValueError, match="strength"):
        survival(memory)
    with pytest.raises(ValueError, match="8 keys share 2 values"):
        channel_matrix(ham.store(patterns, targets=torch.arange(8) % 2, hidden=True))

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

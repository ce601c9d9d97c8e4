import pytest
import torch

import hamtorch as ham
from hamtorch.multilevel import find_seeds, spread

# A chain: neuron 0 opposes neuron 1, which follows neuron 2.
CHAIN = ham.AssociativeMemory(ham.HebbianLayer.from_weight([[0, -1, 0], [-1, 0, 2], [0, 2, 0]]))


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("index", [-1, -1, -1]),
        ("nearest", [1, -1, -1]),
        ("confident", [1, -1, -1]),
        ([1, 0, 2], [1, -1, -1]),
    ],
)
def test_the_order_matters_on_a_chain(order, expected):
    assert spread(CHAIN, [9, 9, -1], [False, False, True], order).tolist() == expected


def test_seeds_by_hand():
    assert find_seeds(CHAIN, [[1, -1, -1], [-1, 1, 1]]).tolist() == [
        [True, True, False],
        [True] * 3,
    ]


def test_a_fragment_spreads_to_the_whole_pattern(generator):
    patterns = ham.random_patterns(3, 80, generator=generator)
    known = torch.rand(3, 80, generator=generator) < 0.2
    assert torch.equal(
        spread(ham.AssociativeMemory.from_patterns(patterns), patterns * known, known, "confident"),
        patterns,
    )


def test_an_order_must_list_every_neuron():
    with pytest.raises(ValueError, match="each of the 3 neurons"):
        spread(CHAIN, [1, 1, 1], [True, False, False], [0, 1, 1])

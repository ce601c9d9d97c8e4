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


def test_any_layer_and_threshold_spread_by_their_own_field(generator):
    class Opposed(ham.HebbianLayer):
        def forward(self, input):
            return -super().forward(input)

    class Inverted(ham.MultilevelThreshold):
        def forward(self, field):
            return -super().forward(field)

    weight, fragments = torch.randn(9, 9, generator=generator).fill_diagonal_(0), torch.ones(9, 9)
    plain = ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight))
    others = [
        plain.compact(None),
        ham.AssociativeMemory(Opposed.from_weight(-weight)),
        ham.AssociativeMemory(ham.HebbianLayer.from_weight(-weight), Inverted()),
    ]
    expected = spread(plain, fragments, known := torch.eye(9).bool(), "confident")
    for memory in others:
        assert torch.equal(spread(memory, fragments, known, "confident"), expected)

    pattern = ham.random_patterns(1, 9, generator=generator)
    quadratic = ham.AssociativeMemory(ham.QuadraticLayer.from_patterns(pattern))
    assert torch.equal(spread(quadratic, pattern, torch.arange(9) < 2), pattern)


def test_a_rectangular_memory_is_told_why_not():
    memory = ham.AssociativeMemory(ham.HebbianLayer(3, 2))
    with pytest.raises(ValueError, match="has 2 neurons and 3 inputs"):
        spread(memory, [1, 1, 1], [True, False, False])

import pytest

import hamtorch as ham


def test_a_cycle_through_the_pattern_is_not_recall():
    layer = ham.HebbianLayer.from_weight([[0.0, -1], [-1, 0]])
    assert ham.measure_recall(ham.AssociativeMemory(layer, patterns=[[1, 1]])).mean == 0
    assert ham.measure_recall(ham.AssociativeMemory(layer, patterns=[[1, -1]])).mean == 1


def test_damage_sees_the_datas_shape_and_is_rounded_to_the_levels(generator):
    images = ham.random_patterns(2, 100, generator=generator).view(2, 10, 10)
    memory = ham.AssociativeMemory.from_patterns(images)
    assert ham.measure_recall(memory, damage=ham.damage.square(3)).mean == 1
    assert ham.measure_recall(memory, damage=lambda each, _: 0.3 * each).mean == 1
    assert ham.measure_recall(memory, damage=lambda each, _: -each).mean == 0
    with pytest.raises(ValueError, match="only one of"):
        ham.measure_recall(memory, flips=1, damage=ham.damage.square(3))


def test_widen_false_measures_the_pruned_neurons_alone():
    # One input cannot outvote its own error, which 1 probe in 40 has.
    memory = ham.store([[0] * 40, [1] * 40], hidden=True, fan_in=1)
    assert ham.measure_recall(memory, flips=1).mean == 1
    assert 0.95 < ham.measure_recall(memory, flips=1, widen=False).mean < 0.995


def test_a_recall_that_takes_no_widen_is_measured():
    class Plain(ham.AssociativeMemory):
        def recall(self, probes, max_steps=50):
            return super().recall(probes, max_steps)

    layer = ham.HebbianLayer.from_weight([[0.0, -1], [-1, 0]])
    assert ham.measure_recall(Plain(layer, patterns=[[1, -1]])).mean == 1

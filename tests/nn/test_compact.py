import os
import subprocess
import sys

import pytest
import torch

import hamtorch as ham


@pytest.mark.parametrize("prior", ["covariance", "storkey", "projection"])
def test_unrounded_fractional_weights_break_ties_as_the_dense_memory_does(prior, generator):
    dense = ham.AssociativeMemory.from_patterns(
        ham.random_patterns(3, 40, generator=generator), prior=prior, fan_in=4
    )
    probes = ham.random_patterns(500, 40, generator=generator)
    assert torch.equal(dense.compact(None)(probes), dense(probes))


@pytest.mark.parametrize("fan_in", [258, 259, 700])
@pytest.mark.parametrize("levels", [(-1, 1), tuple(range(256))])
def test_the_largest_sums_do_not_overflow(fan_in, levels):
    weight = torch.tensor([[127.0], [-127]]).expand(2, fan_in)
    top = 127 * fan_in * levels[-1]
    edges = (
        torch.linspace(-top, top - 1, len(levels) - 1, dtype=torch.float64)
        if len(levels) > 2
        else [top - 1]
    )
    memory = ham.AssociativeMemory(
        ham.HebbianLayer.from_weight(weight), ham.MultilevelThreshold(levels, edges)
    )
    probes = torch.full((16, fan_in), float(levels[-1]))
    assert memory.compact()(probes).tolist() == [[levels[-1], levels[0]]] * 16


def test_a_processor_without_vector_extensions_agrees(tmp_path):
    program = """if True:
        import torch, hamtorch as ham
        patterns = ham.random_patterns(70, 90, generator=torch.Generator().manual_seed(0))
        dense = ham.AssociativeMemory.from_patterns(patterns, fan_in=33)
        for probes in (patterns, patterns[:1]):
            assert torch.equal(dense.compact()(probes), dense(probes))
    """
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | plain).returncode == 0


def test_gradients_reach_the_input(generator):
    dense = ham.AssociativeMemory.from_patterns(ham.random_patterns(5, 20, generator=generator))
    probes = torch.randn(4, 20, generator=generator, requires_grad=True)
    small, whole = (
        torch.autograd.grad(each(probes).sum(), probes)[0] for each in (dense.compact(), dense)
    )
    assert torch.allclose(small, whole)
    assert not list(dense.compact().parameters())


def test_rounding_never_silently_loses_a_pattern(generator):
    patterns = ham.random_patterns(30, 40, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, prior="projection")
    assert torch.equal(memory.compact(8)(patterns), patterns)
    with pytest.raises(ValueError, match=r"would lose \d+ stored patterns"):
        memory.compact(1)
    with pytest.warns(UserWarning, match="unchecked") as caught:
        ham.AssociativeMemory(memory.layer).compact(1)
    assert caught[0].filename == __file__


def test_rounding_keeps_a_symmetric_layer_symmetric(generator):
    weight = torch.randn(9, 9, generator=generator)
    for bits in (1, 4):
        rounded = ham.HebbianLayer.from_weight(weight + weight.T).compact(bits).dense().weight
        assert torch.equal(rounded, rounded.T)


def test_autocast_does_not_change_the_weights_built(generator):
    patterns = ham.random_patterns(701, 12, generator=generator)
    patterns[:, 1] = patterns[:, 0]
    with torch.autocast("cpu"):
        assert ham.CompactLayer.from_patterns(patterns, fan_in=2, bits=None).weights.max() == 701


def test_a_common_factor_fits_exactly():
    small = ham.AssociativeMemory(ham.HebbianLayer.from_weight([[0, 600, -600]])).compact(1)
    assert small.layer.weights.tolist() == [1, -1]
    assert small.layer(torch.tensor([9.0, 2, 1])).tolist() == [600]


def test_building_in_blocks_equals_the_dense_layer(generator, monkeypatch):
    monkeypatch.setattr("hamtorch.nn.compact._BLOCK_WEIGHTS", 350)
    patterns = ham.random_patterns(6, 50, generator=generator)
    weight, mask = ham.CompactLayer.from_patterns(patterns, fan_in=7).connection_list().dense(50)
    dense = ham.HebbianLayer.from_patterns(patterns, fan_in=7)
    assert torch.equal(weight, dense.weight)
    assert torch.equal(mask, dense.mask)


def test_changes_in_place_reach_the_kernels(generator):
    patterns = ham.random_patterns(1, 70, generator=generator)
    small = ham.AssociativeMemory.from_patterns(patterns).compact()
    assert torch.equal(small(patterns), patterns)
    small.layer.bias.fill_(100)
    assert (small(patterns) == 1).all()
    small.layer.sources.fill_(70)
    with pytest.raises(ValueError, match="do not fit"):
        small(patterns)


def test_rounding_checks_a_square_hetero_associative_memory_too(generator):
    patterns = ham.random_patterns(30, 60, generator=generator)
    following = patterns.roll(1, 0)
    layer = ham.HebbianLayer.from_patterns(patterns, targets=following, prior="projection")
    memory = ham.AssociativeMemory(layer, patterns=patterns)
    assert torch.equal(memory.compact(8)(patterns), following)
    for source in (memory, memory.compact(None)):
        with pytest.raises(ValueError, match="would lose"):
            source.compact(1)

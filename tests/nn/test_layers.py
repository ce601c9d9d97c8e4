import pytest
import torch

import hamtorch as ham

PATTERNS = torch.tensor([[1.0, 1, -1, 1], [1, -1, -1, 1], [1, 1, 1, 1]])
WEIGHT = torch.tensor([[0.0, 1, -1, 3], [1, 0, 1, 1], [-1, 1, 0, -1], [3, 1, -1, 0]])


def test_hebbian_weights_and_cutoff_by_hand():
    assert torch.equal(ham.HebbianLayer.from_patterns(PATTERNS).weight, WEIGHT)
    pruned = ham.HebbianLayer.from_patterns(PATTERNS, min_weight=3)
    assert pruned.mask.nonzero().tolist() == [[0, 3], [3, 0]]
    assert pruned(torch.tensor([1.0, 1, 1, -1])).tolist() == [-3, 0, 0, 3]


@pytest.mark.parametrize("prior", ["hebb", "covariance", "storkey", "projection"])
def test_each_criterion_keeps_its_share_and_no_diagonal(prior, generator):
    patterns = ham.random_patterns(5, 21, generator=generator)
    by_fan_in = ham.HebbianLayer.from_patterns(patterns, prior=prior, fan_in=4)
    by_density = ham.HebbianLayer.from_patterns(patterns, prior=prior, density=0.25)
    assert by_fan_in.mask.sum(1).tolist() == [4] * 21
    assert (by_density.connections, by_density.density) == (105, 0.25)
    assert not (by_fan_in.mask | by_density.mask).diagonal().any()


def test_targets_make_a_rectangular_layer():
    layer = ham.HebbianLayer.from_patterns(PATTERNS, targets=[[1, 0], [0, 1], [0, 1]])
    assert layer.weight.tolist() == [[1, 1, -1, 1], [2, 0, 0, 2]]
    assert layer.mask.all()


def test_prune_and_reset_keep_to_the_mask(generator):
    layer = ham.HebbianLayer.from_patterns(PATTERNS).prune(min_weight=2)
    layer.reset_to_random(generator=generator)
    assert torch.equal(layer.weight != 0, WEIGHT == 3)
    assert layer.weight.abs().max() <= 0.1
    assert torch.equal(layer.reset_to_prior().weight, WEIGHT * (WEIGHT == 3))
    assert layer.prune(fan_in=3).connections == 2


def test_pruning_a_centred_layer_keeps_its_mean_field(digits):
    patterns = (digits[:10] > 7).flatten(1).float()
    layer = ham.HebbianLayer.from_patterns(patterns, prior="covariance")
    before = layer(patterns).mean(0)
    assert torch.allclose(layer.prune(fan_in=5)(patterns).mean(0), before, atol=1e-3)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Muon, torch.optim.RMSprop])
def test_no_optimiser_revives_a_pruned_connection(optimizer, generator):
    layer = ham.HebbianLayer(12, generator=generator)
    steps = optimizer(layer.parameters(), lr=0.1)
    for step in range(6):
        if step == 3:
            layer.prune(fan_in=3)
        steps.zero_grad()
        (layer(torch.randn(8, 12, generator=generator)) - 1).square().sum().backward()
        steps.step()
    assert torch.equal(layer(torch.eye(12)).T != 0, layer.mask)
    assert layer.connections == 36


@pytest.mark.parametrize("kind", [ham.HebbianLayer, ham.QuadraticLayer])
def test_an_ensemble_equals_its_networks(kind, generator):
    patterns = ham.random_patterns(3, 8, networks=4, generator=generator)
    ensemble = kind.from_patterns(patterns, fan_in=5, ensemble=True)
    for index, own in enumerate(patterns):
        alone = kind.from_patterns(own, fan_in=5)
        assert torch.equal(ensemble(patterns)[index], alone(own))
        assert torch.equal(ensemble.select(index).weight, alone.weight)


def test_quadratic_field_is_the_squared_overlap(generator):
    patterns, probes = ham.random_patterns(5, 9, networks=2, generator=generator)
    expected = ((probes @ patterns.T) ** 2 - 9) @ patterns
    assert torch.equal(ham.QuadraticLayer.from_patterns(patterns)(probes), expected)


@pytest.mark.parametrize("kind", [ham.HebbianLayer, ham.QuadraticLayer])
def test_gradients_are_right(kind, generator):
    layer = kind(5, bias=True, dtype=torch.float64, generator=generator).prune(fan_in=3)

    def field(probes, weight):
        return torch.func.functional_call(layer, {"weight": weight}, probes)

    probes = torch.randn(2, 5, dtype=torch.float64, generator=generator, requires_grad=True)
    assert torch.autograd.gradcheck(field, (probes, layer.weight))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fan_in": 2, "density": 0.5}, "only one of"),
        ({"fan_in": 4}, "from 1 to 3"),
        ({"density": 1.5}, "at most 1"),
        ({"prior": lambda patterns, targets: patterns}, r"shape \(4, 4\)"),
        ({"prior": "oja"}, "one of 'hebb'"),
        ({"targets": torch.ones(2, 3)}, "one row for each"),
        ({"targets": torch.ones(3, 3), "prior": "storkey"}, "auto-associative"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        ham.HebbianLayer.from_patterns(PATTERNS, **options)


def test_a_dense_layer_that_cannot_fit_is_refused_naming_the_compact_way():
    with pytest.raises(ValueError, match="compact"):
        ham.HebbianLayer(2_000_000)
    with pytest.raises(ValueError, match="compact"):
        ham.HebbianLayer.from_patterns(torch.ones(1, 2_000_000))


def test_a_cast_that_would_overflow_the_weights_fails():
    with pytest.raises(ValueError, match="cannot hold"):
        ham.HebbianLayer.from_weight([[0, 1e5], [1, 0]]).half()

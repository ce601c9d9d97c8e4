import pytest
import torch

import hamtorch as ham
from hamtorch.simulation import hebbian_fields
from hamtorch.support.case import Case


@pytest.mark.parametrize("batch_values", [2**21, 100])
@pytest.mark.parametrize("min_weight", [0, 2, 2.5])
@pytest.mark.parametrize(("order", "layer"), [(1, ham.HebbianLayer), (2, ham.QuadraticLayer)])
def test_the_simulator_computes_what_the_layers_do(
    order, layer, min_weight, batch_values, generator, monkeypatch
):
    monkeypatch.setattr("hamtorch.simulation._BATCH_VALUES", batch_values)
    patterns = ham.random_patterns(4, 11, networks=3, generator=generator)
    probes = ham.corrupt(patterns, 2, ensemble=True, generator=generator)
    layers = layer.from_patterns(patterns, min_weight=min_weight, ensemble=True)
    field, connections = hebbian_fields(
        Case(11, 4, min_weight, 2, order), patterns, probes, patterns.new_empty(0)
    )
    assert torch.equal(field, layers(probes))
    assert connections == layers.connections


@pytest.mark.parametrize(
    ("case", "recall"),
    [
        ((60, 6, 4), 0.915),
        ((50, 5), 0.994),
        ((30, 4, 0, 1), 0.964),
        ((20, 12, 0, 0, 2), 0.9965),
        ((175, 10, 4, 17), 0.9236),  # by a plain NumPy loop over 6,000 networks
    ],
)
def test_the_reference_figures(case, recall):
    measured = ham.simulate(*case, trials=4000)
    assert abs(measured.recall - recall) < measured.interval[1] - measured.interval[0]


def test_the_seed_fixes_the_result():
    first, again, other = (ham.simulate(40, 6, 2, 1, trials=300, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_large_second_order_memory_needs_no_cubic_tensor():
    assert ham.simulate(20_000, 30, flips=5000, order=2, trials=2).recall == 1


def test_a_sweep_covers_the_grid_and_checks_it_first():
    grid = [(found.size, found.flips) for found in ham.sweep([20, 30], 3, flips=range(2), trials=5)]
    assert grid == [(20, 0), (20, 1), (30, 0), (30, 1)]
    with pytest.raises(ValueError, match="flips"):
        ham.sweep([2000, 5], 3, 2, flips=10, trials=10**9)


def test_a_gpu_gives_the_same_result(cuda):
    assert ham.simulate(60, 6, 4, 3, device=cuda) == ham.simulate(60, 6, 4, 3)

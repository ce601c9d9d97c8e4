import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hamtorch as ham
from hamtorch.simulation import bits, networks
from hamtorch.support.case import Case
from hamtorch.support.seeds import seeded

CPU, ALL = torch.device("cpu"), slice(None)


def drawn(case, trials):
    packed = bits.draw(case, trials, seeded(0, "simulate", 0))
    return packed, [bits.signs(each, case.size, CPU, torch.float32) for each in packed]


@pytest.mark.parametrize("batch_values", [2**21, 100])
@pytest.mark.parametrize("min_weight", [0, 2, 2.5])
@pytest.mark.parametrize(("order", "layer"), [(1, ham.HebbianLayer), (2, ham.QuadraticLayer)])
def test_plain_torch_computes_what_the_layers_do(
    order, layer, min_weight, batch_values, monkeypatch
):
    monkeypatch.setattr(networks, "BATCH_VALUES", batch_values)
    case = Case(11, 4, min_weight, 2, order)
    (packed, _), (patterns, probes) = drawn(case, 3)
    layers = layer.from_patterns(patterns, min_weight=min_weight, ensemble=True)
    plain = (networks.Pruned if min_weight else networks.Unpruned)(case, "hebb", packed, CPU)
    assert torch.equal(plain.fields(probes, ALL), layers(probes))
    assert plain.connections == layers.connections


@given(st.sampled_from([2, 31, 32, 33, 64, 100]), st.integers(1, 34), st.integers(0, 72))
def test_the_kernel_steps_as_plain_torch_does(size, count, half_cutoff):
    for cutoff in (0, half_cutoff / 2, half_cutoff % 5, count, count + 1):
        case = Case(size, count, cutoff, size // 3)
        (packed, packed_probes), (_, probes) = drawn(case, 3)
        plain = (networks.Pruned if cutoff else networks.Unpruned)(case, "hebb", packed, CPU)
        fast = networks.Packed(case, "hebb", packed, CPU)
        assert torch.equal(fast.decode(fast.step(packed_probes, ALL)), plain.step(probes, ALL))
        assert fast.connections == plain.connections


def test_the_kernel_counts_past_what_a_byte_holds():
    # With one pattern of all +1, every bit that is counted is set.
    case, packed = Case(1056, 1), torch.full((1, 1, 33), -1, dtype=torch.int32)
    fast = networks.Packed(case, "hebb", packed, CPU)
    assert torch.equal(fast.step(packed, ALL), packed) and fast.connections == 1056 * 1055
    case = Case(1100, 6, 4, 500)
    (packed, packed_probes), (_, probes) = drawn(case, 1)
    fast, plain = (kind(case, "hebb", packed, CPU) for kind in (networks.Packed, networks.Pruned))
    assert torch.equal(fast.decode(fast.step(packed_probes, ALL)), plain.step(probes, ALL))


@pytest.mark.parametrize("flips", [1, 20, 70])
def test_probes_have_exactly_their_flips_and_anywhere(flips):
    _, (patterns, probes) = drawn(Case(70, 10, flips=flips), 1000)
    changed = (patterns != probes).flatten(0, 1)
    assert (changed.sum(1) == flips).all()
    assert (changed.double().mean(0) - flips / 70).abs().max() < 0.02
    assert patterns.mean((0, 1)).abs().max() < 0.04


@pytest.mark.parametrize("prior", ["hebb", "covariance", "storkey", "projection"])
@pytest.mark.parametrize("min_weight", [0, 2.9])
def test_every_measure_is_that_of_the_memories_themselves(prior, min_weight):
    _, (sets, probes) = drawn(Case(40, 7, flips=6), 8)
    one_step, settled, overlaps, connections = [], [], [], []
    for patterns, probe in zip(sets.double(), probes.double(), strict=True):
        layer = ham.HebbianLayer.from_patterns(patterns, prior=prior, min_weight=min_weight or None)
        memory = ham.AssociativeMemory(layer)
        end = memory.recall(probe, max_steps=4)
        one_step.append((memory.recall(probe, max_steps=1).state == patterns).all(1))
        settled.append((end.state == patterns).all(1) & end.converged)
        overlaps.append(end.state * patterns)
        connections.append(layer.connections)
    found = ham.simulate(40, 7, min_weight, 6, trials=8, prior=prior, settled=True, max_steps=4)
    expected = [np.mean(each) for each in (one_step, settled, overlaps, connections)]
    assert [found.recall, found.settled, found.overlap, found.connections] == pytest.approx(
        expected
    )
    assert 0 < found.recall < found.settled
    assert found.overlap_interval[0] < found.overlap <= found.overlap_interval[1]


@pytest.mark.parametrize("case", [(60, 6, 4, 3), (45, 8, 0, 2)])
def test_the_result_does_not_depend_on_the_engine(case, monkeypatch):
    packed = ham.simulate(*case, trials=700, settled=True)
    plain = networks.Pruned if case[2] else networks.Unpruned
    monkeypatch.setattr("hamtorch.simulation.run.fastest_class", lambda *_: plain)
    assert ham.simulate(*case, trials=700, settled=True) == packed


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
    for last in ({"count": [3, 10**10], "order": 2}, {"count": 3, "prior": ["hebb", "best"]}):
        with pytest.raises(ValueError, match=r"GB|prior must be"):
            ham.sweep(2000, **last, trials=10**9)
    with pytest.raises(ValueError, match="only Hebb"):
        ham.sweep(20, 3, order=2, prior=["hebb", "storkey"], trials=10**9)


def test_numpy_numbers_work_as_python_numbers_do():
    small = np.int8
    found = ham.sweep(np.array([100], small), small(10), np.float32(4), small(2), trials=small(100))
    assert found == [ham.simulate(100, 10, 4, 2, trials=100)]
    assert json.dumps(asdict(found[0]))


def test_a_gpu_gives_the_same_result(cuda):
    assert ham.simulate(60, 6, 4, 3, device=cuda) == ham.simulate(60, 6, 4, 3)


def test_the_command_compares_priors_until_they_settle(command):
    line = "simulate --size 40 --count 10 --flips 2 --prior hebb projection --settled --trials 4"
    status, output, _ = command(line + " --json")
    hebb, projection = json.loads(output)["results"]
    assert status == 0 and projection["predicted"] is None and 0 < hebb["predicted"] < 1
    assert hebb["overlap"] == ham.simulate(40, 10, flips=2, trials=4, settled=True).overlap
    assert hebb["settled"] < projection["settled"]
    assert "overlap" in command("simulate --settled --trials 4")[1]

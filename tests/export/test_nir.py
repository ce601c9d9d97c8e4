import pytest
import torch

import hamtorch as ham


@pytest.fixture
def simulated(simulator, tmp_path):
    """Exports a memory, and gives the spikes after each of some steps of recall."""

    def simulate(memory, probes, steps):
        path = ham.export_nir(memory, tmp_path / "m.nir", target=simulator.name)
        spikes = torch.zeros(3 * steps + 1, len(probes), memory.size)
        spikes[0] = probes.flatten(1) == memory.levels.values[1]
        outputs = simulator.run(path, spikes)
        assert ((outputs == 0) | (outputs == 1)).all()
        delay = simulator.delay
        return iter(outputs[delay :: max(1, delay)][:steps].bool())

    return simulate


@pytest.mark.parametrize(
    "memory",
    ["1 bit", "2 bits", "4 bits", "8 bits", "pictures", "hebb", "hidden", "one hidden"],
    indirect=True,
)
def test_spikes_match_recall_step_for_step(memory, probes_for, simulated):
    probes = probes_for(memory)
    for step, spikes in enumerate(simulated(memory, probes, 8), 1):
        state = memory.recall(probes, step, widen=False).state.flatten(1)
        assert torch.equal(spikes, state == memory.levels.values[1])
    assert step == 8


@pytest.mark.parametrize("gain", [1, 2**-12])
def test_floating_point_weights_match_but_for_ties(gain, named, probes_for, simulated):
    memory = named("float")
    for tensor in memory.layer.weight.data, memory.layer.bias.data, memory.threshold.thresholds:
        tensor *= gain
    state = probes_for(memory)
    for spikes in simulated(memory, state, 8):
        is_clear = (memory.layer(state) - memory.threshold.thresholds).abs() > 1e-4 * gain
        assert is_clear.float().mean() > 0.99
        assert torch.equal(spikes[is_clear], memory(state)[is_clear] > 0)
        state = spikes.float()


@pytest.mark.parametrize("memory", ["rectangular", "hidden pairs"], indirect=True)
def test_a_key_gives_the_spikes_of_its_value(memory, probes_for, simulated):
    probes = probes_for(memory)
    values = memory(probes) if memory.targets is None else memory.recall(probes, widen=False).state
    assert torch.equal(next(simulated(memory, probes, 1)), values > 0)


@pytest.mark.parametrize("memory", ["labels"], indirect=True)
def test_with_other_values_the_winner_spikes(memory, probes_for, simulated):
    probes = probes_for(memory)
    winners = memory.recall(probes, widen=False).pattern[:, None] == torch.arange(6)
    assert torch.equal(next(simulated(memory, probes, 1)), winners)


def test_the_time_constant_is_the_time_step(named, package, tmp_path):
    nir = package("nir")
    graph = nir.read(ham.export_nir(named("hebb"), tmp_path / "m.nir", dt=0.001))
    assert graph.nodes["lif0"].tau.tolist() == pytest.approx([0.001] * 20)
    kinds = {type(node) for node in graph.nodes.values()}
    assert kinds == {nir.Input, nir.Affine, nir.LIF, nir.Output}
    with pytest.raises(ValueError, match=r"target.*norse"):
        ham.export_nir(named("hebb"), tmp_path / "other.nir", target="lava")


@pytest.mark.parametrize(
    ("memory", "cause"),
    [("4 levels", "has 4"), ("keys", "has 3"), ("quadratic", "quadratic"), ("bytes", "256 levels")],
    indirect=["memory"],
)
def test_what_spikes_cannot_carry_is_refused(memory, cause, package, tmp_path):
    package("nir")
    with pytest.raises(ValueError, match=cause):
        ham.export_nir(memory, tmp_path / "m.nir")
    assert list(tmp_path.iterdir()) == []


def test_a_huge_matrix_is_refused_before_it_is_built(package, tmp_path):
    package("nir")
    with pytest.raises(ValueError, match="10,000,000,000 weights"):
        ham.export_nir(ham.AssociativeMemory(ham.CompactLayer(100_000)), tmp_path / "m.nir")

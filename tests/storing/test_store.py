import numpy as np
import pytest
import torch

import hamtorch as ham


@pytest.fixture(autouse=True)
def first_stages_only(monkeypatch):
    """The whole-network stage would cover for their faults. `test_wiring.py` tests that one."""
    monkeypatch.setattr("hamtorch.storing.plans.whole_network_may_help", lambda *_: False)


def test_sixteen_inputs_a_neuron_beat_the_thesis(generator):
    patterns = ham.random_patterns(10, 100, generator=generator)
    memory = ham.store(patterns, fan_in=16)
    assert memory.layer.mask.sum(1).tolist() == [16] * 100
    assert not memory.layer.mask.diagonal().any()
    probes = ham.corrupt(patterns.repeat(300, 1), 5, generator=generator)
    assert (memory(probes) == patterns.repeat(300, 1)).all(1).float().mean() >= 0.98


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 8])
def test_few_bit_weights(bits, generator):
    patterns = ham.random_patterns(10, 100, generator=generator)
    memory = ham.store(patterns, fan_in=20, bits=bits)
    allowed = {-1, 1} if bits == 1 else set(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))
    assert set(memory.layer.weights.tolist()) <= allowed
    assert memory.layer.offsets.diff().max() <= 20
    assert ham.measure_recall(memory, flips=5, max_steps=1).mean >= 0.97


@pytest.mark.parametrize(
    "convert",
    [
        lambda on: on,
        lambda on: on.numpy().astype(np.uint8) * 255,
        lambda on: on.double() * 2 - 1,
        lambda on: on * 0.3 + 0.1,
    ],
)
def test_states_come_out_in_the_datas_own_values_and_shape(convert, digits, generator):
    images = convert(digits[:8] > 7)
    memory, wanted = ham.store(images, fan_in=20), torch.as_tensor(images)
    probes = ham.corrupt(wanted.flatten(1), 1, generator=generator)
    state = memory.recall(probes.view(8, 8, 8)).state
    assert state.dtype == wanted.dtype
    assert torch.equal(state, wanted)
    assert torch.equal(memory.recall(probes).state, wanted.flatten(1))


@pytest.mark.parametrize(("levels", "bits"), [(4, None), (4, 2), (16, None), (256, None), (256, 8)])
def test_grey_levels_store_and_complete(levels, bits, generator):
    patterns = torch.randint(levels, (8, 120), generator=generator)
    memory = ham.store(patterns, fan_in=80, bits=bits)
    known = torch.rand(8, 120, generator=generator) > 0.25
    assert torch.equal(memory(patterns), patterns)
    assert (memory.recall(patterns * known, known=known).state == patterns).all(1).sum() >= 7


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    "patterns",
    [
        torch.tensor([[0, 1, 1, 0]]),
        torch.zeros(3, 5),
        torch.eye(9),
        torch.eye(4).repeat(2, 1),
        torch.tensor([[1, 0, 5], [0, 1, 5]]),
    ],
    ids=["single", "constant", "one-hot", "duplicates", "two"],
)
def test_awkward_sets(patterns, bits):
    assert torch.equal(ham.store(patterns, bits=bits)(patterns), patterns)


def test_a_set_near_capacity_is_repaired_exactly(generator):
    patterns = ham.random_patterns(40, 30, generator=generator)
    assert ham.multilevel.store(patterns).stored.all()
    assert torch.equal(ham.store(patterns, noise=0.2)(patterns), patterns)


def test_failures_say_which_patterns_and_what_to_change(generator):
    patterns = ham.random_patterns(30, 40, generator=generator)
    with pytest.raises(ham.StorageError, match="raise fan_in above 2") as caught:
        ham.store(patterns, fan_in=2)
    partial = ham.store(patterns, fan_in=2, best_effort=True)
    assert (
        list(caught.value.patterns)
        == (partial(patterns) != patterns).any(1).nonzero()[:, 0].tolist()
    )
    patterns[3] = patterns[1]
    patterns[3, 7] *= -1
    with pytest.raises(
        ham.StorageError, match=r"patterns 1 and 3 differ in only one position \(7\)"
    ):
        ham.store(patterns[:5], hidden=False)
    with pytest.raises(ham.StorageError, match="differ in only one position"):
        ham.store(patterns[[1, 3]], hidden=False)


def test_continuous_data_is_told_how_to_quantise(generator):
    data = torch.rand(4, 30, generator=generator)
    with pytest.raises(ValueError, match="hidden=True"):
        ham.store(data, fan_in=8)
    assert ham.store(ham.quantize(data, 4), hidden=False).threshold.levels.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fan_in": 0}, "fan_in"),
        ({"noise": 5}, "below 0.5"),
        ({"bits": 9}, "bits"),
        ({"device": "moon"}, "device"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        ham.store(torch.eye(4), **options)


def test_it_is_seeded_quiet_and_trainable_in_any_mode(
    generator, capfd, recwarn, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    patterns, state = ham.random_patterns(5, 30, generator=generator), torch.get_rng_state()
    first = ham.store(patterns, fan_in=6)
    with torch.inference_mode(), torch.autocast("cpu"):
        again = ham.store(patterns.clone(), fan_in=6)
    assert torch.equal(first.layer.weight, again.layer.weight)
    assert torch.equal(state, torch.get_rng_state())
    assert (*capfd.readouterr(), len(recwarn), list(tmp_path.iterdir())) == ("", "", 0, [])
    again(patterns).sum().backward()
    assert again.layer.weight.grad.any()


def test_a_warm_start_adds_patterns_and_keeps_much_of_the_wiring(generator):
    patterns = ham.random_patterns(12, 80, generator=generator)
    old = ham.store(patterns[:10], fan_in=16)
    grown, cold = ham.store(patterns[10:], start=old), ham.store(patterns, fan_in=16)
    assert torch.equal(grown(patterns), patterns)
    assert (len(old.patterns), len(grown.patterns), grown.connections) == (10, 12, 1280)
    assert (grown.layer.mask & old.layer.mask).sum() > (cold.layer.mask & old.layer.mask).sum()
    with pytest.raises(ValueError, match="does not know its patterns"):
        ham.store(patterns, start=ham.AssociativeMemory(old.layer))


def test_the_smallest_fan_in_holds_on_fresh_probes(generator):
    patterns = ham.random_patterns(5, 60, generator=generator)
    found = ham.smallest_fan_in(patterns, 0.9, noise=0.1)
    assert ham.measure_recall(found.memory, flips=6, seed=5).mean >= 0.9
    fewer = ham.store(patterns, found.fan_in - 1, 0.1, best_effort=True)
    assert ham.measure_recall(fewer, flips=6, probes=2000).interval[0] < 0.9


def test_a_large_memory_trains_in_blocks_of_candidates(generator, monkeypatch):
    patterns, widths = ham.random_patterns(8, 1700, generator=generator), []
    build = ham.HebbianLayer.from_weight
    monkeypatch.setattr(
        ham.HebbianLayer, "from_weight", lambda w, **o: widths.append(w.shape[-1]) or build(w, **o)
    )
    memory = ham.store(patterns, fan_in=16, bits=8)
    assert set(widths) == {256}
    assert ham.measure_recall(memory, flips=85, probes=100).mean >= 0.99


def test_neurons_that_their_candidates_fail_get_every_input(generator, monkeypatch):
    def useless_for_one(weight, allowed, width, generator):
        columns = weight.abs().topk(width).indices
        columns[3] = 3
        return columns

    monkeypatch.setattr("hamtorch.storing.blocks._draw_candidates", useless_for_one)
    monkeypatch.setattr("hamtorch.storing.stages.by_neuron._MIN_CANDIDATES", 1)
    patterns = ham.random_patterns(6, 200, generator=generator)
    assert torch.equal(ham.store(patterns, fan_in=5)(patterns), patterns)


def test_it_logs_when_asked(generator, tmp_path, events):
    ham.store(ham.random_patterns(5, 40, generator=generator), fan_in=8, logdir=tmp_path)
    (folder,) = tmp_path.iterdir()
    run = events(folder)
    assert run.Scalars("loss/margin")[-1].step == 30
    assert run.Scalars("generalization/settled")[0].value == 1
    assert run.Scalars("attractors/stored")[0].value > 0
    assert [each.step for each in run.Scalars("attractors/basin_radius")] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("bits", [None, 2])
def test_on_a_gpu(bits, cuda, generator):
    patterns = ham.random_patterns(10, 100, generator=generator).to(cuda)
    assert torch.equal(ham.store(patterns, fan_in=16, bits=bits)(patterns), patterns)


def test_a_warm_start_keeps_the_budget_and_the_bits(tmp_path):
    bars = torch.eye(8, 12).repeat_interleave(3, 1)
    # Two bars vary in only six positions, so their mask does not show the budget.
    ham.save(ham.store(bars[:2], fan_in=9), tmp_path / "m")
    assert ham.store(bars[2:], start=ham.load(tmp_path / "m")).layer.mask.sum(1).max() == 9
    assert ham.store(bars[2:], start=ham.store(bars[:2], bits=4)).layer.bits == 4


def test_a_warm_start_needs_the_same_shape():
    start = ham.AssociativeMemory.from_patterns(torch.eye(36)[:2].view(2, 6, 6))
    with pytest.raises(ValueError, match=r"start's shape, \(6, 6\), got \(4, 9\)"):
        ham.store(torch.ones(1, 4, 9), start=start)


def test_whole_moves_recover_what_rounding_to_signs_loses(generator):
    memory = ham.store(ham.random_patterns(14, 80, generator=generator), fan_in=16, bits=1)
    assert ham.measure_recall(memory, flips=4, max_steps=1).mean >= 0.865


def test_rounding_keeps_the_fields_of_many_levels(generator):
    patterns = torch.randint(16, (16, 120), generator=generator)
    assert torch.equal(ham.store(patterns, fan_in=80, bits=2)(patterns), patterns)

import numpy as np
import pytest
import torch

import hamtorch as ham
from hamtorch.memories.hidden import HIDDEN
from hamtorch.nn.record import Record

BARS = torch.tensor([[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1]])


@pytest.fixture
def greys(generator):
    return torch.randint(256, (40, 6, 10), generator=generator, dtype=torch.uint8)


def test_a_result_says_what_it_found():
    memory = ham.store(BARS, hidden=True)
    result = memory.recall([[0, 0, 1, 1, 0, 0], [1, 0, 0, 1, 1, 1]])
    assert result.state.tolist() == BARS[1:].tolist()
    assert (result.pattern.tolist(), result.steps.tolist()) == ([1, 2], [0, 1])
    assert result.distance.tolist() == pytest.approx([0, 1 / 6])
    assert result.converged.all() and memory.stored.all()
    assert memory.recall(torch.zeros(0, 6)).state.shape == (0, 6)


def test_connections_and_reads_are_counted():
    memory = ham.store(BARS, fan_in=2, hidden=True)
    # Each column has one entry that is not its commonest value.
    assert (memory.input_connections, memory.readout_connections, memory.connections) == (6, 6, 12)
    assert (memory.sources.shape, memory.reads, memory.facts()["bits"]) == ((3, 2), 6 + 6, 1)


def test_a_neuron_reads_only_its_sources(generator):
    patterns = ham.random_patterns(8, 200, generator=generator)
    memory = ham.store(patterns, fan_in=12, hidden=True)
    probe = -patterns[0]
    probe[memory.sources[0].long()] *= -1
    assert memory.recall(probe).pattern == 0


def test_distance_tells_damaged_from_never_stored(digits, generator):
    memory = ham.store(digits[:300], hidden=True)
    stored, new = memory.recall(ham.corrupt(digits[:600], 3, generator=generator)).distance.chunk(2)
    assert stored.max() < new.min()


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_only_known_positions_count_and_they_stay(share, greys, generator):
    memory = ham.store(greys, fan_in=30, hidden=True)
    known = torch.rand(6, 10, generator=generator) < share
    result = memory.recall(torch.where(known, greys, torch.nan), known=known)
    assert result.state.dtype == torch.uint8 and torch.equal(result.state, greys)
    assert not result.distance.any()
    shifted = memory.recall(greys + 0.5, known=known).state
    assert torch.equal(shifted, greys + 0.5 * known)
    nothing = memory.recall(greys[0], known=known & False)
    assert (nothing.pattern, nothing.distance) == (-1, 1)


def test_a_flat_cover_does_not_elect_the_blankest_pattern(generator):
    patterns = torch.randint(100, 256, (4, 100), generator=generator)
    patterns[0] = 0
    covered = patterns * (torch.arange(100) < 30)
    assert ham.store(patterns, hidden=True).recall(covered).pattern.tolist() == [0, 1, 2, 3]


def test_bad_probes_and_options_are_refused():
    memory = ham.store(BARS, hidden=True)
    with pytest.raises(ValueError, match=r"finite.*\[0, 2\].*known="):
        memory.recall([0, 0, torch.nan, 0, 0, 0])
    with pytest.raises(ValueError, match="temperature="):
        memory.recall(BARS, temperature=0.5)
    with pytest.raises(ValueError, match="shape"):
        memory.recall([0, 1])
    output = memory(torch.tensor([[1, 1, 0, 0, 0, torch.inf], [1.0, 1, 0, 0, 0, 0]]))
    assert output[0].isnan().all() and output[1].tolist() == BARS[0].tolist()


def test_a_trajectory_moves_at_once_or_position_by_position():
    memory, probe = ham.store(BARS, hidden=True), [1, 0, 0, 0, 1, 1]
    assert memory.trajectory(probe).tolist() == [probe, BARS[2].tolist()]
    assert memory.trajectory(BARS[0]).tolist() == BARS[:1].tolist()
    slowly = memory.trajectory(probe, asynchronous=True)
    assert slowly.tolist() == [probe, [0, 0, 0, 0, 1, 1], BARS[2].tolist()]
    assert torch.equal(memory.recall(probe, asynchronous=True).state, BARS[2])


def test_forward_is_exact_and_its_gradient_leads_to_another_pattern(generator):
    patterns = torch.randn(30, 12, generator=generator, dtype=torch.float64)
    memory = ham.store(patterns, hidden=True).requires_grad_(False)
    probe = patterns[0].lerp(patterns[1], 0.3).requires_grad_()
    assert torch.equal(memory(probe), patterns[0])
    optimizer = torch.optim.Adam([probe], 0.05)
    for _ in range(40):
        optimizer.zero_grad()
        (memory(probe) - patterns[1]).square().sum().backward()
        optimizer.step()
    assert torch.equal(memory(probe), patterns[1])


def test_weights_train_to_new_probes_and_are_saved(generator, tmp_path):
    patterns, probes = ham.random_patterns(10, 40, networks=2, generator=generator)
    memory = ham.store(patterns, fan_in=16, hidden=True)
    assert (memory(probes) == patterns).all(1).sum() < 5
    optimizer = torch.optim.Adam(memory.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        (memory(probes) - patterns).square().mean().backward()
        optimizer.step()
    ham.save(memory, tmp_path / "m")
    assert (ham.load(tmp_path / "m").recall(probes).state == patterns).all(1).sum() >= 8
    grown = ham.store(start=memory, forget=[0], best_effort=True)
    assert torch.equal(grown.codes, memory.codes[1:])
    memory.reset_parameters()
    assert memory.stored.all()


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x > 127,
        lambda x: (x > 127) * -1.0,
        lambda x: (x.short() - 128).to(torch.int8),
        lambda x: x.long() * 2**40 + 1,
        lambda x: x / 255,
        lambda x: (x.double() / 40).exp(),
        lambda x: (x.double() - 127) * 1.3e306,
        lambda x: (x / 7).bfloat16(),
        lambda x: x.numpy().astype(np.uint16) * 257,
    ],
)
def test_any_data_comes_back_bit_for_bit_also_from_a_file(convert, greys, tmp_path):
    data = convert(greys)
    ham.save(ham.store(data, hidden=True), tmp_path / "m")
    memory, wanted = ham.load(tmp_path / "m"), torch.as_tensor(data)
    probes = wanted.clone()
    probes[:, 0, :3] = wanted[:, 1, :3]
    state = memory.recall(probes).state
    assert (state.dtype, state.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(state.view(torch.uint8), wanted.view(torch.uint8))
    assert torch.equal(memory.half()(probes).double(), wanted.double())


def test_two_levels_take_one_bit_each_in_a_file(generator, tmp_path):
    ham.save(
        ham.store(ham.random_patterns(100, 800, generator=generator), 8, hidden=True),
        tmp_path / "m",
    )
    assert (tmp_path / "m").stat().st_size < 100 * (800 / 8 + 2 * 8) + 1500


@pytest.mark.parametrize(
    ("header", "tensors", "cause"),
    [
        ({"shape": [10**6, 10**6]}, {}, "do not hold"),
        ({"shape": [2]}, {}, "positions below 2"),
        ({}, {"targets": torch.zeros(2)}, "targets"),
        ({}, {"weight": torch.zeros(2)}, "weights"),
        ({}, {"gain": torch.zeros(1)}, "ranges"),
    ],
)
def test_a_record_that_does_not_fit_together_is_refused(header, tensors, cause):
    record = HIDDEN.to_record(ham.store(BARS, hidden=True))
    with pytest.raises(ValueError, match=cause):
        HIDDEN.from_record(Record(record.header | header, record.tensors | tensors))


def test_a_blank_of_the_same_size_loads_keys_and_labels(greys):
    memory, blank = (
        ham.store(greys, 8, targets=torch.arange(40) % 3, hidden=True),
        ham.HiddenMemory(60),
    )
    blank.load_state_dict(memory.state_dict())
    assert (blank.shortlist, blank.shape) == (memory.shortlist, (6, 10))
    assert torch.equal(blank.recall(greys).state, torch.arange(40) % 3)
    with pytest.raises(RuntimeError, match="size mismatch"):
        ham.HiddenMemory(61).load_state_dict(memory.state_dict())

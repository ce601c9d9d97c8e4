"""Trajectories, temperature, and what a result says it found."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hamtorch as ham
from hamtorch.maths.row_index import fingerprints

M, H = ham.AssociativeMemory, ham.HebbianLayer


def test_trajectories_by_hand():
    chain = M(H.from_weight([[1, 0, 0], [1, 0, 0], [0, 1, 0]]))
    expected = [[1, -1, -1], [1, 1, -1], [1, 1, 1]]
    assert chain.trajectory([1, -1, -1]).tolist() == expected
    assert chain.trajectory([1, -1, -1], asynchronous=True).tolist() == expected
    assert chain.trajectory([1, -1, -1], asynchronous=True, by_step=True).tolist() == expected[::2]
    assert chain.trajectory([1, 1, 1]).tolist() == [[1, 1, 1]]
    with pytest.raises(ValueError, match="one probe, got 3"):
        chain.trajectory(expected)


@given(st.integers(0, 999), st.integers(1, 6), st.booleans(), st.sampled_from([0, 0.5]))
def test_a_trajectory_runs_from_the_probe_to_where_recall_ends(seed, steps, asynchronous, heat):
    def options():
        return {
            "asynchronous": asynchronous,
            "temperature": heat,
            "generator": torch.Generator().manual_seed(seed),
        }

    generator = torch.Generator().manual_seed(seed)
    memory = M(H(6, generator=generator), shape=(2, 3))
    probe = ham.random_patterns(2, 3, generator=generator)
    path = memory.trajectory(probe, steps, **options())
    assert torch.equal(path[0], probe)
    assert torch.equal(path[-1], memory.recall(probe, steps, **options()).state)
    if asynchronous:
        assert ((path[1:] != path[:-1]).sum((1, 2)) == 1).all()
    elif not heat:
        assert torch.equal(memory(path[:-1]), path[1:])


def test_energy_falls_and_overlap_rises_along_a_trajectory(generator):
    patterns = ham.random_patterns(3, 100, generator=generator)
    memory = M.from_patterns(patterns)
    path = memory.trajectory(ham.corrupt(patterns, 20, generator=generator)[0], asynchronous=True)
    assert (np.diff(memory.energy(path)) < 0).all()
    torch.testing.assert_close(memory.overlaps(path)[:, 0], torch.linspace(0.6, 1, 21))


@pytest.mark.parametrize(
    ("levels", "edges", "scale"), [((-1, 1), [0], 3), ((0, 1, 2), [-1, 2], 0.75)]
)
@pytest.mark.parametrize("batch", [1, 20_000])
def test_states_at_a_temperature_follow_boltzmann(levels, edges, scale, batch, generator):
    layer = H.from_weight([[0, 1, -1], [1, 0, 0.5], [-1, 0.5, 0]], bias=torch.tensor([0.5, 0, 1]))
    memory = M(layer, ham.MultilevelThreshold(levels, edges))
    every = torch.tensor([*itertools.product(levels, repeat=3)]).float()
    start = every[:1].repeat(batch, 1)
    options = {"asynchronous": True, "temperature": 1.5, "generator": generator}
    if batch == 1:
        ends = memory.trajectory(start[0], 9000, by_step=True, **options)
    else:
        ends = memory.recall(start, 20, **options).state
    shares = (ends[:, None] == every).all(-1).float().mean(0)
    expected = (-memory.energy(every) / (1.5 * scale)).softmax(0)
    torch.testing.assert_close(shares, expected, atol=0.012 if batch > 1 else 0.025, rtol=0)


@pytest.mark.parametrize("levels", [(-1, 1), (0, 255)])
def test_one_hebbian_pattern_melts_at_a_temperature_of_one(levels, generator):
    pattern = ham.random_patterns(1, 400, levels, generator=generator)
    memory = M.from_patterns(pattern)
    for heat, overlap in ((0.5, 0.9575), (0.8, 0.7104), (1.3, 0)):
        end = memory.recall(
            pattern.expand(100, -1), 20, asynchronous=True, temperature=heat, generator=generator
        )
        assert memory.overlaps(end.state).mean().item() == pytest.approx(overlap, abs=0.04)
    with pytest.raises(ValueError, match="temperature"):
        memory.recall(pattern, temperature=-1)


def test_results_name_their_pattern_even_from_a_compact_file(generator, tmp_path):
    patterns = ham.random_patterns(4, 200, generator=generator)
    memory = M.from_patterns(patterns)
    ham.save(memory.compact(), tmp_path / "m")
    blank = M(ham.CompactLayer(200))
    blank.load_state_dict(ham.load(tmp_path / "m").state_dict())
    for each in (memory, ham.load(tmp_path / "m"), blank):
        probes = torch.cat([ham.corrupt(patterns.flip(0), 10, generator=generator), -patterns[:2]])
        result = each.recall(probes.view(2, 3, 200))
        probes.fill_(1), result.state.fill_(1)
        for found in (result, pickle.loads(pickle.dumps(result))):
            assert found.pattern.tolist() == [[3, 2, 1], [0, -1, -1]]
            assert found.distance.flatten().tolist() == pytest.approx([0.05] * 4 + [1] * 2)
        assert (each.count, len(result)) == (4, 3)
    assert blank.stored is None
    known = torch.arange(200) < 100
    assert memory.recall(patterns[1] * known, known=known).distance == 0


def test_fingerprints_are_those_that_files_hold():
    # The first two outputs of SplitMix64 from a seed of 0, made odd.
    expected = [0xE220A8397B1DCDAF - 2**64, 0x6E789E6AA1B965F5]
    assert fingerprints(torch.eye(2, dtype=torch.uint8)).tolist() == expected


def test_keys_recall_their_labels(tmp_path):
    keys, labels = torch.tensor([[2.5, 0.0], [0.0, 1.0], [0.0, 2.0]]), torch.tensor([7, 3, 3])
    threshold = ham.MultilevelThreshold((3, 7, 9), (0, 100))
    memory = M(H.from_weight([[1, -1]]), threshold, patterns=keys, targets=labels)
    ham.save(memory.compact(), tmp_path / "m")
    for each in (memory, ham.load(tmp_path / "m")):
        assert torch.equal(each.recall(keys).state, labels) and each.stored.all()
        result = each.recall([[0.0, 1.85], [500, 0]])
        assert (result.state.tolist(), result.pattern.tolist()) == ([3, 9], [2, -1])
        assert result.distance.tolist() == pytest.approx([0.15 / 2.5 / (72 / 255) / 2, 1])
        assert each.recall([torch.nan, 1.0], known=[False, True]).pattern == 1


def test_from_patterns_shows_what_it_holds_and_refuses_continuous_data(generator):
    patterns = ham.random_patterns(20, 60, generator=generator)
    weight = (patterns.T @ patterns).fill_diagonal_(0)
    held = (torch.where(patterns @ weight > 0, 1, -1) == patterns).all(1)
    assert torch.equal(M.from_patterns(patterns).stored, held) and 0 < held.sum() < 20
    with pytest.raises(ValueError, match="look continuous"):
        M.from_patterns(torch.rand(3, 10, generator=generator))
    assert M.from_patterns(patterns / 4 * patterns.roll(1).clamp_min(0)).levels.values.tolist() == [
        -0.25,
        0,
        0.25,
    ]


def test_a_memory_that_owns_its_grid_rounds_probes(generator):
    memory = M.from_patterns(ham.random_patterns(2, 40, generator=generator))
    memory.rounds_probes = True
    assert torch.equal(memory.recall(0.3 * memory.patterns).state, memory.patterns)
    with pytest.raises(ValueError, match="only the levels"):
        memory.recall(memory.patterns / 0)

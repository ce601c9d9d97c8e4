import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hamtorch as ham


def memory_of(weight):
    return ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight))


def test_a_two_cycle_is_reported_and_asynchronous_recall_escapes_it():
    memory = memory_of([[0, 1], [1, 0]])
    end = memory.recall([[1, -1], [1, 1]], max_steps=7)
    assert end.state.tolist() == [[-1, 1], [1, 1]]
    assert (end.steps.tolist(), end.converged.tolist()) == ([7, 0], [False, True])
    end = memory.recall([1, -1], asynchronous=True)
    assert (end.state.tolist(), int(end.steps), bool(end.converged)) == ([-1, -1], 1, True)


def test_energy_by_hand():
    assert memory_of([[0, 2], [2, 0]]).energy([[1, 1], [1, -1]]).tolist() == [-2, 2]


@given(st.sampled_from([(-1, 1), (0, 1), (-3, -1, 1, 3)]), st.integers(0, 99))
def test_asynchronous_recall_never_raises_the_energy(levels, seed):
    generator = torch.Generator().manual_seed(seed)
    patterns, state = ham.random_patterns(6, 14, levels, networks=2, generator=generator).double()
    memory = ham.AssociativeMemory.from_patterns(patterns, levels=levels)
    for _ in range(3):
        following = memory.recall(state, 1, asynchronous=True, generator=generator).state
        assert (memory.energy(following) <= memory.energy(state) + 1e-9).all()
        state = following


@pytest.mark.parametrize("prior", ["hebb", "covariance", "storkey", "projection"])
@pytest.mark.parametrize("levels", [(-1, 1), (0, 255), (-3, -1, 1, 3), (0, 1, 2, 3)])
def test_a_lightly_loaded_memory_works_untrained(prior, levels, generator):
    patterns = ham.random_patterns(3, 500, levels, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, prior=prior, fan_in=250)
    assert torch.equal(
        memory.recall(ham.corrupt(patterns, 10, generator=generator)).state, patterns
    )


@pytest.mark.parametrize("fill", [torch.nan, 0, 7])
def test_values_at_unknown_positions_are_ignored(fill, generator):
    patterns = ham.random_patterns(4, 100, generator=generator)
    memory, known = ham.AssociativeMemory.from_patterns(patterns), torch.arange(100) < 40
    assert torch.equal(
        memory.recall(patterns.masked_fill(~known, fill), known=known).state, patterns
    )


def test_known_positions_stay_clamped_even_when_wrong(generator):
    patterns = ham.random_patterns(4, 100, generator=generator)
    probes, known = ham.corrupt(patterns, 5, generator=generator), torch.arange(100) < 60
    memory = ham.AssociativeMemory.from_patterns(patterns)
    for each in (memory, memory.compact()):
        assert torch.equal(
            each.recall(probes, known=known).state, torch.where(known, probes, patterns)
        )


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 0.0, 0.5, 3.0])
def test_bad_probes_never_come_back_as_a_recall(bad, compact, generator):
    patterns = ham.random_patterns(2, 30, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, fan_in=3)
    memory, probes = memory.compact() if compact else memory, patterns.clone()
    probes[1, 4] = bad
    with pytest.raises(ValueError, match=r"only the levels -1, 1, got .* at \[1, 4\]"):
        memory.recall(probes)
    assert memory(probes).isnan().sum(1).tolist() == [0, 0 if probes.isfinite().all() else 30]
    with pytest.raises(ValueError, match=r"shape \(\*, 30\), got \(2, 29\)"):
        memory.recall(patterns[:, 1:])


def test_probes_keep_their_shape_and_dtype(generator):
    images = ham.random_patterns(2, 48, generator=generator).view(2, 6, 8) > 0
    memory = ham.AssociativeMemory.from_patterns(images)
    for probes in (
        images,
        images[0],
        images.flatten(1).byte(),
        images.expand(3, 2, 6, 8).double(),
        images[:0],
    ):
        for each in (memory, memory.compact()):
            state = each.recall(probes).state
            assert state.dtype == probes.dtype
            assert torch.equal(state, probes)
            assert torch.equal(each(probes), probes)
    assert memory.recall(images.numpy()[::-1]).steps.shape == (2,)


def test_a_hetero_associative_memory_steps_but_does_not_iterate(generator):
    patterns, codes = ham.random_patterns(3, 50, generator=generator), 2 * torch.eye(3) - 1
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_patterns(patterns, targets=codes))
    assert torch.equal(memory(patterns), codes)
    assert torch.equal(memory.compact()(patterns), codes)
    with pytest.raises(ValueError, match="as many outputs as inputs"):
        memory.recall(patterns)


def test_a_second_order_memory_holds_more_patterns_than_neurons(generator):
    patterns = ham.random_patterns(32, 30, generator=generator)
    memory = ham.AssociativeMemory(ham.QuadraticLayer.from_patterns(patterns))
    assert ham.measure_recall(memory, patterns, flips=1, probes=200).mean > 0.9
    known = torch.arange(30) < 25
    assert (memory.recall(patterns, known=known).state == patterns).all(1).sum() >= 30


def test_a_cast_that_would_lose_a_pattern_is_refused_and_changes_nothing(generator):
    patterns = ham.random_patterns(30, 64, range(256), generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, levels=range(256), prior="projection")
    with pytest.raises(ValueError, match="bfloat16 would lose 30 stored patterns"):
        torch.nn.Sequential(memory).bfloat16()
    assert torch.equal(memory(patterns), patterns)


def test_soft_sweeps_complete_what_a_hard_first_guess_would_not(generator):
    patterns = (torch.rand(30, 300, generator=generator) < 0.2).float()
    memory, known = ham.store(patterns, fan_in=30), torch.arange(300) < 60
    hard = torch.where(known, patterns, memory.layer.centre)
    for _ in range(50):
        hard = torch.where(known, patterns, memory(hard))
    soft = memory.recall(patterns, known=known).state
    assert (soft == patterns).all(1).sum() >= (hard == patterns).all(1).sum() + 3

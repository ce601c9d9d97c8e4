import itertools
import json

import pytest
import torch
from scipy.linalg import hadamard

import hamtorch as ham
from hamtorch.maths.row_index import RowIndex
from tests.stand_in import StandIn

M = ham.AssociativeMemory


def test_every_state_of_a_pair_of_neurons():
    memory = M.from_patterns([[1, 1]])
    states = list(itertools.product((1, -1), repeat=2))
    found = ham.attractors(memory, states)
    assert found.shares == {
        "stored": 0.25,
        "inverted": 0.25,
        "mixture": 0,
        "other": 0,
        "cycle": 0.5,
    }
    assert found.examples["inverted"].tolist() == [[-1, -1]]
    assert found.examples["mixture"].shape == (0, 2)
    assert ham.attractors(memory, states, asynchronous=True).shares["cycle"] == 0


@pytest.mark.parametrize("levels", [(-1, 1), (0, 255)])
def test_a_hebbian_memory_of_three_has_the_textbook_attractors(levels, generator):
    patterns = ham.random_patterns(3, 400, levels, generator=generator).view(3, 20, 20)
    found = ham.attractors(M.from_patterns(patterns), 400, repeats=0)
    assert found.shares["stored"] == pytest.approx(found.shares["inverted"], abs=0.1)
    assert found.shares["mixture"] > 0.1 and found.shares["other"] == 0
    assert float(found.pattern_shares.sum()) == pytest.approx(found.shares["stored"])
    signs = patterns.flatten(1).gt(0) * 2.0 - 1
    choices = torch.tensor(list(itertools.product((1.0, -1.0), repeat=3)))
    mixtures = {tuple(row) for row in (choices @ signs > 0).tolist()}
    assert {tuple(row) for row in found.examples["mixture"].flatten(1).gt(0).tolist()} == mixtures
    assert found.examples["stored"].shape == (3, 20, 20) and found.radii is None


def test_kinds_are_told_apart_among_similar_patterns(generator):
    # Every state is a fixed point here, so the starts are the ends.
    base = ham.random_patterns(1, 300, generator=generator)
    patterns = ham.corrupt(base.repeat(9, 1), 45, generator=generator)
    layer = ham.HebbianLayer.from_patterns(patterns)
    memory = M(layer, patterns=patterns)
    memory.recall = lambda probes, *_, **__: ham.Recall(probes, None, probes[:, 0] != 0)
    three, five = patterns[[1, 4, 7]].sum(0).sign(), -patterns[:5].sum(0).sign()
    against = (patterns[0] + patterns[1] - patterns[2]).sign()
    ends = {
        "mixture": [three, five, against, ham.corrupt(three, 4, generator=generator)],
        "other": [ham.corrupt(patterns[2], 2, generator=generator), base[0].roll(1)],
        "inverted": [-patterns[8]],
    }
    for kind, states in ends.items():
        assert ham.attractors(memory, torch.stack(states), repeats=0).shares[kind] == 1


def test_an_overloaded_memory_ends_elsewhere(generator):
    memory = M.from_patterns(ham.random_patterns(60, 100, generator=generator))
    found = ham.attractors(memory, 100, asynchronous=True, repeats=2)
    assert found.shares["other"] > 0.8 and found.shares["stored"] == 0
    assert found.radii.tolist() == [-1] * 60
    assert "0 of 60 patterns are fixed points" in str(found)


def test_the_radius_of_a_lone_pattern_is_just_under_half():
    # With 20 of 41 flipped, the right neurons' fields tie; with 19, every field is right.
    memory = M.from_patterns(torch.ones(1, 41), levels=(-1, 1))
    found = ham.attractors(memory, 10)
    assert found.radii.tolist() == [19]
    assert json.loads(json.dumps(found.summary()))["radii"] == [19]


@pytest.mark.parametrize("levels", [(-1, 1), (-3, -1, 1, 3)])
def test_radii_agree_with_measured_recall(levels, generator):
    patterns = ham.random_patterns(6, 80, levels, generator=generator)
    memory = M.from_patterns(patterns, prior="projection")
    radii = ham.attractors(memory, 1, recall=0.5, repeats=100).radii.tolist()
    for pattern, radius in zip(patterns.split(1), radii, strict=True):
        inside, outside = (
            ham.measure_recall(memory, pattern, flips=radius + shift, probes=200).mean
            for shift in (-2, 3)
        )
        assert inside > 0.5 > outside


def test_damaged_starts_and_the_seed():
    patterns = torch.tensor(hadamard(64)[1:5])
    memory = M.from_patterns(patterns)
    near = ham.attractors(memory, 10, flips=3, repeats=0)
    assert near.starts == 12 and near.pattern_shares.tolist() == [0.25] * 4
    assert ham.attractors(memory, 4, damage=lambda rows, _: -rows).shares["inverted"] == 1
    first, again, other = (ham.attractors(memory, 50, seed=seed).summary() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"starts": 0}, "starts"),
        ({"starts": [[1, 1]]}, "starts"),
        ({"starts": [[1, 1, 1]], "flips": 1}, "must be a count"),
        ({"flips": 1, "damage": print}, "only one"),
        ({"recall": 0}, "recall"),
    ],
)
def test_bad_requests_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ham.attractors(M.from_patterns([[1, -1, 1]]), **options)


def test_rows_are_found_by_value():
    index = RowIndex(torch.tensor([[2.0, 1], [0, 1], [2, 1]]))
    assert index.find(torch.tensor([[[-0.0, 1], [2, 1], [1, 2], [9, 9]]])).tolist() == [
        [1, 0, 3, 3]
    ]


def test_mixtures_are_found_in_cudas_deterministic_mode(generator):
    patterns = ham.random_patterns(3, 200, generator=generator)
    with StandIn("cuda", deterministic=True) as gpu:
        patterns = patterns.to(gpu.device)
        with pytest.raises(RuntimeError, match="median does not have a deterministic"):
            patterns.median(0)
        memory = ham.AssociativeMemory.from_patterns(patterns)
        result = ham.attractors(memory, patterns.sum(0, keepdim=True).sign(), repeats=2)
        assert ham.information.survival(memory)[0].information.recall == 1
    assert result.shares["mixture"] == 1

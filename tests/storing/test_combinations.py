"""Options of `store` together, and what survives a warm start or a state dict."""

import pytest
import torch

import hamtorch as ham


@pytest.fixture
def signs(generator):
    return ham.random_patterns(6, 48, generator=generator)


@pytest.fixture
def reals(generator):
    return torch.rand(6, 48, generator=generator)


def test_keys_keep_their_grid_without_hidden_neurons(generator, tmp_path):
    keys, labels = torch.rand(30, 48, generator=generator), torch.arange(30) % 4
    memory = ham.store(keys, targets=labels, levels=4, fan_in=48)
    ham.save(memory, tmp_path / "m")
    for each in (memory, ham.load(tmp_path / "m")):
        assert len(each.levels) == 4 and torch.equal(each.recall(keys).state, labels)


def test_patterns_far_outside_a_kept_grid_are_refused(reals):
    start = ham.store(reals[:3], levels=4, hidden=True)
    assert ham.store(reals[3:] * 1.05, start=start).count == 6
    with pytest.raises(ValueError, match="would flatten"):
        ham.store(reals[3:] * 255, start=start)


def test_a_hidden_start_keeps_each_of_its_limits(signs, reals):
    start = ham.store(signs[:4], hidden=True, fan_in=5, bits=1)
    assert ham.store(signs[4:], start=start, connections=2000).fan_in == 5
    start = ham.store(signs[:4], hidden=True, connections=170, bits=1)
    assert ham.store(signs[4:], start=start, fan_in=30).connections <= 170
    with pytest.raises(ValueError, match="bits=1"):
        ham.store(reals, start=start)


def test_a_warm_start_trains_for_the_same_damage(digits):
    images, covered = digits[:7] > 7, ham.damage.square(4)
    grown = ham.store(images[6:], start=ham.store(images[:6], fan_in=12, damage=covered))
    assert ham.measure_recall(grown, damage=covered).mean > 0.97
    own = ham.store(images[:6], hidden=True, noise=0.1, damage=lambda patterns, _: patterns)
    with pytest.raises(ValueError, match="give damage= again"):
        ham.store(images[6:], start=own)
    assert ham.store(images[6:], start=own, damage=covered).settings["noise"] == 0.1


@pytest.mark.parametrize("hidden", [False, True])
def test_a_state_dict_brings_its_rounding_and_drops_other_names(hidden, reals):
    source = ham.store(reals[:3], levels=4, hidden=hidden, names=["x", "y", "z"])
    other = ham.store(reals[3:].round(), hidden=hidden, names=["a", "b", "c"])
    source.load_state_dict(source.state_dict())
    other.load_state_dict(source.state_dict())
    assert (source.names, other.names) == (("x", "y", "z"), None)
    assert other.recall(reals[:3]).distance.tolist() == [0, 0, 0]
    exported = torch.export.export(other, (other.patterns,)).module()
    assert torch.equal(exported(other.patterns), other.patterns)


def test_a_forgotten_patterns_values_go_too(generator):
    patterns = torch.randint(4, (4, 48), generator=generator)
    patterns[2, 0] = 777
    memory = ham.store(start=ham.store(patterns, hidden=True), forget=2)
    assert memory.levels.values.tolist() == [0, 1, 2, 3]


def test_compaction_keeps_the_names_of_the_same_patterns(signs):
    memory = ham.store(signs, names=range(6), hidden=False)
    assert memory.compact(patterns=signs).names == memory.names
    assert memory.compact(patterns=signs.flip(0)).names is None


def test_attractors_of_a_hidden_memory_of_booleans(signs):
    assert ham.attractors(ham.store(signs > 0, hidden=True), 20, repeats=0).shares["stored"] == 1

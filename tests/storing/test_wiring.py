import pickle
from dataclasses import replace

import pytest
import torch

import hamtorch as ham
from hamtorch.memories.associative.task import StoreTask
from hamtorch.storing import plans
from hamtorch.storing.job import Job
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest
from hamtorch.storing.stages.network import NetworkTraining
from hamtorch.storing.stages.network_repair import NetworkRepair


@pytest.fixture
def shorter_runs(monkeypatch):
    monkeypatch.setattr(plans, "_MAX_STEPS", 160)


def task_of(patterns, bits, **limits):
    levels, options = ham.MultilevelThreshold().stairs, StoreOptions(bits=bits, **limits)
    return StoreTask(StoreRequest(patterns=patterns, levels=levels, options=options))


def weights_of(memory):
    return memory.layer.connection_list().dense(memory.size)[0].detach().float()


def test_a_fifth_of_the_thesiss_connections_recall_as_well(generator, tmp_path, events):
    patterns = ham.random_patterns(10, 100, generator=generator)
    memory = ham.store(patterns, connections=600, logdir=tmp_path)
    assert memory.connections <= 600 and len(memory.layer.mask.sum(1).unique()) > 1
    assert ham.measure_recall(memory, flips=5, probes=3000, seed=9).mean >= 0.99
    run = events(next(tmp_path.glob("*/network*")))
    connections, losses = (
        [each.value for each in run.Scalars(tag)] for tag in ("connections", "loss/recall")
    )
    assert connections[0] > 2000 and connections[-1] == 600 and len(losses) == len(connections) - 1


def test_easy_jobs_leave_the_whole_network_alone(generator, monkeypatch):
    monkeypatch.setattr(NetworkTraining, "__call__", lambda *_: pytest.fail("it ran"))
    patterns = ham.random_patterns(5, 60, generator=generator)
    allowed = torch.rand(60, 60, generator=generator) < 0.6
    memory = ham.store(patterns, connections=1200, bits=2, wiring=ham.Wiring(allowed=allowed))
    assert memory.connections <= 1200 and not weights_of(memory)[~allowed].any()


@pytest.mark.parametrize(("levels", "bits"), [(2, 1), (3, None)])
@pytest.mark.usefixtures("shorter_runs")
def test_every_limit_holds_at_once_and_energy_never_rises(levels, bits, generator, tmp_path):
    patterns = torch.randint(levels, (5, 48), generator=generator)
    allowed = torch.rand(48, 48, generator=generator) < 0.85
    wiring = ham.Wiring(fan_out=14, symmetric=True, allowed=allowed)
    first = ham.store(patterns[:4], connections=620, bits=bits, wiring=wiring)
    if bits is None:
        ham.save(first, tmp_path / "m")
        first = ham.load(tmp_path / "m")
    memory = ham.store(patterns[4:], start=first)
    weight = weights_of(memory)
    assert ham.Wiring.from_settings(memory.settings) == wiring != ham.Wiring(14, True)
    assert torch.equal(weight, weight.T) and not weight[~allowed].any()
    assert weight.count_nonzero(0).max() <= 14 and weight.count_nonzero() <= 620
    assert torch.equal(memory(patterns), patterns) and memory.layer.bits == bits
    for probe in torch.randint(levels, (5, 48), generator=generator):
        energy = memory.energy(memory.trajectory(probe, asynchronous=True).double())
        assert len(energy) > 1 and (energy.diff() <= 1e-6 * energy.abs().max()).all()


def test_it_trains_for_the_damage_that_is_expected(generator, monkeypatch):
    images = ham.random_patterns(10, 64, generator=generator).view(10, 8, 8)

    def scrambled(pictures, generator):
        pictures[:, :, :5] = torch.randn(len(pictures), 8, 5, generator=generator)
        return pictures

    ready = ham.store(images, fan_in=16, damage=scrambled)
    monkeypatch.setattr(plans, "whole_network_may_help", lambda *_: False)
    plain = ham.store(images, fan_in=16)
    before, after = (
        ham.measure_recall(each, damage=scrambled, seed=5).mean for each in (plain, ready)
    )
    assert before < 0.95 < 0.98 < after


@pytest.mark.usefixtures("shorter_runs")
def test_it_trains_for_noisy_weights_in_the_datas_own_values(generator):
    patterns = ham.random_patterns(6, 50, (0, 1), generator=generator)

    def recall_under_noise(memory):
        clean, shares = memory.layer.weight.detach().clone(), []
        for seed in range(40):
            errors = torch.randn(50, 50, generator=generator) * memory.layer.mask
            memory.layer.weight.data = clean + 0.25 * clean.abs().amax(1, keepdim=True) * errors
            shares.append(ham.measure_recall(memory, flips=2, probes=30, seed=seed).mean)
        return sum(shares) / len(shares)

    plain, ready = (
        recall_under_noise(ham.store(patterns, fan_in=10, wiring=ham.Wiring(weight_noise=each)))
        for each in (0, 0.25)
    )
    assert 1 - ready < (1 - plain) / 2


@pytest.mark.parametrize(("bits", "symmetric"), [(None, False), (None, True), (4, True), (1, True)])
def test_repair_stores_every_pattern_within_the_wiring(bits, symmetric, generator):
    patterns = ham.random_patterns(12, 40, generator=generator)
    wiring = ham.Wiring(symmetric=symmetric)
    task = task_of(patterns, bits)
    hebbian = ham.HebbianLayer.from_patterns(patterns, min_weight=2).connection_list()
    codes = hebbian.weights.sign() if bits == 1 else hebbian.weights / 2
    network = hebbian._replace(weights=codes)
    limits = StoreOptions(bits=bits, wiring=wiring)
    repaired = NetworkRepair()(Job(task=task, options=limits, seed=0, generator=generator), network)
    before, after = (task.assemble(each) for each in (network, repaired))
    assert task.size == 40 and (before(patterns) != patterns).any(1).sum() >= 4
    assert torch.equal(after(patterns), patterns)
    old, new = weights_of(before), weights_of(after)
    assert not new[old == 0].any() and (old != new).float().mean() < 0.1
    assert torch.equal(new, new.T) == symmetric


def test_repair_turns_no_weight_against_its_sources_sign(generator):
    patterns = ham.random_patterns(6, 40, generator=generator)
    signs = torch.tensor([1, -1]).repeat(20)
    limits = StoreOptions(wiring=ham.Wiring(signs=signs))
    task = task_of(patterns, None, wiring=limits.wiring)
    hebbian = ham.HebbianLayer.from_patterns(patterns).connection_list()
    # Weights near zero are as cheap to move one way as the other.
    network = hebbian._replace(weights=0.01 * signs[hebbian.sources])
    repaired = NetworkRepair()(Job(task=task, options=limits, seed=0, generator=generator), network)
    memory = task.assemble(repaired)
    assert torch.equal(memory(patterns), patterns) and (weights_of(memory) * signs >= 0).all()


@pytest.mark.parametrize(("bits", "symmetric"), [(None, False), (1, False), (4, True)])
def test_repair_finds_inputs_for_a_neuron_that_lost_its_own(bits, symmetric, generator):
    patterns = ham.random_patterns(8, 60, generator=generator)
    wiring = ham.Wiring(symmetric=symmetric)
    task = task_of(patterns, bits)
    layer = ham.HebbianLayer.from_patterns(task.inputs, min_weight=2)
    layer.mask[0] = layer.mask[:, 0] = False
    hebbian = layer.connection_list()
    network = hebbian._replace(weights=hebbian.weights.sign() if bits else hebbian.weights)
    limits = StoreOptions(connections=layer.connections, bits=bits, wiring=wiring)
    repaired = NetworkRepair()(Job(task=task, options=limits, seed=0, generator=generator), network)
    memory = task.assemble(repaired)
    assert torch.equal(memory(patterns), patterns) and repaired.counts[0] > 0
    assert limits.breaches(memory.layer.connection_list(), 60) == []


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"connections": 30}, "raise connections= above 30"),
        ({"wiring": ham.Wiring(fan_out=1)}, "raise fan_out above 1"),
        ({"wiring": ham.Wiring(allowed=torch.ones(40, 40).tril())}, r"positions \[?0.* allowed="),
    ],
)
def test_a_wiring_that_cannot_work_says_what_to_loosen(options, advice, generator, monkeypatch):
    monkeypatch.setattr(plans, "_MIN_STEPS", 20)
    with pytest.raises(ham.StorageError, match=advice):
        ham.store(ham.random_patterns(12, 40, generator=generator), **options)


def test_shallow_training_stands_in_where_deep_training_fails(generator, monkeypatch):
    monkeypatch.setattr(plans, "_MIN_STEPS", 20)
    train = NetworkTraining._train

    def cut_short_if_deep(stage, job, network):
        is_deep = stage.depth == NetworkTraining.depth
        return train(replace(stage, steps=1) if is_deep else stage, job, network)

    monkeypatch.setattr(NetworkTraining, "_train", cut_short_if_deep)
    memory = ham.store(ham.random_patterns(10, 100, generator=generator), connections=490)
    # Neurons that train alone recall about half on this budget.
    assert ham.measure_recall(memory, flips=5, probes=3000, seed=9).mean >= 0.7


def test_a_memory_that_breaks_its_wiring_is_never_returned(generator, monkeypatch):
    monkeypatch.setattr(ham.Wiring, "needs_network_training", False)
    with pytest.raises(RuntimeError, match="fan_out, symmetric"):
        ham.store(ham.random_patterns(3, 40, generator=generator), wiring=ham.Wiring(12, True))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ham.Wiring(fan_out=0), "fan_out must be"),
        (lambda: ham.Wiring(symmetric="no"), "True or False"),
        (lambda: ham.Wiring(allowed=[[0.5]]), "only True and False"),
        (lambda: ham.Wiring(weight_noise=15), "weight_noise must be"),
        (lambda: ham.store(torch.eye(4), wiring=ham.Wiring(allowed=torch.eye(3))), r"\(4, 4\)"),
        (
            lambda: ham.store(
                torch.eye(4), targets=torch.eye(4), wiring=ham.Wiring(symmetric=True)
            ),
            "not targets=",
        ),
    ],
)
def test_bad_wirings(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize(
    ("keys", "values", "options"),
    [
        ("binary", "labels", {}),
        ("continuous", "pictures", {"bits": 4}),
        ("binary", "pictures", {"wiring": ham.Wiring(fan_out=5)}),
    ],
)
@pytest.mark.usefixtures("shorter_runs")
def test_keys_give_their_values(keys, values, options, generator):
    inputs = 100 + 30 * torch.randn(8, 60, generator=generator)
    inputs = inputs > 100 if keys == "binary" else inputs
    pictures = 255 * torch.randint(2, (8, 3, 4), generator=generator, dtype=torch.uint8)
    targets = torch.tensor([3, 5, 5, 9, 3, 9, 5, 3]) if values == "labels" else pictures
    memory = ham.store(inputs, targets=targets, hidden=False, **options)
    assert torch.equal(memory.recall(inputs).state, targets)
    assert ham.measure_recall(memory, flips=2).mean > 0.9
    assert not options.get("wiring") or weights_of(memory).count_nonzero(0).max() <= 5


def test_one_key_cannot_have_two_values():
    with pytest.raises(ham.StorageError, match="patterns 0 and 4 are the same, but have different"):
        ham.store(torch.eye(4)[[0, 1, 2, 3, 0]], targets=[0, 1, 0, 1, 1], hidden=False)


def test_the_fewest_connections_are_found(generator, monkeypatch):
    patterns, tried = ham.random_patterns(4, 50, generator=generator), []
    whole = ham.store(patterns, hidden=False)

    def store(patterns, connections, **options):
        tried.append(connections)
        if connections < 333:
            raise ham.StorageError("too few")
        return whole

    monkeypatch.setattr("hamtorch.memories.sizing.store", store)
    assert 333 <= ham.fewest_connections(patterns, 0.9).connections < 350 and len(tried) < 11


@pytest.mark.parametrize(
    ("levels", "bits", "symmetric"), [(2, 1, False), (2, 3, True), (3, None, False)]
)
@pytest.mark.usefixtures("shorter_runs")
def test_each_source_keeps_to_its_sign(levels, bits, symmetric, generator, tmp_path):
    patterns = torch.randint(levels, (5, 8, 8), generator=generator)
    signs = torch.tensor([1, 1, -1, 0]).repeat(16)
    wiring = ham.Wiring(symmetric=symmetric, signs=signs)
    ham.save(ham.store(patterns, fan_in=16, bits=bits, wiring=wiring), tmp_path / "m")
    memory = ham.load(tmp_path / "m")
    weight = weights_of(memory)
    assert torch.equal(memory(patterns), patterns) and (weight * signs >= 0).all()
    assert weight[:, 3::4].min() < 0 < weight[:, 3::4].max()
    assert ham.Wiring.from_settings(memory.settings) == wiring
    assert ham.Wiring(signs=-signs).breaches(memory.layer.connection_list(), 64) == ["signs"]


@pytest.mark.usefixtures("shorter_runs")
def test_signs_that_cannot_be_kept_are_named():
    for signs in ([2, 1], [0.5], [True, False], [], [torch.nan], [[1], [-1]]):
        with pytest.raises(ValueError, match="signs"):
            ham.Wiring(signs=signs)
    patterns = [[1, 1, 1], [-1, -1, -1]]
    with pytest.raises(ValueError, match="each of the 3 inputs"):
        ham.store(patterns, wiring=ham.Wiring(signs=[1, 1]))
    with pytest.raises(ham.StorageError, match="signs="):
        ham.store(patterns, wiring=ham.Wiring(signs=[-1, -1, -1]))
    with pytest.raises(ValueError, match="broke the limits on signs"):
        stages = [ham.stages.MarginTraining(steps=5)]
        ham.store(patterns, wiring=ham.Wiring(signs=[-1, 0, 0]), stages=stages)


def test_a_wiring_that_format_2_pickled_opens():
    state = b"(dVfan_out\nI3\nsVsymmetric\nI00\nsVallowed\nNsVweight_noise\nF0\nsb."
    assert pickle.loads(b"chamtorch.storing.wiring\nWiring\n)\x81" + state) == ham.Wiring(3)

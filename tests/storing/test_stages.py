"""Lists of stages that a user passes, which `store` and `compare` run alike."""

from dataclasses import dataclass

import pytest
import torch

import hamtorch as ham
from hamtorch.storing.stages import (
    ByNeuron,
    MarginTraining,
    NetworkRepair,
    NetworkTraining,
    NeuronRepair,
    Rounding,
)

BRIEF = MarginTraining(steps=20)
SMALL = {"size": 24, "count": 3, "fan_in": 12, "flips": 1, "epochs": 2, "networks": 3}


@dataclass
class KeepStrongest:
    """Not frozen, and so not hashable."""

    fan_in: int

    def __call__(self, job, network):
        weight, _ = network.dense(job.task.size)
        readable = job.task.readable().reshape(weight.shape)
        strongest = torch.where(readable, weight.abs(), -1).topk(self.fan_in).indices
        mask = torch.zeros_like(weight, dtype=torch.bool).scatter_(1, strongest, True)
        return ham.Connections.from_rows(weight, mask, network.bias)


def negate(job, network):
    return network._replace(weights=-network.weights)


@pytest.fixture
def patterns(generator):
    return ham.random_patterns(5, 40, generator=generator)


def test_store_runs_exactly_the_stages_that_it_is_given(patterns):
    memory = ham.store(patterns, stages=[BRIEF, KeepStrongest(9), NeuronRepair()])
    assert memory.layer.fan_ins().max() == 9 and torch.equal(memory(patterns), patterns)
    with pytest.raises(ham.StorageError, match="5 of 5 patterns"):
        ham.store(patterns, stages=[BRIEF, negate])


def test_the_first_plan_of_store_is_such_a_list(patterns):
    stages = [ByNeuron([MarginTraining(), NeuronRepair(), Rounding()])]
    usual, listed = (ham.store(patterns, 20, bits=4, stages=each) for each in (None, stages))
    torch.testing.assert_close(usual.state_dict(), listed.state_dict(), atol=0, rtol=0)


def test_by_neuron_goes_on_from_an_earlier_stage(patterns, monkeypatch):
    monkeypatch.setattr("hamtorch.storing.stages.by_neuron._FULL_BLOCK_VALUES", 1)
    first = [BRIEF, KeepStrongest(9), negate]
    wired = ham.store(patterns, stages=first, best_effort=True)
    repaired = ham.store(patterns, stages=[*first, ByNeuron([NeuronRepair()])])
    assert torch.equal(repaired.layer.mask, wired.layer.mask) and repaired.stored.all()


def test_compare_runs_the_same_stages_on_all_its_networks(tmp_path):
    stages = {
        "negated": [BRIEF, negate],
        "solved": [BRIEF, KeepStrongest(7), negate, ByNeuron([NeuronRepair()])],
        "repaired": [BRIEF, NetworkTraining(10), negate, NetworkRepair()],
        "signs": [BRIEF, Rounding(1)],
    }
    result = ham.compare(**SMALL, regimes=["untrained"], stages=stages, logdir=tmp_path)
    assert [result.share(name, "recall/one_step").mean for name in stages] == [0, 1, 1, 1]
    assert result.runs["solved"].connections == 7 * 24
    assert result.runs["signs"].connections <= result.runs["untrained"].connections
    assert "solved" in result.table() and "your own stages" in result.table()

    (result.folder / "signs" / "run.json").unlink()
    with pytest.raises(ValueError, match="'signs' is unfinished"):
        ham.resume_comparison(result.folder)
    assert ham.resume_comparison(result.folder, stages=stages).runs == result.runs


def test_compare_refuses_stages_that_outspend_the_other_runs(tmp_path):
    stages = {"dense": [MarginTraining(fan_in=23, steps=10)]}
    with pytest.raises(ValueError, match="552 connections, but the runs are compared at"):
        ham.compare(**SMALL, regimes=["untrained"], stages=stages, logdir=tmp_path)


def test_a_stage_may_not_connect_a_neuron_to_itself(tmp_path):
    def identity(job, network):
        weight = torch.eye(job.task.size).repeat(job.task.networks or 1, 1)
        return ham.Connections.from_rows(50 * weight, weight != 0)

    with pytest.raises(ValueError, match="a neuron to itself"):
        ham.store(ham.random_patterns(4, 20), stages=[identity])
    with pytest.raises(ValueError, match="a neuron to itself"):
        ham.compare(**SMALL, regimes=[], stages={"copy": [identity]}, logdir=tmp_path)


def test_compare_can_run_the_users_stages_alone(tmp_path):
    result = ham.compare(**SMALL, regimes=[], stages={"brief": [BRIEF]}, logdir=tmp_path)
    assert list(result.runs) == ["brief"]


def test_the_regimes_margin_and_network_are_stores_stages(tmp_path, monkeypatch):
    calls = []
    for stage in (MarginTraining, NetworkTraining):

        def spy(self, job, network, call=stage.__call__):
            calls.append(type(self))
            return call(self, job, network)

        monkeypatch.setattr(stage, "__call__", spy)
    monkeypatch.setattr(MarginTraining, "steps", 10)
    monkeypatch.setattr("hamtorch.comparison.ensemble._MAX_STEPS", 10)
    ham.compare(**SMALL, regimes=["margin", "network"], logdir=tmp_path)
    assert calls == [MarginTraining, MarginTraining, NetworkTraining]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stages": []}, "list of functions"),
        ({"stages": BRIEF}, "list of functions"),
        ({"stages": [MarginTraining]}, r"give MarginTraining\(\)"),
        ({"stages": [NeuronRepair()]}, r"put MarginTraining\(\) before"),
        ({"stages": [negate]}, "negate must return .* neurons, got 0"),
        ({"stages": [lambda job, network: None]}, "must return Connections, got NoneType"),
        ({"stages": [BRIEF, lambda _, n: n._replace(bias=n.bias / 0)]}, "not finite"),
        ({"stages": [BRIEF, lambda _, n: n._replace(sources=n.sources * 0)]}, "twice"),
        ({"stages": [BRIEF, Rounding()]}, "Rounding needs bits="),
        ({"stages": [BRIEF], "bits": 4}, r"end stages= with Rounding\(\)"),
        ({"stages": [MarginTraining(30, 20)], "fan_in": 9}, "broke the limits on fan_in"),
        ({"stages": [BRIEF], "hidden": True}, "stages= train connections between visible"),
    ],
)
def test_bad_stages_are_named(options, cause, patterns):
    with pytest.raises(ValueError, match=cause):
        ham.store(patterns, **options)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([BRIEF], "map a name"),
        ({"../up": [BRIEF]}, "letters, digits"),
        ({"Clean": [BRIEF]}, "another run"),
    ],
)
def test_bad_runs_are_refused_before_a_folder_is_made(stages, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        ham.compare(stages=stages, logdir=tmp_path)
    assert not list(tmp_path.iterdir())

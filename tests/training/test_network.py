import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from torch.nn.functional import softplus

import hamtorch as ham
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.connections import block_diagonal
from hamtorch.sparse.selection import strongest_connections
from hamtorch.training import Batch, GradualPruning, MemoryModule, PatternData, RecallRule, Rewiring
from hamtorch.training.fitting import fit
from hamtorch.training.network.rewiring import _RecallRewirer
from hamtorch.training.network.unrolling import BinaryNeurons, MultilevelNeurons, as_tiles, unroll
from tests.stand_in import StandIn


def listed(weight):
    networks, _, size = weight.shape
    return block_diagonal(ham.Connections.from_rows(weight, weight != 0), networks, size)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("values", [(-1.0, 1.0), (-1.0, -0.2, 1.0)])
def test_the_gradient_worked_by_hand_is_autograds(values, compiled, generator, monkeypatch):
    monkeypatch.setattr("hamtorch.sparse.products.can_call_kernel", lambda *_: compiled)
    levels = Levels.listed(values).at_gain(6)
    mask = torch.rand(2, 9, 9, generator=generator) < 0.5
    weight = torch.randn(2, 9, 9, generator=generator).requires_grad_()
    bias = torch.randn(2, 1, 9, generator=generator).requires_grad_()
    probes, targets = levels.values[torch.randint(len(values), (2, 2, 64, 9), generator=generator)]
    # Shares this small leave every probe's gradient below the length at which it is clipped.
    shares, state, loss = torch.tensor([0.01, 0.02, 0.04]), probes, 0
    low, high = levels.intervals(levels.indices(targets, "targets"))
    for share in shares:
        field = state @ (weight * mask).mT + bias
        loss += share * (softplus(0.5 + low - field) + softplus(0.5 + field - high)).sum()
        nearest = (field.unsqueeze(-1) - levels.thresholds).abs().argmin(-1)
        soft = (
            levels.values.diff()[nearest] / 2 * (0.35 * (field - levels.thresholds[nearest])).tanh()
        )
        state = levels.values[torch.bucketize(field, levels.thresholds)] + soft - soft.detach()
    loss.backward()

    wanted = as_tiles(targets)
    neurons = (
        BinaryNeurons(wanted)
        if len(values) == 2
        else MultilevelNeurons(wanted, levels, torch.ones(18))
    )
    found = unroll(
        listed(mask),
        2,
        weight.detach()[mask],
        bias.detach().flatten(),
        as_tiles(probes),
        neurons,
        shares.view(3, 1, 1, 1),
    )
    torch.testing.assert_close(found.weights, weight.grad[mask], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found.biases, bias.grad.flatten(), atol=1e-5, rtol=1e-4)


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 5), st.integers(1, 30), st.booleans())
def test_selection_keeps_every_limit_even_among_ties(seed, fan_in, fan_out, budget, symmetric):
    strength = torch.randint(4, (2, 7, 7), generator=torch.Generator().manual_seed(seed))
    strength = (strength + strength.mT if symmetric else strength) * ~torch.eye(7, dtype=bool)
    limits = {"connections": budget, "fan_in": fan_in, "fan_out": fan_out, "symmetric": symmetric}
    candidates, kept = listed(strength.float()), strength > 0
    kept[strength > 0] = strongest_connections(candidates, candidates.weights, networks=2, **limits)
    assert kept.sum(2).max() <= fan_in and kept.sum(1).max() <= fan_out
    assert kept.sum((1, 2)).max() <= budget
    assert not symmetric or torch.equal(kept, kept.mT)


def test_places_that_a_stronger_connection_could_not_take_go_to_the_next():
    strength = torch.tensor([[[9.0, 8, 1], [7, 6, 2], [5, 4, 3]]])
    candidates = listed(strength)
    for limits, expected in ({"fan_in": 1, "fan_out": 1}, [9, 6, 3]), ({"connections": 2}, [9, 8]):
        keep = strongest_connections(candidates, candidates.weights, **limits)
        assert candidates.weights[keep].tolist() == expected


@pytest.fixture
def start(generator):
    patterns = ham.random_patterns(6, 40, generator=generator)
    return patterns, ham.HebbianLayer.from_patterns(
        patterns, prior="projection", fan_in=12, bias=True
    )


def trained(layer, patterns, epochs, callbacks=(), **options):
    module = MemoryModule(layer, rule=RecallRule(0.1, steps=120, depth=3, probes=64))
    fit(module, PatternData(patterns, batches=20), epochs, [Rewiring(240), *callbacks], **options)
    return layer.connection_list()


def test_dense_and_compact_layers_learn_alike_and_share_out_their_budget(start):
    patterns, layer = start
    compact = layer.compact(trainable=True)
    pruned = ham.AssociativeMemory(copy.deepcopy(layer).prune(fan_in=6), patterns=patterns)
    dense, small = trained(layer, patterns, 6), trained(compact, patterns, 6)
    assert torch.equal(dense.sources, small.sources)
    torch.testing.assert_close(dense.weights, small.weights)
    assert layer.connections == 240 and len(dense.counts.unique()) > 1
    memory = ham.AssociativeMemory(layer, patterns=patterns)
    assert (
        ham.measure_recall(pruned, flips=3).mean
        < 0.8
        < 0.9
        < ham.measure_recall(memory, flips=3).mean
    )


def test_a_neuron_that_was_cut_off_wins_connections_back(start):
    patterns, layer = start
    layer.prune(fan_in=6).mask[3] = False
    trained(layer, patterns, 6)
    assert layer.mask[3].any() and not layer.mask.diagonal().any()
    assert torch.equal(ham.AssociativeMemory(layer)(patterns)[:, 3], patterns[:, 3])


def test_a_compact_layer_resumes_while_it_is_being_rewired(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patterns, layer = start

    def save(trainer, _):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)

    whole = trained(
        layer.compact(trainable=True), patterns, 4, [LambdaCallback(on_train_epoch_end=save)]
    )
    resumed = trained(layer.compact(trainable=True), patterns, 4, checkpoint=tmp_path / "a.ckpt")
    assert all(map(torch.equal, whole, resumed))
    assert len(whole.sources) == 240


class Masked(ham.Layer):
    """A user's layer, which holds its weights transposed."""

    def __init__(self, layer):
        super().__init__(layer.in_features)
        self.by_input = torch.nn.Parameter(layer.weight.T.contiguous())
        self.bias = torch.nn.Parameter(layer.bias.clone())
        self.kept = layer.mask.clone()

    def forward(self, input):
        return input @ (self.by_input * self.kept.T) + self.bias

    def connection_list(self):
        return ham.Connections.from_rows(self.by_input.T, self.kept, self.bias)

    def set_connections(self, connections):
        weight, self.kept = connections.dense(self.in_features)
        self.by_input.copy_(weight.T)
        self.bias.copy_(connections.bias)

    def weight_storage(self):
        targets, sources = self.kept.nonzero().T
        return self.by_input, sources * self.out_features + targets


@pytest.mark.parametrize("callback", [Rewiring(200, every=4), GradualPruning(5, 12, 3)])
def test_any_layer_is_pruned_and_trained_alike(callback, start):
    patterns, dense = start
    layers = Masked(dense), dense.compact(trainable=True), dense
    for layer in layers:
        module = MemoryModule(layer, rule=RecallRule(0.1, steps=20, depth=2, probes=64))
        fit(module, PatternData(patterns, batches=20), 1, [callback])
    for layer in layers:
        assert layer.connections == 200
        torch.testing.assert_close(layer.connection_list(), dense.connection_list())


def test_the_rules_seed_draws_the_candidates(start, monkeypatch):
    patterns, layer = start
    monkeypatch.setattr("hamtorch.training.network.scorer._MAX_CANDIDATE_INPUTS", 3)
    layer.restrict(torch.arange(40) < 20)
    candidates, masks = [], []
    for seed in (0, 0, 1):
        module = MemoryModule(copy.deepcopy(layer), rule=RecallRule(steps=40, seed=seed))
        read = LambdaCallback(
            on_train_batch_end=lambda _, module, *__: masks.append(module.layer.mask.clone())
        )
        fit(module, PatternData(patterns, batches=2), 1, [Rewiring(every=2), read])
        candidates.append((masks[-1] & ~layer.mask).any(0).nonzero().flatten().tolist())
    assert candidates[0] == candidates[1] != candidates[2]
    assert len(candidates[0]) == len(candidates[2]) == 3


@pytest.mark.parametrize("compact", [False, True])
def test_a_gpu_trains_in_deterministic_mode(compact, start):
    patterns, layer = start
    rule = RecallRule(steps=4, bits=4, symmetric=True)
    with StandIn("cuda", deterministic=True):
        layer = (layer.compact(trainable=True) if compact else layer).to("cuda")
        threshold, patterns = ham.MultilevelThreshold(device="cuda"), patterns.to("cuda")
        adam, batch = rule.optimizer(layer, threshold), Batch(patterns, patterns, threshold.stairs)
        rewirer = _RecallRewirer(layer, adam, 4, connections=200, fan_in=6, every=2)
        for step in range(4):
            rule.learn(layer, threshold, batch, adam, step)
            adam.step()
            rewirer.step()
        assert layer.connections <= 200


def test_other_layers_and_rules_are_refused(start):
    patterns, layer = start
    with pytest.raises(ValueError, match=r"needs MemoryModule.*RecallRule"):
        fit(MemoryModule(layer), PatternData(patterns), 1, [Rewiring(100)])
    with pytest.raises(ValueError, match="needs a HebbianLayer"):
        trained(ham.QuadraticLayer.from_patterns(patterns), patterns, 1)
    with pytest.raises(ValueError, match="beside weight averaging"):
        trained(layer, patterns, 1, [EMAWeightAveraging()])
    module = MemoryModule(layer.compact(trainable=True), rule=RecallRule())
    with pytest.raises(ValueError, match="averaging cannot run beside"):
        fit(module, PatternData(patterns), 1, [GradualPruning(4), EMAWeightAveraging()])


def test_a_rewiring_pickled_with_format_2_keeps_its_state():
    # Unpickling sets `__dict__`, and calls no constructor.
    rewiring = object.__new__(Rewiring)
    vars(rewiring).update(limits={}, allowed=None, steps=None, every=None, _first={"fan_in": 9})
    assert rewiring.state_dict() == {"fan_in": 9}

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from torch.nn.functional import softplus

import hamtorch as ham
from hamtorch.patterns.levels import Levels
from hamtorch.training import MemoryModule, PatternData, RecallRule, Rewiring
from hamtorch.training.fitting import fit
from hamtorch.training.network.links import Links
from hamtorch.training.network.selection import strongest_links
from hamtorch.training.network.unrolling import Signs, Stairs, as_tiles, unroll


def links_of(mask):
    return Links(mask.flatten().nonzero()[:, 0], tuple(mask.shape))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("values", [(-1.0, 1.0), (-1.0, -0.2, 1.0)])
def test_the_gradient_worked_by_hand_is_autograds(values, compiled, generator, monkeypatch):
    monkeypatch.setattr("hamtorch.training.network.unrolling.runs_compiled", lambda *_: compiled)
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
    neurons = Signs(wanted) if len(values) == 2 else Stairs(wanted, levels, torch.ones(18))
    found = unroll(
        links_of(mask),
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
    links = links_of(strength > 0)
    limits = {"connections": budget, "fan_in": fan_in, "fan_out": fan_out, "symmetric": symmetric}
    keys = links.keys[strongest_links(links, strength[strength > 0].float(), **limits)]
    kept = torch.zeros(98).index_fill_(0, keys, 1).view(2, 7, 7)
    assert kept.sum(2).max() <= fan_in and kept.sum(1).max() <= fan_out
    assert kept.sum((1, 2)).max() <= budget
    assert not symmetric or torch.equal(kept, kept.mT)


def test_places_that_a_stronger_connection_could_not_take_go_to_the_next():
    strength = torch.tensor([[[9.0, 8, 1], [7, 6, 2], [5, 4, 3]]])
    links = links_of(strength > 0)
    kept = strongest_links(links, strength.flatten(), fan_in=1, fan_out=1)
    assert strength.flatten()[kept].tolist() == [9, 6, 3]
    assert strength.flatten()[
        strongest_links(links, strength.flatten(), connections=2)
    ].tolist() == [9, 8]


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
    dense, listed = trained(layer, patterns, 6), trained(compact, patterns, 6)
    assert torch.equal(dense.sources, listed.sources)
    torch.testing.assert_close(dense.weights, listed.weights)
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


def test_other_layers_and_rules_are_refused(start):
    patterns, layer = start
    with pytest.raises(ValueError, match=r"needs MemoryModule.*RecallRule"):
        fit(MemoryModule(layer), PatternData(patterns), 1, [Rewiring(100)])
    with pytest.raises(ValueError, match="needs a HebbianLayer"):
        trained(ham.QuadraticLayer.from_patterns(patterns), patterns, 1)
    with pytest.raises(ValueError, match="beside weight averaging"):
        trained(layer, patterns, 1, [EMAWeightAveraging()])

"""Dropping and adding connections, on any layer and under any optimiser."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import hamtorch as ham
from hamtorch.sparse.connections import block_diagonal, symmetrized, values_from

H = ham.HebbianLayer
OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "fused": partial(optim.Adam, fused=True),
    "foreach": partial(optim.Adam, foreach=True),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.3),
    "adadelta": optim.Adadelta,
    "rprop": optim.Rprop,
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "asgd": partial(optim.ASGD, t0=1),
}


class Backwards(ham.Layer):
    """A user's layer, which lists each neuron's sources in descending order."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features)
        self.weights = nn.Parameter(torch.empty(0))
        self.set_connections(layer.connection_list())

    def set_connections(self, connections):
        order = (connections.targets() * self.in_features - connections.sources).argsort()
        self.wiring = connections._replace(sources=connections.sources[order])
        self.weights.data = connections.weights[order]

    def connection_list(self):
        return self.wiring._replace(weights=self.weights.detach())

    def forward(self, input):
        terms = input[..., self.wiring.sources] * self.weights
        sums = input.new_zeros(*input.shape[:-1], self.out_features)
        return sums.index_add(-1, self.wiring.targets(), terms)


def as_ensemble(layer):
    return H.from_weight(layer.weight.view(2, 3, 8), mask=layer.mask.view(2, 3, 8))


LAYERS = {
    "dense": copy.deepcopy,
    "ensemble": as_ensemble,
    "compact": lambda layer: layer.compact(trainable=True),
    "own": Backwards,
}


@pytest.fixture
def start(generator):
    return H(8, 6, generator=generator).prune(fan_in=4)


@pytest.fixture
def rows(generator):
    return torch.randn(5, 8, generator=generator)


def loss_of(layer, rows):
    return (layer(rows.expand(2, -1, -1) if layer.networks else rows) - 1).square().sum()


def changed(listed, mask):
    """`listed` with the connections of `mask`. New ones weigh 0.25."""
    kept = listed.select(mask[listed.targets(), listed.sources])
    return kept.added(*mask.nonzero().T, 0.25)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_in_a_dense_masked_twin(name, kind, start, rows, generator):
    layer, twin, mask = LAYERS[kind](start), nn.Parameter(start.weight.clone()), start.mask
    (parameter,) = layer.parameters()
    ours, theirs = (OPTIMIZERS[name]([weight], lr=0.02) for weight in (parameter, twin))
    initial = {"sum": 0.3, "step_size": 0.02, "ax": 0.25}

    def backward():
        (rows @ (twin * mask).T - 1).square().sum().backward()
        loss = loss_of(layer, rows)
        loss.backward()
        return loss

    losses = []
    for density in (0.7, 0.3, 0.5):
        # The change comes between two accumulated gradients, while earlier graphs are alive.
        losses.append(backward())
        old, mask = mask, torch.rand(6, 8, generator=generator) < density
        layer.rewire(changed(layer.feature_connections(), mask), ours)
        twin.data[mask & ~old], twin.grad[mask != old] = 0.25, 0
        for key, state in theirs.state[twin].items():
            if state.ndim:
                state[mask & ~old] = initial.get(key, 0)
        for _ in range(3):
            losses.append(backward())
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
    listed = layer.connection_list()
    assert next(layer.parameters()) is parameter
    torch.testing.assert_close(listed.dense(8), (twin * mask, mask))
    if name == "asgd":
        _, positions = layer.weight_storage()
        average = ours.state[parameter]["ax"].flatten()
        average = average if positions is None else average[positions]
        expected = theirs.state[twin]["ax"][listed.targets(), listed.sources]
        torch.testing.assert_close(average, expected)


@pytest.mark.parametrize("kind", ["dense", "compact"])
def test_adafactor_keeps_what_it_knows_of_rows_columns_and_connections(kind, start, rows):
    layer = LAYERS[kind](start)
    (weight,) = layer.parameters()
    optimizer = optim.Adafactor([weight])
    loss_of(layer, rows).backward()
    optimizer.step()
    expected, old = copy.deepcopy(optimizer.state[weight]), layer.connection_list()
    layer.rewire(old.select(old.sources != 2), optimizer)
    if kind == "compact":
        expected["variance"] = expected["variance"][old.sources != 2]
    torch.testing.assert_close(optimizer.state[weight], expected)
    optimizer.step()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("criterion", [{"fan_in": 2}, {"min_weight": 0.25}])
def test_pruning_keeps_the_strongest_and_their_momentum(kind, criterion, start, rows):
    layer, sizes = LAYERS[kind](start), start.weight.abs()
    (weight,) = layer.parameters()
    optimizer = optim.SGD([weight], 0, momentum=0.9)
    weight.grad = weight.detach().clone()
    optimizer.step()
    layer.prune(**criterion, optimizer=[optimizer, optim.LBFGS([nn.Parameter(rows)])])
    least = criterion.get("min_weight", sizes.topk(2).values[:, 1:])
    assert torch.equal(layer.connection_list().dense(8)[1], sizes >= least)
    assert torch.equal(optimizer.state[weight]["momentum_buffer"], weight)
    assert torch.equal(weight.grad, weight)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_compact_layer_prunes_as_the_dense_one(bits, generator):
    weight = torch.randint(1, 4, (6, 8), generator=generator).float()
    dense = H.from_weight(weight, bias=torch.ones(6), centre=torch.arange(8.0))
    small, before = dense.compact(bits), dense(dense.centre)
    for layer in (dense, small):
        layer.prune(density=0.4)
    assert torch.equal(small.dense().masked_weight, dense.masked_weight)
    assert torch.equal(small(small.centre), before)


def test_a_quadratic_layer_is_rewired_over_its_pairs():
    layer = ham.QuadraticLayer(3, 1)
    empty = layer.feature_connections().select(torch.zeros(3, dtype=torch.bool))
    layer.rewire(empty.added(torch.tensor([0]), torch.tensor([2]), 0.5))
    assert layer(torch.tensor([2.0, 3.0, 5.0])).tolist() == [15]


def test_a_refusal_changes_nothing(start):
    layer = start.compact(trainable=True)
    listed, before = layer.connection_list(), copy.deepcopy(layer.state_dict())
    fewer, flat = listed.select(listed.sources > 2), optim.SGD(layer.parameters())
    flat.state[layer.weights]["history"] = [torch.zeros(24)]
    for message, arguments in {
        "LBFGS cannot follow": (fewer, optim.LBFGS(layer.parameters())),
        "'history' does not have": (fewer, flat),
        "for 6 neurons, got 2": (listed.of_neurons(torch.arange(2)),),
        "source is not from 0 to 7": (listed._replace(sources=listed.sources + 8),),
        "twice": (listed._replace(sources=listed.sources * 0),),
    }.items():
        with pytest.raises(ValueError, match=message):
            layer.rewire(*arguments)
    torch.testing.assert_close(layer.state_dict(), before)
    with pytest.raises(ValueError, match="LBFGS cannot follow"):
        start.prune(fan_in=1, optimizer=optim.LBFGS(start.parameters()))
    with pytest.raises(ValueError, match="bias=True"):
        start.rewire(fewer._replace(bias=torch.ones(6)))
    assert start.connections == 24
    with pytest.raises(ValueError, match="integers from -128 to 127"):
        start.compact(8).rewire(fewer)
    with pytest.raises(ValueError, match="cannot drop or add"):
        ham.Layer(8, 6).rewire(fewer)


def test_the_list_agrees_with_its_matrix(generator):
    weight = torch.randn(2, 5, 5, generator=generator).relu()
    listed = H.from_weight(weight).connection_list().nonzero()
    parts = [ham.Connections.from_rows(network, network != 0) for network in weight]
    torch.testing.assert_close(listed, ham.Connections.join(parts))
    joined, matrix = block_diagonal(listed, 2, 5), torch.block_diag(*weight)
    assert torch.equal(joined.dense(10)[0], matrix)

    both_ways = joined.added(joined.sources, joined.targets())
    tied = both_ways._replace(weights=symmetrized(both_ways, both_ways.weights))
    assert torch.equal(tied.dense(10)[0], (matrix + matrix.T) / 2)
    assert [part.is_symmetric() for part in (joined, both_ways, tied)] == [False, False, True]
    carried = tied._replace(weights=values_from(tied, joined, joined.weights, -1))
    expected = torch.where(matrix != 0, matrix, -(matrix.T != 0).float())
    assert torch.equal(carried.dense(10)[0], expected)
    with pytest.raises(ValueError, match="targets must be from 0 to 9"):
        joined.added(torch.tensor([10]), torch.tensor([0]))
    with pytest.raises(ValueError, match="keep must be boolean"):
        joined.select(torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="needs one network"):
        H.from_weight(weight).compact()


def test_restrict_is_rewire_for_dropping_alone(rows, generator):
    weight, keep = torch.randn(2, 6, 8, generator=generator)
    keep = keep > 0
    layers = [H.from_weight(weight, bias=torch.ones(6), centre=rows[0]) for _ in range(2)]
    optimizers = [optim.Adam(layer.parameters()) for layer in layers]
    for layer, optimizer in zip(layers, optimizers, strict=True):
        loss_of(layer, rows).backward()
        optimizer.step()
    fast, general = layers
    bias = general.bias.detach() + (general.weight.detach() * ~keep) @ rows[0]
    fast.restrict(keep, optimizers[0])
    kept = general.feature_connections().select(keep.flatten())
    general.rewire(kept._replace(bias=bias), optimizers[1])
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    torch.testing.assert_close(fast.weight.grad, general.weight.grad)


@pytest.mark.parametrize("trainable", [False, True])
def test_pruning_gives_no_layer_a_bias_that_it_lacked(trainable, start, rows):
    start.centre.fill_(1)
    small = start.compact(trainable=trainable).prune(fan_in=2, optimizer=[])
    torch.testing.assert_close(small(rows), start.prune(fan_in=2)(rows))


def test_density_is_at_most_one():
    layer = H(9, 9)
    layer.autoassociative = True
    assert layer.density == 1


def test_a_layer_on_the_meta_device_says_that_it_has_no_weights():
    linear = nn.Linear(8, 6, device="meta")
    with pytest.raises(ValueError, match="on the meta device"):
        H.from_linear(linear, fan_in=2)
    layer = H.from_linear(linear)
    with pytest.raises(ValueError, match="on the meta device"):
        layer.compact()


def test_added_takes_only_what_the_list_can_hold():
    codes = H.from_weight([[3.0, 0, 0]]).compact(8).feature_connections()
    assert codes.added([0], [2], [-5.0]).weights.tolist() == [3, -5]
    for weight in (0.7, torch.tensor([300.0]), 128):
        with pytest.raises(ValueError, match="integers from -128 to 127"):
            codes.added([0], [2], weight)
    for source in (2**32 + 2, -1, 1.5, True):
        with pytest.raises(ValueError, match="sources must be from 0"):
            codes.added([0], [source])


def test_a_connection_listed_twice_counts_as_its_sum_and_survives_a_file(tmp_path):
    counts, sources = torch.tensor([2, 1]), torch.tensor([1, 1, 0], dtype=torch.int32)
    weights = torch.tensor([1.0, 2.0, 4.0])
    twice = ham.Connections(counts, sources, weights, torch.ones(2), torch.zeros(2))
    built = ham.CompactLayer.from_connections(twice, torch.zeros(2), None)
    ham.save(ham.AssociativeMemory(built), tmp_path / "m")
    layer = ham.load(tmp_path / "m").layer
    layer.load_state_dict(built.state_dict())
    for matrix in (layer(torch.eye(2)).T, layer.linear_weight(), twice.dense(2)[0]):
        assert matrix.tolist() == [[0, 3], [4, 0]]


def test_an_autoassociative_layer_gains_no_self_connection():
    for layer in (H(4), H(4).compact(), H.from_weight(torch.zeros(2, 4, 4))):
        connections = layer.feature_connections()
        with pytest.raises(ValueError, match="its own input"):
            layer.rewire(connections.added([len(connections.counts) - 1], [3], 1))
    looped = H.from_weight(torch.eye(4) + 1, autoassociative=True).compact()
    assert looped.prune(fan_in=1).sources.tolist() == [0, 1, 2, 3]


def test_a_list_of_weights_never_changes_behind_its_optimiser(start, rows):
    layer = start.compact(trainable=True)
    optimizer = optim.Adam(layer.parameters(), fused=True)
    loss_of(layer, rows).backward()
    optimizer.step()
    optimizer.zero_grad()
    for other in (None, optim.Adam(start.parameters())):
        with pytest.raises(ValueError, match="pass the optimiser that trains them"):
            layer.prune(fan_in=2, optimizer=other)
    with pytest.raises(ValueError, match="or several, got StepLR"):
        layer.prune(fan_in=2, optimizer=optim.lr_scheduler.StepLR(optimizer, 1))
    assert layer.connections == 24
    layer.prune(fan_in=2, optimizer=[optimizer, optimizer])
    assert optimizer.state[layer.weights]["exp_avg"].shape == (12,)


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adagrad])
def test_an_optimiser_whose_state_a_load_outdated_refuses_to_step(kind, start, rows):
    layer = start.compact(trainable=True)
    optimizer = kind(layer.parameters(), fused=True)
    loss_of(layer, rows).backward()
    optimizer.step()
    saved = copy.deepcopy((layer.state_dict(), optimizer.state_dict()))
    layer.prune(fan_in=1, optimizer=optimizer)
    layer.load_state_dict(saved[0])
    loss_of(layer, rows).backward()
    with pytest.raises(ValueError, match="state for 6 weights, but the layer now has 24"):
        optimizer.step()
    optimizer.load_state_dict(saved[1])
    optimizer.step()


@pytest.mark.parametrize("kind", LAYERS)
def test_rewiring_between_forward_and_backward_raises(kind, start, rows):
    layer = LAYERS[kind](start)
    loss = loss_of(layer, rows.requires_grad_())
    old = layer.feature_connections()
    layer.rewire(old._replace(weights=-old.weights), [])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

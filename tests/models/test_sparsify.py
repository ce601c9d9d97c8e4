import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, TensorDataset

import hamtorch as ham
from hamtorch.models.budget import shares_by_size
from hamtorch.models.fresh import hebbian_sources
from tests.stand_in import StandIn


def connections(model):
    return [layer.connections for layer in model.modules() if isinstance(layer, ham.Layer)]


@torch.no_grad()
def error(model, dense, *inputs):
    wanted = dense.eval()(*inputs)
    return float((model.eval()(*inputs) - wanted).square().mean() / wanted.var(0).mean())


def test_shares_follow_the_roots_up_to_the_caps():
    sizes = [1600, 400, 25]
    assert shares_by_size(130, sizes, sizes) == [80, 40, 10]
    assert shares_by_size(625, sizes, sizes) == [400, 200, 25]


@given(st.lists(st.integers(1, 9999), min_size=1), st.floats(0, 1))
def test_shares_add_up(caps, density):
    total = max(len(caps), round(density * sum(caps)))
    shares = shares_by_size(total, caps, caps)
    assert sum(shares) == total
    assert all(1 <= share <= cap for share, cap in zip(shares, caps, strict=True))


@pytest.mark.parametrize(("fresh", "has_data"), [*itertools.product([False, True], repeat=2)])
def test_every_budget_is_met_exactly(fresh, has_data, cnn, images):
    options = {"fresh": fresh, "data": images if has_data else None}
    assert sum(connections(ham.sparsify(copy.deepcopy(cnn), 0.25, **options))) == 762
    assert sum(connections(ham.sparsify(copy.deepcopy(cnn), connections=333, **options))) == 333
    named = ham.sparsify(copy.deepcopy(cnn), fan_in={"6": 7}, **options)
    assert connections(named) == [70] and type(named[0]) is nn.Conv2d
    assert ham.sparsify(cnn, fan_in=11, **options) is cnn
    assert [cnn[index].fan_ins().unique().tolist() for index in (0, 3, 6)] == [[9], [11], [11]]
    cnn(images).sum().backward()
    assert all(parameter.grad.any() for parameter in cnn[3:].parameters())


def test_without_data_it_keeps_what_torchs_pruning_keeps(cnn, images):
    expected = copy.deepcopy(cnn)
    ham.sparsify(cnn, 0.2)
    for index in (0, 3, 6):
        amount = expected[index].weight.numel() - cnn[index].connections
        prune.l1_unstructured(expected[index], "weight", amount)
    torch.testing.assert_close(cnn(images), expected(images))
    assert [type(layer) for layer in ham.densify(cnn)] == [type(layer) for layer in expected]
    assert all(torch.equal(cnn[index].weight, expected[index].weight) for index in (0, 3, 6))
    assert cnn[3].bias is None
    torch.testing.assert_close(cnn(images), expected(images))


def test_refitting_moves_a_dropped_weight_to_an_input_that_says_the_same():
    model = nn.Sequential(nn.Linear(3, 1))
    model[0].load_state_dict({"weight": torch.tensor([[2.0, 1, 9]]), "bias": torch.zeros(1)})
    signal = torch.randn(200)
    ham.sparsify(model, connections=1, data=torch.stack([signal, signal, torch.ones(200)], 1))
    # The ridge of 0.1 holds it back towards 2, and the constant input becomes the bias.
    weight = (3 + 0.1 * 2) / 1.1
    torch.testing.assert_close(model[0].linear_weight(), torch.tensor([[weight, 0, 0]]))
    assert model[0].bias.item() == pytest.approx(9 + (3 - weight) * signal.mean().item())


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_refitting_keeps_the_function_on_other_data(name, request, images):
    dense, inputs = request.getfixturevalue(name), images if name == "cnn" else images.flatten(1)
    refitted = ham.sparsify(copy.deepcopy(dense), 0.25, data=inputs[:200])
    by_magnitude = ham.sparsify(copy.deepcopy(dense), 0.25)
    assert error(refitted, dense, inputs[200:]) < 0.3 * error(by_magnitude, dense, inputs[200:])
    assert error(ham.sparsify(copy.deepcopy(dense), 1, data=inputs), dense, inputs) < 1e-6


def test_a_layer_makes_up_for_the_one_before():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False))
    model[0].weight.data, model[1].weight.data = torch.eye(2) + 1, torch.tensor([[1.0, 0]])
    dense, inputs = copy.deepcopy(model), torch.randn(500, 2)
    ham.sparsify(model, fan_in={"0": 1, "1": 2}, data=inputs)
    # The first neuron has lost the second input, which only the second neuron still carries.
    assert model[1].linear_weight()[0, 1] > 0.4 and error(model, dense, inputs) < 0.01


def test_neurons_that_the_output_ignores_lose_their_connections():
    model = nn.Sequential(nn.Linear(20, 8), nn.Linear(8, 3))
    model[1].weight.data[:, :4] = 0
    model[0].weight.data[:4] *= 2
    ham.sparsify(model, connections=40, data=torch.randn(300, 20), skip="1")
    assert model[0].fan_ins()[:4].sum() == 0 and model[1].weight.grad is None


def test_a_branch_that_matters_more_gets_more_of_the_budget(pixels):
    model = Calls(lambda model, input: model.first(input) + 0.01 * model.second(input))
    model.second = nn.Linear(64, 16)
    ham.sparsify(model, connections=200, data=pixels)
    # All of the half that goes by importance, and an equal share of the half that goes by size.
    assert connections(model) == [150, 50]


def test_hebbian_wiring_finds_groups_that_vary_together(generator):
    groups = torch.randperm(40, generator=generator) % 5
    rows = torch.randn(400, 5, generator=generator)[:, groups]
    rows = torch.cat([rows + 0.1 * torch.randn(400, 40), torch.ones(400, 9)], 1)
    sources = hebbian_sources(torch.full((30,), 6), rows, 12, generator).view(30, 6)
    assert (sources.diff() > 0).all() and sources.max() < 40
    assert (groups[sources] == groups[sources[:, :1]]).all()
    assert len(groups[sources].unique()) == 5


def test_a_fresh_layer_has_the_dense_ones_fields_and_local_inputs(pixels):
    dense, noise = nn.Sequential(nn.Linear(64, 400)), torch.randn(500, 64)
    spreads = []
    for data in (pixels, None):
        model = ham.sparsify(copy.deepcopy(dense), fan_in=3, data=data, fresh=True)
        assert model(noise).std(0).mean().item() == pytest.approx(3**-0.5, rel=0.15)
        spreads.append((model[0].sources.view(400, 3) // 8).float().std(1).mean())
    assert spreads[0] < 0.6 * spreads[1]
    centred = ham.sparsify(copy.deepcopy(dense), fan_in=3, data=pixels, fresh=True)
    torch.testing.assert_close(centred(pixels).mean(0), dense[0].bias)


def test_a_generator_fixes_the_wiring_and_refitting_draws_nothing(mlp, pixels):
    state = torch.get_rng_state()
    first, second = (
        ham.sparsify(copy.deepcopy(mlp), 0.1, data=pixels, fresh=True, generator=generator)
        for generator in (torch.Generator().manual_seed(1), torch.Generator().manual_seed(1))
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    ham.sparsify(mlp, 0.1, data=pixels, samples=50)
    assert torch.equal(state, torch.get_rng_state())


def test_every_form_of_data_gives_the_same(mlp, pixels):
    expected = ham.sparsify(copy.deepcopy(mlp), fan_in=32, data=pixels)
    labelled = DataLoader(TensorDataset(pixels, torch.zeros(300)), 64)
    endless = itertools.chain(pixels.split(100), itertools.repeat(pixels * torch.nan))
    for data in ((pixels,), {"input": pixels}, list(pixels.split(7)), labelled, endless):
        model = ham.sparsify(copy.deepcopy(mlp), fan_in=32, data=data, samples=300)
        assert error(model, expected, pixels) < 1e-3


class Calls(nn.Module):
    """Two layers, under any `forward`."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.second, self.call = nn.Linear(64, 16), nn.Linear(16, 8), forward

    def forward(self, input, extra=None):
        return self.call(self, input) if extra is None else self.call(self, input, extra)


def noisy(model, input):
    hidden = model.first(input)
    return model.second(hidden + torch.randn_like(hidden))


def stateful(model, input):
    model.kept = input[:, :16]
    return model.second(model.first(input) + model.kept)


def in_contexts(model, input):
    with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH):
        return model.second(model.first(input))


@pytest.mark.parametrize("forward", [noisy, stateful, in_contexts])
def test_passes_do_not_disturb_one_another(forward, pixels):
    dense = Calls(forward)
    model = ham.sparsify(copy.deepcopy(dense), 1, data=list(pixels.split(70)))
    torch.testing.assert_close(model.second.linear_weight(), dense.second.weight, atol=1e-3, rtol=0)
    assert not (model.second.weights.is_inference() or torch.is_inference_mode_enabled())
    assert torch.backends.cuda.flash_sdp_enabled() and not hasattr(model, "kept")


def test_a_layer_that_a_plain_list_also_holds_is_refused(pixels):
    model = Calls(lambda model, input: model.second(model.listed[0](input)))
    model.listed = [model.first]
    with pytest.raises(ValueError, match="also holds 'first'"):
        ham.sparsify(model, 0.5, data=pixels)
    assert type(model.first) is type(model.second) is nn.Linear


def test_labels_are_no_optional_argument_and_a_graph_stays_whole(pixels):
    sizes = []

    def forward(model, input, edges=None):
        sizes.append((len(input), edges is not None))
        return model.second(model.first(input if edges is None else input[edges[0]]))

    pair = [pixels, torch.zeros(300, dtype=torch.long)]
    for data in (pair, [pair], {"input": pixels, "label": pair[1]}):
        ham.sparsify(Calls(forward), 0.5, data=data, samples=100)
    assert max(sizes) == (100, False) and not any(has_edges for _, has_edges in sizes)
    ham.sparsify(Calls(forward), 0.5, data=(pixels, torch.arange(300).expand(2, 300)), samples=100)
    assert sizes[-1] == (300, True)


def test_a_large_batch_is_thinned_before_it_is_run(mlp, pixels, monkeypatch):
    monkeypatch.setattr("hamtorch.models.calibration._MAX_LIVE_VALUES", 50 * (64 + 48))
    sizes = []
    mlp[1].register_forward_hook(lambda module, args, output: sizes.append(len(output)))
    ham.sparsify(mlp, 0.5, data=pixels)
    assert max(sizes) == 50


def test_units_do_not_matter_and_a_few_rows_are_not_trusted(mlp, pixels):
    scaled, units = copy.deepcopy(mlp), torch.ones(64).index_fill(0, torch.tensor(20), 2.0**26)
    scaled[0].weight.data /= units
    ham.sparsify(scaled, 0.3, data=pixels * units, skip=["2", "4"])
    plain = ham.sparsify(copy.deepcopy(mlp), 0.3, data=pixels, skip=["2", "4"])
    assert torch.equal(scaled[0].sources, plain[0].sources)
    from_one = ham.sparsify(copy.deepcopy(mlp), fan_in=9, data=pixels[:1])
    assert torch.equal(from_one(pixels), ham.sparsify(mlp, fan_in=9)(pixels))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.tied = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.tied.weight = self.embedding.weight
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.normed = parametrizations.weight_norm(nn.Linear(8, 8))
        self.hooked, self.cell, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.hooked.register_forward_hook(lambda *_: None)
        self.own = type("Own", (nn.Linear,), {"forward": lambda self, input: input})(8, 8)
        self.grouped = nn.Conv2d(4, 4, 1, groups=2)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, tokens, padding):
        state = self.hooked(self.block(self.embedding(tokens), src_key_padding_mask=padding))
        for _ in range(3):
            state = self.cell(input=state).tanh()
        is_first = tokens > 5
        for expert, rows in zip(self.experts, (is_first, ~is_first), strict=True):
            state = state.index_put((rows,), expert(state[rows]))
        return self.tied(self.normed(state))


def test_what_cannot_be_served_stays_dense_and_the_summary_says_why():
    model, batch = Awkward(), (torch.randint(9, (50, 6)), torch.arange(6).expand(50, 6) > 3)
    dense = copy.deepcopy(model)
    ham.sparsify(model, 0.7, data=batch)
    assert error(model, dense, *batch) < error(
        ham.sparsify(copy.deepcopy(dense), 0.7), dense, *batch
    )
    table = ham.summary(model)
    states = {row.name: row.state for row in table}
    sparse = {"block.linear1", "block.linear2", "cell", "experts.0", "experts.1"}
    assert {name for name, state in states.items() if state == "sparse"} == sparse
    assert {
        "tied": "dense: tied",
        "block.self_attn.out_proj": "dense: read by attention",
        "normed": "dense: parametrized",
        "hooked": "dense: has hooks",
        "own": "dense: own forward",
        "grouped": "dense: grouped",
        "unused": "dense",
        "embedding": "dense: not convertible",
    }.items() <= states.items()
    assert model.tied.weight is model.embedding.weight
    assert table.connections == sum(row.connections for row in table) - 72
    assert table.bytes == sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert all(name in str(table) for name in states)


def test_modes_statistics_dtypes_and_frozen_weights_are_kept(cnn, images):
    cnn.double()[6].eval().weight.requires_grad_(False)
    data = images.double()
    with torch.inference_mode():
        ham.sparsify(cnn, 0.5, data=data)
    assert cnn[1].num_batches_tracked == 0 and torch.equal(data, images)
    for model in (copy.deepcopy(cnn), ham.densify(cnn)):
        assert [layer.training for layer in model] == [True] * 6 + [False]
        assert [tensor.requires_grad for tensor in model[6].parameters()] == [False, True]
        assert {tensor.dtype for tensor in model.parameters()} == {torch.float64}
        model(data).sum().backward()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"skip": ["66"]}, "skip names '66'.*nearest names are '6'"),
        ({"skip": ["0", "3", "6"]}, "skipped: 3"),
        ({"density": None, "fan_in": {"1": 3}}, "fan_in names '1'"),
        ({"skip": 3}, "names of modules"),
        ({"fan_in": 3}, "exactly one"),
        ({"density": 10}, "density must be"),
        ({"density": 0}, "needs one at least"),
        ({"data": []}, "no examples"),
        ({"data": "text"}, "data must be"),
        ({"data": TensorDataset(torch.ones(3, 1, 8, 8))}, "DataLoader"),
        ({"data": torch.full((3, 1, 8, 8), torch.nan)}, "NaN"),
        ({"data": [torch.ones(3, 1, 8, 8), torch.ones(3, 1, 12, 8)]}, "cannot be multiplied"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(options, cause, cnn):
    modules, state = list(cnn.modules()), copy.deepcopy(cnn.state_dict())
    with pytest.raises((ValueError, RuntimeError), match=cause):
        ham.sparsify(cnn, **{"density": 0.1} | options)
    assert list(cnn.modules()) == modules
    assert all(module.training and not module._forward_hooks for module in modules)
    assert torch.is_grad_enabled() and torch.backends.mha.get_fastpath_enabled()
    torch.testing.assert_close(cnn.state_dict(), state, atol=0, rtol=0)


def test_a_bare_layer_is_refused_and_memories_stay_whole(generator):
    with pytest.raises(ValueError, match=r"nn\.Sequential"):
        ham.sparsify(nn.Linear(4, 4), 0.5)
    memory = ham.AssociativeMemory.from_patterns(ham.random_patterns(2, 20, generator=generator))
    model = nn.Sequential(ham.HebbianLayer(8, 20).prune(fan_in=2), memory)
    ham.densify(model)
    assert type(model[0]) is nn.Linear and type(memory.layer) is ham.HebbianLayer


def test_a_layer_too_wide_to_refit_keeps_the_weights_that_move_most(monkeypatch):
    monkeypatch.setattr("hamtorch.models.refitting._MAX_REFITTED_INPUTS", 2)
    model = nn.Sequential(nn.Linear(3, 1))
    model[0].weight.data = torch.tensor([[3.0, 1, 2]])
    ham.sparsify(model, fan_in=1, data=torch.randn(99, 3) * torch.tensor([1, 10, 1]))
    torch.testing.assert_close(model[0].linear_weight(), torch.tensor([[0.0, 1, 0]]))


@pytest.mark.parametrize("fresh", [False, True])
def test_a_gpu_sparsifies(fresh, mlp, pixels):
    with StandIn("cuda"):
        model = ham.sparsify(mlp.to("cuda"), 0.2, data=pixels, fresh=fresh)
        assert all(tensor.is_cuda for tensor in model.state_dict().values())
        assert sum(connections(model)) == 986

"""The layers in place of `nn.Linear`, and a user's own in place of ours."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel

import hamtorch as ham

FIXTURES = Path(__file__).parents[1] / "fixtures"
M, H = ham.AssociativeMemory, ham.HebbianLayer


@pytest.fixture
def linear():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(12, 7)


@pytest.fixture
def rows(generator):
    return torch.randn(9, 12, generator=generator)


def test_it_starts_and_resets_as_a_linear_layer_does(linear):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = H(12, 7, bias=True)
        torch.testing.assert_close([*layer.parameters()], [*linear.parameters()])
        torch.manual_seed(0)
        layer.prune(fan_in=2).reset_parameters()
    assert layer.connections == 14
    torch.testing.assert_close(layer.reset_to_prior().weight, linear.weight * layer.mask)


def test_it_loads_a_linear_layers_state_and_says_if_that_adds_a_bias(linear, rows, recwarn):
    H(12, 7, bias=True).load_state_dict(linear.state_dict())
    assert not recwarn
    layer = H(12, 7)
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    saved = optimizer.state_dict()
    with pytest.warns(UserWarning, match="made earlier will not train.*bias=True"):
        layer.load_state_dict(linear.state_dict())
    assert torch.equal(layer(rows), linear(rows)) and layer.bias.requires_grad
    assert optimizer.state_dict() == saved
    with pytest.raises(RuntimeError, match="size mismatch"):
        H(12, 8, bias=True).load_state_dict(linear.state_dict())


def test_loading_parameters_alone_keeps_what_was_pruned(generator):
    memory = M.from_patterns(ham.random_patterns(4, 60, generator=generator), fan_in=10)
    memory.load_state_dict({"layer.weight": torch.ones(60, 60)}, strict=False)
    assert (memory.connections, memory.autoassociative) == (600, True)
    square, linear = H(5, bias=True), nn.Linear(5, 5)
    square.load_state_dict(linear.state_dict())
    assert torch.equal(square.masked_weight, linear.weight) and not square.autoassociative


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, nn.utils.weight_norm, nn.utils.parametrizations.weight_norm]
)
def test_normalised_weights_are_converted_as_they_are_used(wrap, linear, rows):
    for source, convert in ((linear, H.from_linear), (H(12, 7), H.compact)):
        wrap(source).eval()
        for parameter in source.parameters():
            parameter.data *= 3
        with torch.no_grad():
            converted = convert(source)
        torch.testing.assert_close(converted(rows), source(rows), atol=1e-4, rtol=1e-4)
        assert all(each.requires_grad for each in converted.parameters())


def test_a_hook_that_changes_the_output_is_never_left_behind(tmp_path):
    for part in ("layer", "threshold"):
        memory = M(H(4))
        memory.get_submodule(part).register_forward_hook(lambda *_: None)
        ham.save(memory.compact(None), tmp_path / "m")
        memory.get_submodule(part).register_forward_hook(lambda _, __, output: -output)
        with pytest.raises(ValueError, match="forward hook changes"):
            ham.save(memory, tmp_path / "m")
        with pytest.raises(ValueError, match=r"not a plain sum|forward hook changes"):
            ham.save(memory.compact(None), tmp_path / "m")


def test_thresholds_that_have_met_still_save_and_too_few_are_refused(rows, tmp_path):
    memory = M(H(12), ham.MultilevelThreshold((-1, 0, 1), learnable=True))
    memory.threshold.unsorted_thresholds.data.fill_(0.1)
    for each in (memory, memory.compact(None)):
        ham.save(each, tmp_path / "m")
        assert torch.equal(ham.load(tmp_path / "m")(rows), memory(rows))
    with pytest.raises(RuntimeError, match="2 levels need one threshold fewer, got 2"):
        memory.threshold.load_state_dict({"levels": torch.tensor([-1.0, 1])}, strict=False)
    memory.threshold.levels = torch.tensor([-1.0, 1])
    with pytest.raises(ValueError, match="2 levels need one threshold fewer, got 2"):
        memory(rows)


def test_from_linear_keeps_the_strongest_and_leaves_the_original(linear, rows):
    layer = H.from_linear(linear.double().requires_grad_(False), fan_in=3)
    kept = linear.weight.abs() >= linear.weight.abs().topk(3).values[:, -1:]
    torch.testing.assert_close(layer(rows), rows.double() @ (linear.weight * kept).T + linear.bias)
    assert linear.weight.all() and not layer.weight.requires_grad
    assert H.from_linear(linear, density=0.25).connections == 21
    assert H.from_linear(prune.l1_unstructured(linear, "weight", 80)).connections == 4
    with pytest.raises(ValueError, match=r"nn\.Linear, got Conv1d"):
        H.from_linear(nn.Conv1d(1, 1, 1))


@pytest.mark.parametrize("compact", [False, True])
def test_attention_honours_the_mask_of_its_projection(compact, rows):
    ours = nn.MultiheadAttention(12, 2)
    theirs, layer = copy.deepcopy(ours), H.from_linear(ours.out_proj, fan_in=3)
    prune.custom_from_mask(theirs.out_proj, "weight", layer.mask)
    layer.weight.data += ~layer.mask
    ours.out_proj = layer.compact(trainable=True) if compact else layer
    ours = copy.deepcopy(ours)
    outputs = [each(rows, rows, rows)[0] for each in (ours, theirs)]
    torch.testing.assert_close(*outputs)
    sum(outputs).square().sum().backward()
    expected = theirs.out_proj.weight_orig.grad
    found = next(ours.out_proj.parameters()).grad
    torch.testing.assert_close(found, expected[layer.mask] if compact else expected)


def test_attention_is_never_changed_during_a_call_and_traces_as_one_graph(rows):
    class Recording(nn.MultiheadAttention):
        def forward(self, rows):
            assert attention.out_proj is layer
            output, self.last_weights = super().forward(rows, rows, rows)
            return output

    attention, plain = Recording(12, 2), nn.MultiheadAttention(12, 2)
    layer = attention.out_proj = plain.out_proj = H(12, 12).prune(fan_in=3)
    plain.load_state_dict(attention.state_dict())
    layer.weight.data += ~layer.mask
    expected, inputs = attention(rows), (rows, rows, rows)
    assert attention.last_weights.shape == (9, 9) and attention.out_proj is layer
    for other in (
        pickle.loads(pickle.dumps(plain)),
        torch.compile(plain, fullgraph=True, backend="eager"),
        torch.export.export(plain, inputs).module(),
    ):
        torch.testing.assert_close(other(*inputs)[0], expected)


def test_attention_with_another_projection_is_untouched(rows):
    attention, foreign = nn.MultiheadAttention(12, 2), nn.Linear(12, 12)
    foreign.linear_weight = 3
    before = set(vars(attention))
    for first in (foreign, H(12, 12)):
        attention.out_proj = first
        attention.out_proj = foreign
        assert set(vars(attention)) == before and not attention._forward_pre_hooks
        assert type(attention) is nn.MultiheadAttention
        attention(rows, rows, rows)


class Silent(ham.Layer):
    """A user's layer, none of whose raw weights is in use."""

    def __init__(self):
        super().__init__(12, 12)
        self.weight = nn.Parameter(torch.ones(12, 12))

    def linear_weight(self):
        return 0 * self.weight


@pytest.mark.parametrize("change", ["none", "wrapped before", "wrapped after", "parametrized"])
def test_attention_serves_a_layer_of_ones_own_whatever_else_has_changed_it(change, rows):
    attention = nn.MultiheadAttention(12, 2)
    if change == "wrapped after":
        attention.out_proj = Silent()
    if change.startswith("wrapped"):
        forward = attention.forward
        attention.forward = lambda *inputs: forward(*inputs)
    if change == "parametrized":
        parametrize.register_parametrization(attention, "in_proj_weight", nn.Tanh())
    layer = attention.out_proj = Silent()
    if change == "parametrized":
        parametrize.remove_parametrizations(attention, "in_proj_weight")
    assert not attention(rows, rows, rows)[0].any() and attention.out_proj is layer


@pytest.mark.parametrize("replicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_copy_of_attention_runs_with_its_own_weights(replicate, rows):
    attention = nn.MultiheadAttention(12, 2)
    attention.out_proj = H(12, 12)
    replica = replicate(attention)
    replica._parameters = attention._parameters | {"in_proj_weight": torch.zeros(36, 12)}
    assert attention(rows, rows, rows)[0].any() and not replica(rows, rows, rows)[0].any()


def test_attention_is_freed_without_the_garbage_collector():
    attention = nn.MultiheadAttention(12, 2)
    attention.out_proj = H(12, 12)
    reference = weakref.ref(attention)
    gc.disable()
    try:
        del attention
        assert reference() is None
    finally:
        gc.enable()


def test_pickled_attention_of_format_2_still_honours_its_projection():
    models = torch.load(FIXTURES / "v2" / "modules.pt", weights_only=False)["models"]
    expected = torch.load(FIXTURES / "v2" / "expected.pt")["models"]
    inputs = [expected["input"]] * 3
    for name in (name for name in models if "attention" in name):
        attention = models[name]
        torch.testing.assert_close(attention(*inputs)[0], expected[name])
        attention.out_proj = copy.deepcopy(attention.out_proj)
        torch.testing.assert_close(attention(*inputs)[0], expected[name])


def test_averaging_hides_no_buffer_and_averages_those_of_others():
    class Counting(AveragedModel):
        calls = 0

        def update_parameters(self, source):
            assert model[0].mask.all() and averaged.module[0].mask.all()
            super().update_parameters(source)
            self.calls += 1

    model = nn.Sequential(H(3, 3), nn.BatchNorm1d(3))
    averaged = Counting(model, use_buffers=True)
    for mean in (2, 4):
        model[1].running_mean.fill_(mean)
        averaged.update_parameters(model)
    assert averaged.module[1].running_mean.tolist() == [3] * 3 and averaged.calls == 2
    assert "update_parameters" not in vars(AveragedModel(model[1]))


@pytest.mark.parametrize("before", [False, True])
def test_recall_honours_global_hooks(before, generator):
    patterns = ham.random_patterns(2, 200, generator=generator)
    memory, hooks = M.from_patterns(patterns), nn.modules.module
    if before:
        handle = hooks.register_module_forward_pre_hook(
            lambda module, inputs: -inputs[0] if module is memory.layer else None
        )
    else:
        handle = hooks.register_module_forward_hook(
            lambda module, _, field: -field if module is memory.layer else None
        )
    with handle:
        assert torch.equal(memory.recall(patterns, 1).state, -patterns)
    assert memory.layer.is_plain


def test_a_stand_in_follows_autocast_but_a_memorys_layer_does_not(rows):
    with torch.autocast("cpu"):
        assert (H(12, 12)(rows).dtype, H(12)(rows).dtype) == (torch.bfloat16, torch.float32)


def test_a_scaled_prior_learns_under_default_adam(digits):
    from sklearn.datasets import load_digits

    pixels, labels = digits.flatten(1) / 16, torch.from_numpy(load_digits().target)
    head = H.from_patterns(pixels, targets=torch.eye(10)[labels], prior="covariance", field_std=1)
    assert head(pixels).std().item() == pytest.approx(1, abs=1e-3)
    before, optimizer = (
        (head(pixels).argmax(1) == labels).float().mean(),
        torch.optim.Adam(head.parameters()),
    )
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(pixels), labels).backward()
        optimizer.step()
    assert (head(pixels).argmax(1) == labels).float().mean() > before + 0.03


def test_a_trainable_compact_layer_trains_as_the_dense_one(linear, rows, tmp_path):
    dense = H.from_linear(linear, fan_in=4)
    small, blank = dense.compact(trainable=True), ham.CompactLayer(12, 7, trainable=True)
    optimizers = [torch.optim.Adam(each.parameters(), 0.1) for each in (dense, small, blank)]
    blank.load_state_dict(small.state_dict())
    for layer, optimizer in zip((dense, small, blank), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            layer(rows).square().sum().backward()
            optimizer.step()
    ham.save(M(small), tmp_path / "m")
    loaded = ham.load(tmp_path / "m").layer
    assert [each.shape for each in loaded.parameters()] == [(28,), (7,)]
    for other in (small, blank, loaded, small.dense()):
        torch.testing.assert_close(other(rows), dense(rows))
    torch.testing.assert_close(small.compact(8)(rows), dense(rows), atol=0.05, rtol=0)
    assert torch.equal(small.dense().mask, dense.mask)
    assert [*dict(H(12, 7).compact(trainable=True).named_parameters())] == ["weights"]


@pytest.mark.parametrize("permanent", [False, True])
def test_what_torch_pruned_is_dropped(permanent, rows):
    layer = prune.l1_unstructured(H(12, 7), "weight", 80)
    layer.weight_orig.data *= 2
    layer = prune.remove(layer, "weight") if permanent else layer
    small = layer.compact()
    assert small.connections == layer.connections == layer.fan_ins().sum() == 4
    torch.testing.assert_close(small(rows), layer(rows))


@pytest.mark.parametrize("permanent", [False, True])
def test_lightnings_pruning_halves_the_density(permanent, rows, tmp_path):
    layer = H(12, 7)
    pruning = ModelPruning("l1_unstructured", [(layer, "weight")], amount=0.5)
    pruning.apply_pruning(0.5)
    if permanent:
        pruning.make_pruning_permanent(layer)
    ham.save(M(layer), tmp_path / "m")
    loaded = ham.load(tmp_path / "m").layer
    assert layer.density == loaded.density == 0.5 and len(layer.connection_list().sources) == 42
    torch.testing.assert_close(loaded(rows), layer(rows))


def test_a_loaded_hetero_associative_layer_is_still_one(generator):
    patterns = ham.random_patterns(30, 60, generator=generator)
    layer = H.from_patterns(patterns, targets=patterns.roll(1, 0), prior="projection")
    blank = M(H(60))
    blank.load_state_dict(M(layer, patterns=patterns).state_dict())
    assert (blank.autoassociative, blank.layer.density) == (False, 1)
    with pytest.raises(ValueError, match="would lose 30"):
        blank.compact(1)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("dense", H), ("hetero", H), ("compact", ham.CompactLayer), ("quadratic", ham.QuadraticLayer)],
)
@pytest.mark.filterwarnings("ignore:loading layer.bias")
def test_state_dicts_of_format_1_still_load(name, kind):
    saved, memory = load_file(FIXTURES / "v1-state-dicts.safetensors"), M(kind(12))
    memory.load_state_dict(
        {key.split("/")[1]: each for key, each in saved.items() if key.startswith(f"{name}/")}
    )
    assert torch.equal(memory(saved["probes"]), saved[f"expected/{name}"])
    assert memory.autoassociative == (name != "hetero")


def test_whole_modules_of_format_1_still_load(tmp_path):
    saved = load_file(FIXTURES / "v1-state-dicts.safetensors")
    memories, probes = pickle.loads((FIXTURES / "v1-modules.pickle").read_bytes())
    for name, memory in memories.items():
        ham.save(memory, tmp_path / "m")
        for each in (memory, ham.load(tmp_path / "m")):
            assert torch.equal(each(probes), saved[f"expected/{name}"])
            assert each.autoassociative == (name != "hetero")
    assert memories["compact"].recall(memories["dense"].patterns).pattern.tolist() == [0, 1, 2]


class Negated(H):
    def features(self, input):
        return -input


class Flipped(ham.MultilevelThreshold):
    def forward(self, field):
        return -super().forward(field)


class Shift(ham.Layer):
    """Each neuron copies the one before it."""

    def forward(self, input):
        return input.roll(1, -1)


class ListedShift(Shift):
    def connection_list(self):
        weight = torch.eye(self.in_features).roll(1, 0)
        return ham.Connections.from_rows(weight, weight > 0)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_users_code_is_honoured_or_refused(asynchronous, tmp_path):
    weight, probe = torch.eye(4), torch.tensor([1.0, 1, -1, 1])
    hooked = M(H.from_weight(weight))
    hooked.layer.register_forward_hook(lambda layer, inputs, field: -field)
    layered, fired = M(Negated.from_weight(weight)), M(H.from_weight(weight), Flipped())
    for memory in (layered, fired, fired.compact(), hooked):
        assert torch.equal(memory.recall(probe, 1, asynchronous=asynchronous).state, -probe)
        with torch.no_grad():
            assert torch.equal(memory(probe), -probe)
    for memory, culprit in ((layered, "Negated"), (fired, "Flipped"), (M(Shift(4)), "Shift")):
        with pytest.raises(ValueError, match=f"cannot save a memory with a {culprit}"):
            ham.save(memory, tmp_path / "m")
    for memory in (layered, M(Shift(4))):
        with pytest.raises(ValueError, match="not a plain sum"):
            memory.compact()


def test_a_layer_of_ones_own_follows_a_cast():
    layer = Shift(3)
    layer.inner = nn.Linear(3, 3)
    layer.forward = layer.inner.forward
    assert M(layer).double().recall([1, -1, 1], 1).state.shape == (3,)


def test_a_layer_of_ones_own_recalls_and_compacts(tmp_path):
    memory, probe = M(ListedShift(4)), torch.tensor([1.0, -1, -1, -1])
    ham.save(memory.compact(), tmp_path / "m")
    for each in (memory, ham.load(tmp_path / "m")):
        assert each.recall(probe, 2).state.tolist() == [-1, -1, 1, -1]
        assert each.recall(probe, known=probe > 0).state.tolist() == [1] * 4
    with pytest.raises(ValueError, match=r"hamtorch\.Layer, got Linear"):
        M(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="MultilevelThreshold, got Tanh"):
        M(H(4), nn.Tanh())


def test_rewinding_torchs_pruning_brings_the_weights_back(rows):
    layer = H(12, 7)
    expected = layer(rows)
    prune.l1_unstructured(layer, "weight", 0.5)
    assert layer.density == 0.5
    with pytest.raises(ValueError, match=r"prune\.remove"):
        layer.rewire(layer.feature_connections())
    layer.weight_mask.fill_(1)
    assert torch.equal(layer(rows), expected) and layer.density == 1


@pytest.mark.filterwarnings("ignore")
def test_attention_with_a_compact_projection_exports_to_onnx(rows):
    runtime = pytest.importorskip("onnxruntime")
    attention = nn.MultiheadAttention(12, 2).eval()
    attention.out_proj = H.from_linear(attention.out_proj, fan_in=3).compact(8)
    inputs = rows, rows + 1, rows + 2
    model = torch.onnx.export(attention, inputs, verbose=False).model_proto
    session = runtime.InferenceSession(model.SerializeToString())
    names = [entry.name for entry in session.get_inputs()]
    output, _ = session.run(None, dict(zip(names, map(torch.Tensor.numpy, inputs), strict=True)))
    torch.testing.assert_close(torch.from_numpy(output), attention(*inputs)[0])

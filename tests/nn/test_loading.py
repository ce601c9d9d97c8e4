"""A layer loads a whole state, or says what is wrong with it."""

import copy
import pickle

import pytest
import torch
from torch import nn

import hamtorch as ham

H = ham.HebbianLayer


@pytest.fixture
def pruned(generator):
    return H(8, 8, bias=True, generator=generator).prune(fan_in=3)


@pytest.mark.parametrize("compact", [False, True])
def test_every_missing_key_is_reported(compact, pruned):
    layer = pruned.compact(8) if compact else pruned
    for key in layer.state_dict(keep_vars=True):
        state = layer.state_dict()
        del state[key]
        # A plain dictionary has lost the version, and format 1 had no `is_auto`.
        for partial in [state] if key == "is_auto" else [state, dict(state)]:
            blank = ham.CompactLayer(8, 8) if compact else H(8, 8, bias=True)
            with pytest.raises(RuntimeError, match=f'Missing key.*: "{key}"'):
                blank.load_state_dict(partial)


def test_our_state_without_any_buffer_is_not_a_linear_layers(pruned):
    state, buffers = pruned.state_dict(), dict(pruned.named_buffers())
    for name in buffers:
        del state[name]
    assert set(pruned.load_state_dict(state, strict=False).missing_keys) == set(buffers)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("sources", lambda tensor: tensor[:10]),
        ("sources", lambda tensor: tensor + 8),
        ("sources", lambda tensor: tensor.float()),
        ("weights", lambda tensor: tensor[:10]),
        ("offsets", lambda tensor: tensor + 1),
        ("offsets", lambda tensor: tensor * 2),
        ("offsets", lambda tensor: tensor[[0, 2, 1, *range(3, 9)]]),
        ("offsets", lambda tensor: tensor[:-1]),
        ("centre", lambda tensor: tensor[:-1]),
    ],
)
def test_a_compact_state_that_does_not_fit_changes_nothing(key, damage, pruned):
    state, layer = pruned.compact(8).state_dict(), H(8).compact(trainable=True)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match="do not fit this layer"):
        layer.load_state_dict(state | {key: damage(state[key])}, strict=False)
    torch.testing.assert_close(layer.state_dict(), before)
    assert layer.autoassociative


def test_autograd_accepts_weights_that_a_load_resized(pruned):
    layer = H(8, 8, bias=True).compact(trainable=True)
    earlier = layer(torch.ones(8)).sum()
    layer.load_state_dict(pruned.compact(trainable=True).state_dict())
    layer(torch.ones(8)).sum().backward()
    assert earlier.requires_grad and layer.weights.grad.tolist() == [1] * 24


@pytest.mark.parametrize(
    ("bits", "weights"), [(8, [0.7, -0.9]), (8, [128.0, 1]), (4, [-9.0, 1]), (1, [0.0, 1])]
)
def test_weights_that_are_not_codes_are_refused(bits, weights):
    listed = ham.Connections.from_rows(torch.tensor([weights]), torch.ones(1, 2, dtype=torch.bool))
    with pytest.raises(ValueError, match=f"bits={bits} needs .* got {weights[0]:g}"):
        ham.CompactLayer.from_connections(listed, torch.zeros(2), bits)


@pytest.mark.parametrize("kind", [H, ham.CompactLayer, ham.QuadraticLayer])
def test_setting_autoassociative_is_kept(kind):
    layer, blank = kind(4), kind(4)
    layer.autoassociative = False
    blank.load_state_dict(layer.state_dict())
    assert not blank.autoassociative and not pickle.loads(pickle.dumps(layer)).autoassociative
    with pytest.raises(ValueError, match="must be square"):
        kind(4, 3).autoassociative = True


def load_by_assignment(build, state):
    """What Transformers' `from_pretrained` does, in memory that is not zero."""
    with torch.device("meta"):
        module = copy.deepcopy(build())
    for name, tensor in module.state_dict(keep_vars=True).items():
        value = state[name] if name in state else torch.empty_like(tensor, device="cpu").fill_(7)
        if isinstance(tensor, nn.Parameter) and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value)
        setattr(module, name, value)
    return module


def test_a_loader_that_only_assigns_leaves_nothing_uninitialised(pruned):
    rows = torch.eye(8)
    for source in (nn.Linear(8, 8), pruned):
        layer = load_by_assignment(lambda: H(8, 8, bias=True), source.state_dict())
        assert torch.equal(layer(rows), source(rows)) and not layer.centre.any()
        assert not layer.autoassociative
    assert load_by_assignment(lambda: H(8, 8), H(8).state_dict()).autoassociative
    for build in (
        lambda: H(8).reset_to_random(0),
        lambda: ham.CompactLayer(8),
        lambda: ham.MultilevelThreshold((-3, 0, 2)),
    ):
        expected = build().state_dict()
        weight = {"weight": expected["weight"]} if "weight" in expected else {}
        state = load_by_assignment(build, weight).state_dict()
        assert all(torch.equal(state[key], expected[key]) for key in state if "prior" not in key)


def test_such_a_loader_also_initialises_the_parameters_that_a_checkpoint_lacks():
    layer = load_by_assignment(lambda: H(16, 8, bias=True), {})
    for parameter in layer.parameters():
        assert type(parameter) is nn.Parameter and parameter.requires_grad
        assert 0 < parameter.abs().max() <= 1 / 4
    threshold = load_by_assignment(lambda: ham.MultilevelThreshold((0, 1, 5), learnable=True), {})
    assert threshold.thresholds.tolist() == [0.5, 3]
    assert not load_by_assignment(lambda: ham.CompactLayer(8, trainable=True), {}).bias.any()
    assert load_by_assignment(lambda: ham.HiddenMemory(8), {}).weight.tolist() == [[0]]


def test_transformers_loads_a_dense_and_a_pruned_bert(tmp_path):
    transformers = pytest.importorskip("transformers")

    class SparseBert(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.encoder.layer[0].intermediate.dense = H(8, 16, bias=True)

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model, words = transformers.BertModel(config).eval(), torch.arange(9)[None]
    for folder, connections in (("dense", 128), ("pruned", 32)):
        model.save_pretrained(tmp_path / folder)
        loaded = SparseBert.from_pretrained(tmp_path / folder, use_kernels=False)
        layer = loaded.encoder.layer[0].intermediate.dense
        assert torch.equal(loaded(words)[0], model(words)[0]) and layer.connections == connections
        layer.prune(fan_in=2)
        model = loaded


@pytest.mark.parametrize("bits", [1, 4, 0, 1008])
def test_codes_that_do_not_fit_their_bits_are_neither_loaded_nor_saved(bits, pruned, tmp_path):
    layer = pruned.compact(8)
    with pytest.raises(RuntimeError, match=r"do not fit this layer: bits"):
        layer.load_state_dict(layer.state_dict() | {"bit_width": torch.tensor(bits)})
    layer.bit_width.fill_(bits)
    with pytest.raises(ValueError, match="bits"):
        ham.save(ham.AssociativeMemory(layer), tmp_path / "m")


@pytest.mark.parametrize("levels", [[1.0, -1.0], [0.0, torch.nan], []])
def test_levels_that_do_not_ascend_are_refused(levels):
    threshold = ham.MultilevelThreshold()
    with pytest.raises(RuntimeError, match="levels must be"):
        threshold.load_state_dict(threshold.state_dict() | {"levels": torch.tensor(levels)})
    assert threshold.levels.tolist() == [-1, 1]


def test_the_int16_sources_of_a_state_are_right_however_they_arrive():
    class Reader(nn.Module):
        def forward(self, row):
            dense = self.layer.linear_weight() @ row
            first = self.layer.field_function()(row, slice(0, 1))
            return [self.layer(row).item(), dense.item(), first.item(), self.layer.weight @ row]

    row, reader = torch.arange(40_000.0), Reader()
    layer = H.from_weight((row == 39_999).float()[None]).compact(8)
    reader.layer = layer
    state = reader.state_dict()
    assert state["layer.sources"].dtype == torch.int16
    assert torch.func.functional_call(reader, state, row) == [39_999] * 4
    layer.sources = state["layer.sources"]
    assert layer.sources.tolist() == [39_999] and reader(row) == [39_999] * 4

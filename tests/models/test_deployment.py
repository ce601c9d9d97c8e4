import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import functional_call

import hamtorch as ham

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v3"


def test_a_saved_model_comes_back_as_it_was(cnn, images, tmp_path):
    dense, path = copy.deepcopy(cnn), tmp_path / "model.safetensors"
    ham.sparsify(cnn, 0.1, data=images, fresh=True, skip="0")(images)
    cnn[6] = cnn[6].compact(bits=4)
    ham.save(torch.compile(cnn), path)
    for _ in ("dense", "sparse"):
        assert ham.load(path, into=dense) is dense
        torch.testing.assert_close(dense.state_dict(), cnn.state_dict(), atol=0, rtol=0)
        assert dict(dense.named_parameters()).keys() == dict(cnn.named_parameters()).keys()
    assert torch.equal(dense.eval()(images), cnn.eval()(images))


def tied():
    model = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 8), nn.Linear(8, 500, bias=False))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_are_saved_once_and_stay_tied(tmp_path):
    model, tokens = ham.sparsify(tied(), 0.25), torch.arange(9)
    ham.save(model, tmp_path / "model")
    loaded = ham.load(tmp_path / "model", into=tied())
    assert (tmp_path / "model").stat().st_size < 1.2 * model[0].weight.nbytes
    assert loaded[2].weight is loaded[0].weight and torch.equal(loaded(tokens), model(tokens))


def test_a_model_of_format_3_opens(cnn):
    model = ham.load(FIXTURES / "model.safetensors", into=cnn).eval()
    inputs, outputs = torch.load(FIXTURES / "model-expected.pt", weights_only=True)
    torch.testing.assert_close(model(inputs), outputs)


@pytest.mark.parametrize(
    ("index", "other", "cause"),
    [
        (4, nn.Linear(32, 11), "size mismatch"),
        (2, nn.Identity(), "'2' cannot be made sparse"),
        (1, nn.PReLU(), "Missing key"),
    ],
)
def test_a_load_into_another_model_changes_nothing(index, other, cause, mlp, tmp_path):
    ham.save(ham.sparsify(copy.deepcopy(mlp), 0.1, fresh=True, skip="0"), tmp_path / "model")
    mlp[index] = other
    nn.init.normal_(mlp[0].weight)
    layers, state = list(mlp), copy.deepcopy(mlp.state_dict())
    with pytest.raises(ValueError, match=f"(?s)does not fit.*{cause}"):
        ham.load(tmp_path / "model", into=mlp)
    assert list(mlp) == layers
    torch.testing.assert_close(mlp.state_dict(), state, atol=0, rtol=0)


def test_the_wrong_kind_of_file_or_a_damaged_one_is_named(mlp, tmp_path):
    ham.save(mlp, path := tmp_path / "model")
    with pytest.raises(ValueError, match="into=model"):
        ham.load(path)
    with pytest.raises(ValueError, match="holds a memory"):
        ham.load(FIXTURES / "greys.safetensors", into=mlp)
    contents = bytearray(path.read_bytes())
    contents[-9] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="checksum"):
        ham.load(path, into=mlp)


def test_beside_transformers_a_dense_model_refuses_a_sparse_state(transformers, mlp, pixels):
    model = ham.sparsify(copy.deepcopy(mlp), 0.1)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        mlp.load_state_dict(model.state_dict(), strict=False)
    assert torch.equal(functional_call(model, model.state_dict(), pixels), model(pixels))
    with pytest.raises(AttributeError, match="is a copy"):
        model[0].weight = torch.ones(48, 64)


def test_elsewhere_a_state_has_the_keys_that_earlier_checkpoints_have(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.modeling_utils", raising=False)
    layer = ham.CompactLayer(5, 5, fan_in=2, trainable=True)
    assert layer.state_dict().keys() == layer.state_dict(keep_vars=True).keys()


class TiedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(64, 9)

    def forward(self, input):
        return self.encoder(input.to(self.encoder.weight.dtype)).relu() @ self.encoder.weight


def test_code_that_reads_a_weight_trains_and_exports_but_cannot_write(pixels):
    model = ham.sparsify(TiedAutoencoder(), 0.3)
    dense, layer = ham.densify(copy.deepcopy(model)), model.encoder
    for each in (model, dense):
        each(pixels).square().mean().backward()
    entries = layer.feature_connections().targets(), layer.sources
    torch.testing.assert_close(layer.weights.grad, dense.encoder.weight.grad[entries])
    torch.testing.assert_close(
        torch.export.export(model, (pixels,)).module()(pixels), dense(pixels)
    )
    assert torch.equal(layer.weight.data, dense.encoder.weight)
    for write in (nn.init.zeros_, nn.init.normal_, lambda weight: weight.data.mul_(0)):
        with pytest.raises(RuntimeError, match="is a copy"):
            write(layer.weight)


@pytest.fixture
def transformers():
    pytest.importorskip("transformers.modeling_utils")
    return pytest.importorskip("transformers")


@pytest.fixture
def gpt(transformers):
    sizes = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def tokens():
    return torch.randint(50, (40, 12))


def test_gpt2_goes_through_every_file_or_gets_an_error(gpt, tokens, tmp_path):
    dense = copy.deepcopy(gpt)
    whole = ham.sparsify(copy.deepcopy(gpt), 1)
    torch.testing.assert_close(whole(tokens).logits, dense(tokens).logits)
    expected = ham.sparsify(gpt, 0.3, data={"input_ids": tokens})(tokens).logits
    assert torch.equal(
        whole.transformer.h[0].mlp.c_fc.weight, dense.transformer.h[0].mlp.c_fc.weight
    )
    gpt.save_pretrained(tmp_path / "sparse")
    with pytest.raises(RuntimeError, match="mismatch"):
        type(gpt).from_pretrained(tmp_path / "sparse")
    ham.save(gpt, tmp_path / "model")
    assert torch.equal(ham.load(tmp_path / "model", into=dense)(tokens).logits, expected)
    ham.densify(dense).save_pretrained(tmp_path / "dense")
    loaded = type(gpt).from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(loaded(tokens).logits, expected)


def test_a_class_that_builds_compact_layers_loads_them(transformers, gpt, tokens, tmp_path):
    class Sparse(transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            self.transformer.h[0].mlp.c_fc = ham.CompactLayer(16, 64, fan_in=4, trainable=True)

    model = Sparse(gpt.config).eval()
    model.save_pretrained(tmp_path)
    assert torch.equal(Sparse.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)


@pytest.mark.filterwarnings("ignore")
def test_lora_trains_over_a_sparse_model_and_merges_into_a_dense_one(gpt, tokens):
    peft = pytest.importorskip("peft")
    ham.sparsify(gpt, 0.3)
    weights = gpt.transformer.h[0].mlp.c_fc.weights
    before = weights.clone()
    config = peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    config._register_custom_module({ham.CompactLayer: peft.tuners.lora.Linear})
    model = peft.get_peft_model(gpt, config)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and torch.equal(weights, before)
    expected = model(tokens).logits
    torch.testing.assert_close(ham.densify(model).merge_and_unload()(tokens).logits, expected)

"""`sparsify(bits=)`, which trains through the rounding."""

import copy

import pytest
import torch
from torch import nn

import hamtorch as ham
from hamtorch.nn.rounding import WeightRounding
from hamtorch.sparse.rounding import code_range


def test_codes_and_gradients_worked_by_hand():
    weights = torch.tensor([0.2, -1.2, 3.6, 3.0], requires_grad=True)
    # The mean magnitude is 2, so the step is 1, and the codes run from -2 to 1.
    codes, scale = WeightRounding(2, 0.5)(weights, torch.tensor([3.0]))
    assert codes.tolist() == [0, -1, 1, 1] and scale.tolist() == pytest.approx([3])
    # The third is not pushed further out. The rest of the gradient is that through the step.
    (gradient,) = torch.autograd.grad(codes, weights, torch.tensor([1.0, 2, -5, 1]))
    through_step = -(0.2 - 2.4 + 3) * torch.tensor([1, -1, 1, 1]) / 8
    torch.testing.assert_close(gradient, torch.tensor([1.0, 2, 0, 1]) + through_step)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("fresh", [False, True])
def test_every_view_of_a_layer_has_the_codes(bits, fresh, mlp, pixels):
    layer = ham.sparsify(mlp, 0.2, data=pixels, fresh=fresh, bits=bits)[0]
    connections, (low, high) = layer.connection_list(), code_range(bits)
    codes, weight = connections.weights, connections.dense(64)[0]
    assert layer.bits == bits and codes.dtype == torch.int8
    assert low <= codes.min() < 0 < codes.max() <= high and codes.abs().max() >= high / 2
    assert (len(connections.scale.unique()) == 1) == fresh
    expected = pixels @ weight.T + layer.bias
    frozen = layer.compact(bits)
    assert torch.equal(frozen.weights, codes) and not frozen.trainable
    for other in (layer, layer.field, frozen, layer.dense(), ham.densify(copy.deepcopy(layer))):
        torch.testing.assert_close(other(pixels).float(), expected)
    torch.testing.assert_close(layer.weight + 0, weight)
    torch.testing.assert_close(layer.weight_norms().float(), weight.norm(dim=1))
    assert f"{bits}-bit" in repr(ham.summary(mlp))


def test_eight_bits_keep_a_trained_model_whose_neurons_differ_in_size(cnn, images):
    with torch.no_grad():
        cnn.eval()[6].weight.mul_(torch.logspace(-3, 1, 10)[:, None])
        cnn[6].bias.zero_()
    expected = cnn(images)
    errors = ham.sparsify(cnn, 1.0, bits=8)(images) - expected
    assert (errors.norm(dim=0) < 0.05 * expected.norm(dim=0)).all() and errors.any()
    assert cnn[0]._weights_in_use()[0].frac().eq(0).all()
    torch.testing.assert_close(cnn[0].compact(8)(images), cnn[0](images))


@pytest.mark.parametrize("bits", [1, 2])
def test_training_through_the_rounding_beats_rounding_afterwards(bits, mlp, pixels):
    targets = pixels @ torch.randn(64, 10) / 4

    def error(training_bits):
        torch.manual_seed(0)
        model = ham.sparsify(copy.deepcopy(mlp), 0.4, data=pixels, fresh=True, bits=training_bits)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
        for _ in range(150):
            optimizer.zero_grad()
            (model(pixels) - targets).square().mean().backward()
            optimizer.step()
            schedule.step()
        for index in (0, 2, 4):
            model[index] = model[index].compact(bits)
        return (model(pixels) - targets).square().mean()

    assert error(bits) < error(None) / 2


def test_the_state_says_whether_a_layer_rounds(mlp, pixels, tmp_path):
    dense = copy.deepcopy(mlp)
    floats = ham.sparsify(copy.deepcopy(mlp), 0.3)
    ham.save(ham.sparsify(mlp, 0.2, bits=3), tmp_path / "m")
    loaded = ham.load(tmp_path / "m", into=dense)
    assert torch.equal(loaded(pixels), mlp(pixels)) and loaded[0].bits == 3
    state = mlp.state_dict() | {"0.rounding.bit_width": torch.tensor(9)}
    with pytest.raises(RuntimeError, match="from 1 to 8"):
        mlp.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Missing.*0\.rounding"):
        loaded.load_state_dict(floats.state_dict())
    loaded.load_state_dict(floats.state_dict(), strict=False)
    assert torch.equal(loaded[0].weights, floats[0].weights) and loaded[0].bits == 3


def test_a_memory_over_such_a_layer_recalls_with_its_codes(tmp_path):
    layer = ham.sparsify(nn.Sequential(nn.Linear(300, 300)), 0.1, fresh=True, bits=1)[0]
    layer.autoassociative = True
    memory, probes = ham.AssociativeMemory(layer), ham.random_patterns(64, 300)
    expected = torch.where(layer(probes) > 0, 1.0, -1.0)
    ham.save(memory, tmp_path / "m")
    for each in (memory, ham.load(tmp_path / "m")):
        assert torch.equal(each.recall(probes, 1).state, expected)


@pytest.mark.parametrize("bits", [0, 9, 2.0, True])
def test_other_widths_are_refused(bits, mlp):
    with pytest.raises(ValueError, match="bits must be a whole number from 1 to 8"):
        ham.sparsify(mlp, 0.1, bits=bits)
    assert isinstance(mlp[0], nn.Linear)

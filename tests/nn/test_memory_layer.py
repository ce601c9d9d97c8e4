import copy
import math

import lightning
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hamtorch as ham
from hamtorch.sparse.products import plain_linear
from hamtorch.sparse.winners import winners

# Few slots are all multiplied, and many are gathered.
KINDS = {
    "few": {"slots": 40},
    "many": {"slots": 300},
    "sparse": {"slots": 40, "sparse": True},
    "few compact": {"slots": 40, "fan_in": 6},
    "many compact": {"slots": 300, "fan_in": 6, "sparse": True},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def defined(layer, input):
    """The formula of the docstring, with dense keys and a full sort."""
    parts = ((input - layer.centre) / layer.spread).tensor_split(layer.heads, -1)
    output = 0
    for keys, part in zip(layer.keys, parts, strict=True):
        matrix = keys.linear_weight() if isinstance(keys, ham.CompactLayer) else keys.weight
        lifted = torch.cat([part, torch.ones_like(part[:, :1])], 1)
        cosines = functional.cosine_similarity(lifted[:, None], matrix[None], dim=2)
        distances = (
            1 + (1e-6 if isinstance(keys, ham.CompactLayer) else 1e-10) - cosines
        ) / layer.log_radii.exp()
        is_read = distances <= distances.sort().values[:, layer.top - 1, None]
        weights = is_read * (-layer.log_beta.exp() * distances).exp() / distances
        output = output + (weights / weights.sum(1, keepdim=True)) @ layer.values
    return output / layer.heads * (layer.log_gain.sum() / 10).exp()


def fit(model, inputs, targets, steps, optimizer=None, after_step=lambda: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    loss = functional.mse_loss if targets.is_floating_point() else functional.cross_entropy
    for rows in torch.randint(len(inputs), (steps, 64)):
        optimizer.zero_grad()
        loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        after_step()
    return model


def accuracy(model, inputs, labels):
    return float((model(inputs).argmax(1) == labels).float().mean())


@pytest.fixture(scope="module")
def labelled():
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    pixels, labels = pixels[order].float(), labels[order]
    return (pixels[400:], labels[400:]), (pixels[:400], labels[:400])


def test_a_case_worked_by_hand():
    layer = ham.MemoryLayer(1, 1, slots=3, top=2, beta=1)
    layer.keys[0].weight.data = torch.tensor([[0.0, 2.0], [3.0, 4.0], [4.0, 3.0]]).flip(1)
    layer.values.data = torch.tensor([[100.0], [1.0], [2.0]])
    # The query is (0, 1), so the distances are 1, 0.4 and 0.2.
    far, near = math.exp(-0.4) / 0.4, math.exp(-0.2) / 0.2
    assert layer(torch.zeros(1)).item() == pytest.approx((far + 2 * near) / (far + near), 1e-5)
    assert sorted(layer.address(torch.zeros(1))[1].tolist()) == [1, 2]


@every_kind
@pytest.mark.parametrize("heads", [1, 2])
def test_outputs_and_gradients_are_those_of_the_formula(kind, heads):
    layer = ham.MemoryLayer(11, 3, top=4, heads=heads, **kind).double().eval()
    layer.write(5 + torch.randn(9, 11), torch.randn(9, 3))
    layer.log_radii.uniform_()
    nn.init.normal_(layer.log_gain)
    for keys in layer.keys if "fan_in" in kind else ():
        keys.prune(density=0.3, optimizer=[])
    input = (5 + torch.randn(70, 11, dtype=torch.float64)).requires_grad_()
    inputs, outputs = (input, *layer.parameters()), (layer(input), defined(layer, input))
    torch.testing.assert_close(*outputs)
    found, expected = (torch.autograd.grad(output.sin().sum(), inputs) for output in outputs)
    torch.testing.assert_close([gradient.to_dense() for gradient in found], list(expected))
    is_sparse = [any(tensor is table for table in layer.sparse_parameters()) for tensor in inputs]
    assert [gradient.is_sparse for gradient in found] == is_sparse
    assert any(is_sparse) == layer.sparse


@pytest.mark.parametrize("kind", ["few", "many", "few compact"])
def test_second_derivatives_are_those_of_the_formula(kind):
    layer = ham.MemoryLayer(11, 3, top=2, **KINDS[kind]).double().eval()
    input = torch.randn(70, 11, dtype=torch.float64, requires_grad=True)

    def penalty_gradients(output):
        (slopes,) = torch.autograd.grad(output.sin().sum(), input, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), (input, *layer.parameters()))

    torch.testing.assert_close(*map(penalty_gradients, (layer(input), defined(layer, input))))


def test_a_batch_of_gradients_passes_through_picked_rows():
    layer, input = ham.MemoryLayer(4, 3, 200, top=2).eval(), torch.randn(2, 4, requires_grad=True)
    output, inputs = layer(input), (input, *layer.parameters())
    directions = torch.randn(2, *output.shape)
    batched = torch.autograd.grad(output, inputs, directions, True, is_grads_batched=True)
    expected = torch.autograd.grad(output, inputs, directions[1])
    torch.testing.assert_close(tuple(gradients[1] for gradients in batched), expected)


@given(batch=st.sampled_from([0, 1, 7, 70]), neurons=st.integers(5, 900), is_double=st.booleans())
def test_the_fused_search_finds_the_largest_fields(batch, neurons, is_double):
    layer = ham.CompactLayer(30, neurons, fan_in=4)
    rows = torch.randn(batch, 30, dtype=torch.float64 if is_double else torch.float32)
    tensors = layer.offsets, layer.sources, layer.weights, *torch.randn(2, neurons)
    fields = plain_linear(rows, *tensors)
    found = fields.gather(1, winners(rows, 5, *tensors))
    torch.testing.assert_close(found.sort().values, fields.sort().values[:, -5:])


@every_kind
def test_empty_nan_and_zero_inputs(kind):
    layer, input = ham.MemoryLayer(8, 3, top=4, **kind), torch.zeros(9, 8)
    assert layer(input[:0]).shape == (0, 3)
    input[0, :] = torch.nan
    output = layer(input)
    assert output[0].isnan().all() and output[1:].isfinite().all()
    output.sum().backward()
    assert layer.usage.isfinite().all() and layer.log_radii.isfinite().all()


def test_examples_are_a_better_start_than_chance_and_training_improves_them(labelled):
    (pixels, labels), test = labelled
    layer = ham.MemoryLayer.from_patterns(pixels[:40], functional.one_hot(labels[:40]))
    before = accuracy(layer, *test)
    assert before > 0.7
    assert accuracy(fit(layer, pixels, labels, 300), *test) > max(0.94, before + 0.08)


def test_inputs_of_few_dimensions_keep_their_length():
    points = torch.randn(600, 2)
    rings = (points.norm(dim=1) > 1.2).long()
    layer = ham.MemoryLayer.from_patterns(1e4 + 9 * points[:400], functional.one_hot(rings[:400]))
    assert accuracy(layer, 1e4 + 9 * points[400:], rings[400:]) > 0.93


def test_slots_do_not_die_unless_allowed_to(labelled):
    (pixels, labels), _ = labelled
    used = []
    for options in ({}, {"min_usage": 0}):
        layer = fit(ham.MemoryLayer(64, 10, 100, top=4, **options), pixels, labels, 300)
        weights, slots = layer.address(pixels)
        shares = slots.flatten().bincount(weights.detach().flatten(), 100) * 100 / len(pixels)
        used.append(int((shares > 0.05).sum()))
        assert torch.corrcoef(torch.stack([shares, layer.usage]))[0, 1] > 0.95
    assert used[0] > 80 and used[1] < 40


@pytest.mark.parametrize("way", ["plain", "checkpoint", "compiled", "twice"])
def test_a_backward_pass_counts_reads_and_the_next_forward_pass_acts_on_them(way):
    layer, input = ham.MemoryLayer(5, 5, 8, top=2), torch.randn(4, 5, requires_grad=True)
    weights, slots = layer.address(input)
    shares = slots.flatten().bincount(weights.detach().flatten(), 8)
    for idle in (copy.deepcopy(layer).eval(), copy.deepcopy(layer).requires_grad_(False)):
        idle(input).sum().backward()
        torch.testing.assert_close(idle.state_dict(), layer.state_dict(), atol=0, rtol=0)
    call = {
        "plain": layer,
        "checkpoint": lambda rows: checkpoint(layer, rows, use_reentrant=False),
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
        "twice": lambda rows: layer(rows) + layer(rows),
    }[way]
    call(input).sum().backward()
    assert not layer.usage.any() and not layer.log_radii.any()
    call(input)
    torch.testing.assert_close(layer.usage, 2 * shares / 9 if way == "twice" else shares / 8.5)
    assert torch.equal(layer.log_radii > 0, shares < 0.125)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_of_a_shared_layer_give_the_same_gradient(use_reentrant):
    layer, input = ham.MemoryLayer(5, 5, 30, top=4), torch.randn(64, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(
        copy.deepcopy(nn.Sequential(layer, layer))(input).sum(), input
    )
    hidden = checkpoint(layer, input, use_reentrant=use_reentrant)
    checkpoint(layer, hidden, use_reentrant=use_reentrant).sum().backward()
    assert torch.equal(input.grad, expected)


def test_training_does_not_scatter_keys_that_lie_close():
    inputs = 20 * torch.rand(900, 1)
    layer = ham.MemoryLayer.from_patterns(inputs[:300], (3 * inputs[:300]).sin())
    fit(layer, inputs, (3 * inputs).sin(), 60)
    assert functional.mse_loss(layer(inputs), (3 * inputs).sin()) < 0.02


def test_a_write_to_a_trained_layer_does_not_swamp_its_slots(labelled):
    (pixels, labels), (test_pixels, test_labels) = labelled
    layer = fit(ham.MemoryLayer(64, 10, 200), pixels[labels < 5] / 16, labels[labels < 5], 100)
    new_pixels, new_labels = pixels[labels >= 5][:40] / 16, labels[labels >= 5][:40]
    unfair = copy.deepcopy(layer)
    unfair.example_radius.fill_(1)
    for memory in (layer, unfair):
        memory.write(new_pixels, functional.one_hot(new_labels, 10))
    old = test_pixels[test_labels < 5] / 16, test_labels[test_labels < 5]
    assert accuracy(layer, new_pixels, new_labels) == 1
    assert accuracy(layer, *old) > accuracy(unfair, *old) + 0.4


def test_a_layer_that_trained_in_evaluation_mode_is_not_taken_for_blank():
    inputs = torch.randn(50, 16)
    layer = fit(ham.MemoryLayer(16, 16, 300, top=2).eval(), inputs, inputs, 2)
    before = layer(inputs)
    layer.write(torch.randn(2, 16), torch.ones(2, 16))
    assert torch.isclose(layer(inputs), before, atol=1e-5).all(1).sum() > 40


@pytest.mark.parametrize("sparse", [False, True])
def test_a_rewirer_moves_compact_keys_to_the_inputs_that_matter(sparse):
    inputs = torch.randn(2000, 40)
    labels = inputs[:, :3].argmax(1)
    layer = ham.MemoryLayer(40, 3, 50, fan_in=3, sparse=sparse)
    optimizer = ham.LazyAdam(layer.parameters(), 0.01)
    fit(layer, inputs, labels, 200, optimizer, ham.Rewirer(layer, optimizer, 200).step)
    assert layer.keys[0].connections == 150
    # Three of 41 inputs would have about 11 by chance.
    assert (layer.keys[0].sources < 3).sum() > 22
    assert accuracy(layer, inputs, labels) > 0.85


@every_kind
def test_it_saves_with_a_sparse_model_and_stays_as_it_is_in_densify(kind, tmp_path):
    def model():
        return nn.Sequential(nn.Linear(5, 8), ham.MemoryLayer(8, 3, top=4, **kind))

    input, trained = torch.randn(9, 5), ham.sparsify(model(), density=0.5)
    trained[1].write(torch.randn(9, 8), torch.randn(9, 3))
    trained(input).sum().backward()
    ham.save(trained, tmp_path / "model")
    loaded = ham.load(tmp_path / "model", into=model())
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(ham.densify(loaded)(input), trained(input))


def test_compact_keys_list_the_connections_of_their_cosines():
    keys, queries = ham.MemoryLayer(8, 3, 20, fan_in=3).keys[0], torch.randn(4, 9)
    torch.testing.assert_close(keys.compact()(queries), keys(queries))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fan_in", [None, 4])
def test_tensorboard_shows_usage_and_keys(fan_in, tmp_path, events):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.memory = ham.MemoryLayer(6, 1, 10, top=1, fan_in=fan_in, sparse=True, min_usage=0)

        def training_step(self, batch):
            return self.memory(batch).sum()

        def configure_optimizers(self):
            return ham.LazyAdam(self.parameters())

    logger, callbacks = TensorBoardLogger(tmp_path), [ham.training.WiringPictures((2, 3))]
    options = {"enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=1, logger=logger, callbacks=callbacks, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(3, 6)))
    run = events(logger.log_dir)
    assert [event.value for event in run.Scalars("slots_used/memory")] == pytest.approx([0, 0.1])
    assert run.Histograms("slot_usage/memory")[-1].histogram_value.num == 10
    assert run.Tags()["images"] == ["keys/memory"]
    picture = run.Images("keys/memory")[-1]
    # Three rows of four framed tiles.
    assert picture.width / picture.height == 4 * 5 / (3 * 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ham.MemoryLayer(4, 2, 0), "slots must be"),
        (lambda: ham.MemoryLayer(4, 2, 9, heads=5), "heads must be"),
        (lambda: ham.MemoryLayer(4, 2, 9, heads=2, fan_in=1), "fan_in must be .* from 2 to 4"),
        (lambda: ham.MemoryLayer(4, 2, 10**13), "give it fewer slots"),
        (lambda: ham.MemoryLayer(4, 2, 9)(torch.ones(4, 3)), r"must have shape \(\*, 4\)"),
        (lambda: ham.MemoryLayer.from_patterns(torch.eye(3), [0, 1, 2]), "one_hot"),
        (lambda: ham.MemoryLayer.from_patterns(torch.eye(3), torch.eye(2)), r"shape \(3, 2\)"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()

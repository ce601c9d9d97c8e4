from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from hamtorch.sparse import products
from hamtorch.sparse.products import PlainMatrix, TiledMatrix, plain_linear, sparse_linear

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def ragged(out, size, generator, dtype=torch.float32, density=1.0):
    shares = density * torch.rand(out, 1, generator=generator)
    mask = torch.rand(out, size, generator=generator) < shares
    weight = torch.randn(out, size, generator=generator, dtype=dtype) * mask
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    return weight, mask, offsets, mask.nonzero()[:, 1].int()


@contextmanager
def route(is_dense):
    with pytest.MonkeyPatch.context() as patch:
        for rule in ("is_dense_faster", "is_plain_dense"):
            patch.setattr(products, rule, lambda *_: is_dense)
        yield


@given(
    out=st.integers(1, 150),
    size=st.integers(1, 70),
    batch=st.sampled_from([(), (0,), (1,), (5,), (17,), (2, 32), (150,)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("linear", [sparse_linear, plain_linear])
def test_outputs_and_gradients_equal_the_dense_ones(linear, is_dense, out, size, batch, dtype):
    with route(is_dense):
        assert_equals_dense(linear, out, size, batch, dtype)


def test_long_lists_give_the_same_in_several_passes():
    with route(is_dense=False):
        assert_equals_dense(sparse_linear, 70, 300, (70,), torch.float32)


def assert_equals_dense(linear, out, size, batch, dtype):
    generator = torch.Generator().manual_seed(out * size)
    weight, mask, offsets, sources = ragged(out, size, generator, dtype)
    rows = torch.randn(*batch, size, generator=generator, dtype=dtype)
    scale, bias = torch.randn(2, out, generator=generator, dtype=dtype)
    leaves = [tensor.requires_grad_() for tensor in (rows, weight, scale, bias)]
    expected = rows @ weight.T * scale + bias
    output = linear(rows, offsets, sources, weight[mask], scale, bias)
    torch.testing.assert_close(output, expected, **CLOSE)
    with torch.no_grad():
        assert torch.equal(linear(rows, offsets, sources, weight[mask], scale, bias), output)
    if mask.any():
        errors = torch.randn(expected.shape, generator=generator, dtype=dtype)
        expected_gradients = torch.autograd.grad(expected, leaves, errors)
        expected_gradients[1].mul_(mask)
        gradients = torch.autograd.grad(output, leaves, errors)
        torch.testing.assert_close(gradients, expected_gradients, **CLOSE)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("linear", [sparse_linear, plain_linear, products._linear_other_devices])
def test_int16_sources_are_unsigned(linear, batch):
    sources = torch.tensor([3, 39_999, 65_535])
    rows = torch.arange(2.0**16).repeat(batch, 1).requires_grad_()
    weights = torch.ones(3, requires_grad=True)
    output = linear(rows, torch.arange(4), sources.short(), weights, None, None)
    assert output.tolist() == [sources.tolist()] * batch
    output.sum().backward()
    assert torch.equal(rows.grad[0].nonzero()[:, 0], sources)
    assert torch.equal(weights.grad, batch * sources.float())


def test_results_do_not_depend_on_the_number_of_threads(generator):
    weight, mask, offsets, sources = ragged(300, 200, generator)
    rows = torch.randn(130, 200, generator=generator, requires_grad=True)
    kept = weight[mask].requires_grad_()
    results = []
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            output = sparse_linear(rows, offsets, sources, kept)
            one_row = sparse_linear(rows[:3], offsets, sources, kept)
            results.append([output, one_row, *torch.autograd.grad(output, (rows, kept), output)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("shape", "connections", "rows", "expected"),
    [
        ((3072, 768), 3072 * 768, 512, True),
        ((3072, 768), 3072 * 768, 1, False),
        ((3072, 768), 3072 * 77, 10**6, False),
        ((10, 512), 4000, 128, False),
    ],
)
def test_only_a_dense_layer_with_many_rows_takes_the_dense_product(
    shape, connections, rows, expected
):
    assert products.is_dense_faster(shape, connections, rows, rows) == expected


def test_a_huge_sparse_layer_is_never_made_dense():
    size = 10**6
    sources = torch.randperm(size)[:1000]
    offsets = torch.arange(size + 1).clamp(max=1000)
    rows = torch.randn(2, size, requires_grad=True)
    for linear in (sparse_linear, plain_linear):
        output = linear(rows, offsets, sources, torch.ones(1000), None, None)
        assert torch.equal(output[:, :1000], rows[:, sources])
    assert not products.is_dense_faster((size, size), size, 1, 10**9)


def test_repeated_connections_add_up_and_codes_stay_exact_on_both_routes():
    layer = torch.tensor([0, 3]), torch.tensor([1, 0, 1]).int(), torch.tensor([3, -7, 4]).char()
    scale, bias = torch.tensor([[0.1], [0.3]])
    rows = torch.arange(18.0).view(9, 2)
    for is_dense in (False, True):
        for linear in (sparse_linear, plain_linear):
            with route(is_dense), torch.autocast("cpu", torch.bfloat16):
                output = linear(rows, *layer, scale, bias)
            assert torch.equal(output, (7 * scale + bias).expand(9, 1))


def test_second_derivatives_and_batched_gradients(generator):
    weight, mask, offsets, sources = ragged(4, 5, generator, torch.float64)
    rows = torch.randn(3, 5, generator=generator).double()
    scale, bias = torch.randn(2, 4, generator=generator).double()
    leaves = [tensor.requires_grad_() for tensor in (rows, weight[mask], scale, bias)]

    def linear(rows, *parameters):
        return sparse_linear(rows, offsets, sources, *parameters)

    assert torch.autograd.gradcheck(linear, leaves, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(linear, leaves)


@pytest.mark.parametrize(
    ("offsets", "sources"),
    [
        ([0, 1, 2], [0, 3]),
        ([0, 1, 3], [0, 1]),
        ([0, 3, 2], [0, 1]),
        ([0, -1, 2], [0, 1]),
        ([1, 1, 2], [0, 1]),
        ([0, 1, 2], [0, -1]),
    ],
)
@pytest.mark.parametrize("is_dense", [False, True])
def test_connections_that_point_outside_are_refused(offsets, sources, is_dense):
    connections = torch.tensor(offsets), torch.tensor(sources).int()
    with pytest.raises(ValueError, match="do not fit"):
        TiledMatrix(*connections, 3)
    for batch in (1, 9):
        layer = torch.ones(batch, 3), *connections, torch.ones(2), None
        with route(is_dense), pytest.raises(ValueError, match="do not fit"):
            torch.ops.hamtorch.sparse_linear(*layer, None)
    for needs in [(True, False), (False, True)]:
        with route(is_dense), pytest.raises(ValueError, match="do not fit"):
            torch.ops.hamtorch.sparse_linear_backward(torch.ones(9, 2), *layer, *needs, False)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("gradient", torch.ones(9, 1)),
        ("gradient", torch.ones(9, 2).double()),
        ("input", torch.ones(9, 3).half()),
        ("offsets", torch.tensor([], dtype=torch.long)),
        ("offsets", torch.tensor([0.0, 1, 2])),
        ("sources", torch.ones(2)),
        ("weights", torch.ones(1)),
        ("scale", torch.ones(1)),
        ("bias", torch.ones(3)),
    ],
)
def test_tensors_that_do_not_fit_are_refused(name, wrong):
    arguments = {
        "gradient": torch.ones(9, 2),
        "input": torch.ones(9, 3),
        "offsets": torch.arange(3),
        "sources": torch.arange(2).int(),
        "weights": torch.ones(2),
        "scale": torch.ones(2),
        "bias": torch.ones(2),
    }
    gradient, *layer, bias = (arguments | {name: wrong}).values()
    if name != "gradient":
        with pytest.raises(ValueError, match=name):
            torch.ops.hamtorch.sparse_linear(*layer, bias)
    if name != "bias":
        with pytest.raises(ValueError, match=name):
            torch.ops.hamtorch.sparse_linear_backward(gradient, *layer, True, True, True)


@pytest.mark.parametrize(
    ("matrix_type", "density"), [(TiledMatrix, 0.5), (PlainMatrix, 0.5), (PlainMatrix, 0.05)]
)
def test_products_on_tiles_equal_the_dense_ones(matrix_type, density, generator):
    weight, mask, offsets, sources = ragged(50, 70, generator, density=density)
    inputs = torch.randn(3, 70, 64, generator=generator)
    errors = torch.randn(3, 50, 64, generator=generator)
    matrix = matrix_type(offsets, sources, 70)
    with torch.autocast("cpu", torch.bfloat16):
        sums = matrix.product(weight[mask], inputs)
        input_gradient = matrix.transposed_product(weight[mask], errors)
        weight_gradient = matrix.weight_gradient(inputs, errors)
    torch.testing.assert_close(sums, weight @ inputs, **CLOSE)
    torch.testing.assert_close(input_gradient, weight.T @ errors, **CLOSE)
    torch.testing.assert_close(weight_gradient, (errors @ inputs.mT).sum(0)[mask], **CLOSE)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            self.elements = max(self.elements, tensor.numel())
        return result


@pytest.mark.parametrize("density", [0, 0.05, 0.5])
@pytest.mark.parametrize("batch", [(), (0,), (4, 50)])
def test_other_devices_get_the_same_without_a_gather_for_each_row(density, batch, generator):
    weight, mask, offsets, sources = ragged(150, 200, generator, density=density)
    rows = torch.randn(*batch, 200, generator=generator)
    errors = torch.randn(*batch, 150, generator=generator)
    scale, bias = torch.randn(2, 150, generator=generator)
    layer = rows, offsets, sources, weight[mask], scale
    with LargestTensor() as largest:
        output = products._linear_other_devices(*layer, bias)
        gradients = products._linear_backward_other_devices(errors, *layer, True, True, True)
    assert largest.elements <= max(rows.numel(), 16 * len(sources), 201)
    torch.testing.assert_close(output, rows @ weight.T * scale + bias, **CLOSE)
    expected = torch.ops.hamtorch.sparse_linear_backward(errors, *layer, True, True, True)
    torch.testing.assert_close(gradients, expected, **CLOSE)
    assert all(tensor.is_contiguous() for tensor in (output, *gradients))

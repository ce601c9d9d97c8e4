import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from hamtorch.sparse import convolution
from hamtorch.sparse.convolution import plain_conv2d, sparse_conv2d

CLOSE = {"atol": 1e-3, "rtol": 1e-4}
SAME = (3, 3), (1, 1), (1, 1), (1, 1)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def random_layer(out, channels, kernel_size, dtype=torch.float32, density=0.3):
    mask = torch.rand(out, channels * kernel_size[0] * kernel_size[1]) < density
    offsets = functional.pad(mask.sum(1).cumsum(0), (1, 0))
    weights = torch.randn(int(mask.sum()), dtype=dtype)
    return mask, offsets, mask.nonzero()[:, 1].int(), weights, *torch.randn(2, out, dtype=dtype)


def assert_equals_conv2d(conv2d, images, out, window, density=0.3):
    channels = images.shape[1]
    mask, offsets, sources, *values = random_layer(out, channels, window[0], images.dtype, density)
    images, weights, scale, bias = leaves = [leaf.requires_grad_() for leaf in (images, *values)]
    matrix = torch.zeros_like(mask, dtype=images.dtype).masked_scatter(mask, weights)
    weight = (matrix * scale.unsqueeze(1)).view(out, channels, *window[0])
    expected = functional.conv2d(images, weight, bias, *window[1:])
    output = conv2d(images, offsets, sources, weights, scale, bias, *window)
    torch.testing.assert_close(output, expected, **CLOSE)
    if images.is_contiguous() != images.movedim(1, 3).is_contiguous():
        assert (output if images.is_contiguous() else output.movedim(1, 3)).is_contiguous()
    output.mul_(1)
    errors = torch.randn_like(expected) / 10
    gradients = [torch.autograd.grad(result, leaves, errors) for result in (output, expected)]
    torch.testing.assert_close(*gradients, **CLOSE)


@pytest.fixture
def kernels_only(monkeypatch):
    monkeypatch.setattr(convolution, "is_dense_faster", lambda *_: False)


@given(
    batch=st.sampled_from([0, 1, 3, 8, 13, 16]),
    channels=pairs(1, 11),
    size=pairs(1, 20),
    window=st.tuples(pairs(1, 5), pairs(1, 4), pairs(0, 5), pairs(1, 3)),
    is_channels_last=st.booleans(),
)
@pytest.mark.parametrize("route", ["sparse", "dense", "plain", "plain, unfolded"])
def test_outputs_and_gradients_equal_those_of_conv2d(
    route, batch, channels, size, window, is_channels_last
):
    for length, kernel_size, _, padding, dilation in zip(size, *window, strict=True):
        assume(dilation * (kernel_size - 1) < length + 2 * padding)
    images = torch.randn(batch, channels[0], *size)
    if is_channels_last:
        images = images.to(memory_format=torch.channels_last)
    with pytest.MonkeyPatch.context() as patch:
        # oneDNN can crash on channels-last images whose padding is wider than the window.
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        patch.setattr(convolution, "is_dense_faster", lambda *_: route == "dense")
        patch.setattr(convolution, "is_plain_dense", lambda *_: route == "plain")
        conv2d = plain_conv2d if route.startswith("plain") else sparse_conv2d
        assert_equals_conv2d(conv2d, images, channels[1], window)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_large_images_give_the_same_in_bands_and_passes(stride, memory_format):
    images = torch.randn(15, 43, 45, 31).to(memory_format=memory_format)
    window = (3, 3), (stride, stride), (1, 1), (1, 1)
    assert_equals_conv2d(sparse_conv2d, images, 12, window, density=0.5)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("batch", [1, 150])
def test_results_do_not_depend_on_the_number_of_threads(batch):
    _, offsets, sources, weights, scale, bias = random_layer(30, 20, (3, 3))
    images = torch.randn(batch, 20, 19, 19)
    leaves = [leaf.requires_grad_() for leaf in (images, weights, bias)]
    results = []
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            output = sparse_conv2d(images, offsets, sources, weights, scale, bias, *SAME)
            results.append([output, *torch.autograd.grad(output, leaves, output)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


@pytest.mark.usefixtures("kernels_only")
def test_second_derivatives_and_batched_gradients():
    _, offsets, sources, *values = random_layer(2, 2, (2, 2), torch.float64, density=0.6)
    leaves = [
        leaf.requires_grad_() for leaf in (torch.randn(7, 3, 3, 2).double().movedim(3, 1), *values)
    ]

    def conv2d(images, *parameters):
        return sparse_conv2d(images, offsets, sources, *parameters, (2, 2), (2, 1), (1, 0), (1, 1))

    assert torch.autograd.gradcheck(
        conv2d, leaves, check_batched_grad=True, check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(conv2d, leaves, fast_mode=True)


def test_vmap_takes_channels_last_images():
    _, *layer = random_layer(4, 3, (3, 3))
    images = torch.randn(2, 2, 5, 5, 3).movedim(4, 2)
    output = torch.vmap(lambda batch: sparse_conv2d(batch, *layer, *SAME))(images)
    torch.testing.assert_close(output[1], sparse_conv2d(images[1], *layer, *SAME))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_dtypes_are_those_of_the_linear_layer(dtype):
    images = torch.arange(24).view(2, 3, 2, 2).to(dtype)
    layer = torch.tensor([0, 2]), torch.tensor([4, 22]).int(), torch.tensor([2, -1]).char()
    with torch.autocast("cpu", torch.float16):
        output = sparse_conv2d(images, *layer, None, None, *SAME)
    expected = 2 * images[:, :1].float() - images[:, 2:].float()
    torch.testing.assert_close(
        output, expected.to(dtype if dtype.is_floating_point else expected.dtype)
    )


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("offsets", "sources"), [([0, 1, 2], [0, 18]), ([0, 1, 2], [0, -1]), ([0, 3, 2], [0, 1])]
)
def test_connections_that_point_outside_are_refused(offsets, sources, is_dense, monkeypatch):
    monkeypatch.setattr(convolution, "is_dense_faster", lambda *_: is_dense)
    images = torch.ones(1, 2, 4, 4)
    layer = images, torch.tensor(offsets), torch.tensor(sources).int(), torch.ones(2), None
    with pytest.raises(ValueError, match="do not fit"):
        torch.ops.hamtorch.sparse_conv2d(*layer, None, *SAME)
    for needs in [(True, False, False), (False, True, False)]:
        with pytest.raises(ValueError, match="do not fit"):
            torch.ops.hamtorch.sparse_conv2d_backward(images, *layer, *needs, *SAME)


@pytest.mark.parametrize(
    ("shape", "window", "message"),
    [
        ((2, 4, 4), SAME, "input must"),
        ((1, 2, 0, 4), SAME, "input must"),
        ((1, 2, 4, 4), ((3, 3), (0, 1), (1, 1), (1, 1)), "positive"),
        ((1, 2, 4, 4), ((3, 3), (1, 1), (1, -1), (1, 1)), "at least 0"),
        ((1, 2, 4, 4), ((3, 3), (1, 1), (1, 1), (1, 3)), "does not fit"),
        ((1, 2, 4, 4), ((3,), (1, 1), (1, 1), (1, 1)), "pairs"),
    ],
)
def test_windows_that_do_not_fit_are_refused(shape, window, message):
    layer = torch.arange(3), torch.arange(2).int(), torch.ones(2), None, None
    with pytest.raises(ValueError, match=message):
        sparse_conv2d(torch.ones(shape), *layer, *window)

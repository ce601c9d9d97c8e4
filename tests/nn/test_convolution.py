import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hamtorch as ham
from hamtorch.sparse.sampling import random_entries, random_sources


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "circular"])
@pytest.mark.parametrize(
    "window",
    [(3, 1, 1, 1), ((2, 4), 1, "same", (3, 1)), (3, (2, 3), "valid", 2), (1, 2, (0, 2), 1)],
)
def test_it_is_torchs_convolution_of_the_kept_weights(window, padding_mode):
    conv = ham.CompactConv2d(5, 7, *window, fan_in=2, padding_mode=padding_mode)
    dense = nn.Conv2d(5, 7, *window, padding_mode=padding_mode).requires_grad_(False)
    entries = torch.arange(7).repeat_interleave(2), conv.sources.long()
    dense.weight.zero_().flatten(1)[entries] = conv.weights.detach()
    dense.bias.copy_(conv.bias.detach())
    images = torch.randn(3, 5, 9, 8, requires_grad=True)
    output, expected = conv(images), dense.requires_grad_()(images)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(conv(images[0]), expected[0])
    gradients = torch.autograd.grad(output, (images, conv.weights), expected)
    of_images, of_weight = torch.autograd.grad(expected, (images, dense.weight), expected)
    torch.testing.assert_close(
        gradients, (of_images, of_weight.flatten(1)[entries]), atol=1e-4, rtol=1e-4
    )


def test_it_is_pruned_and_rounded_as_a_layer_is():
    conv, images = ham.CompactConv2d(4, 6, 3, stride=2, fan_in=20), torch.randn(2, 4, 7, 7)
    small = conv.prune(fan_in=5, optimizer=[]).compact(bits=8)
    assert small.connections == 30 and small.bits == 8 and not list(small.parameters())
    torch.testing.assert_close(small(images), conv(images), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ham.CompactConv2d(2, 2, 3, fan_in=19), "fan_in .* from 1 to 18"),
        (lambda: ham.CompactConv2d(2, 2, (3, 3, 3)), "kernel_size"),
        (lambda: ham.CompactConv2d(2, 2, 3, 2, "same"), "stride of 1"),
        (lambda: ham.CompactConv2d(2, 2, 3)(torch.ones(1, 3, 5, 5)), r"\(N, 2, H, W\)"),
        (lambda: ham.CompactLayer(10**9, 10**7, fan_in=10**6, device="meta"), "GB"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@given(st.integers(2, 30), st.floats(0, 1), st.booleans())
def test_random_wiring_is_distinct_and_leaves_the_meta_device(size, share, is_meta):
    fan_in = 1 + int(share * (size - 2))
    layer = ham.CompactLayer(size, fan_in=fan_in, device="meta" if is_meta else None)
    weight = (layer.to_empty(device="cpu") if is_meta else layer).linear_weight()
    assert (weight.count_nonzero(1) == fan_in).all() and not weight.diagonal().any()
    assert weight.abs().max() <= fan_in**-0.5


@pytest.mark.parametrize("count", [1, 3, 9])
def test_every_input_and_every_entry_is_drawn_equally_often(count, generator):
    sources = random_sources(torch.full((5000,), count), 10, generator)
    counts, columns = random_entries((5000, 10), 5000 * count, generator)
    shares = sources.bincount() / 5000, columns.bincount() / 5000, counts.view(10, -1).sum(1) / 5000
    torch.testing.assert_close(
        torch.stack(shares), torch.full((3, 10), count / 10), atol=0.04, rtol=0
    )

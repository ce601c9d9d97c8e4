"""The sparse convolution y = scale × (W ∗ x) + bias."""

import torch
from torch import Tensor
from torch.nn import functional

from hamtorch.sparse.dispatch import cast
from hamtorch.sparse.products import dense_matrix, layer_dtypes

Pair = tuple[int, int]


def sparse_conv2d(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
) -> Tensor:
    """A 2-D convolution whose weights are a sparse matrix, with the dtypes of `sparse_linear`.

    Args:
        input: (N, C, H, W).
        offsets: (out + 1,), int64. Channel i owns the connections offsets[i] to offsets[i + 1].
        sources: (connections,), indices into `nn.Conv2d`'s `weight.flatten(1)`.
        weights: (connections,), floating-point or integer.
        scale: (out,), or None for 1.
        bias: (out,), or None for 0.
        kernel_size: The height and width of a window.
        stride: The steps between windows.
        padding: The zeros on both sides of each axis.
        dilation: The steps within a window.

    Returns:
        (N, out, H_out, W_out).
    """
    sum_dtype, out_dtype = layer_dtypes(input, bias)
    window = input.shape[1], *kernel_size
    weight = dense_matrix(offsets, sources, weights.to(sum_dtype), torch.Size(window).numel())
    if scale is not None:
        weight = weight * scale.to(sum_dtype).unsqueeze(1)
    bias = None if bias is None else bias.to(sum_dtype)
    with torch.autocast("cpu", enabled=False):
        output = functional.conv2d(
            cast(input, sum_dtype), weight.unflatten(1, window), bias, stride, padding, dilation
        )
    return cast(output, out_dtype)

"""The sparse convolution y = scale × conv2d(x, W) + bias and its gradients, as operators.

W is a list of connections as in `products`, whose sources count through (channel, ky, kx).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import as_array, cast, define_operator, without_autocast
from hamtorch.sparse.products import (
    Gradients,
    check_gradient,
    check_layer,
    connection_arrays,
    dense_matrix,
    empty_gradients,
    gather_weights,
    is_dense_faster,
    is_plain_dense,
    layer_dtypes,
    layer_gradients,
    neuron_array,
    plain_layer_gradients,
    save_layer,
    scatter_weights,
    sparse_linear,
    sum_by_neuron,
)

Pair = tuple[int, int]
# The kernel size, stride, padding and dilation. The dispatcher passes each pair as a list.
Window = tuple[Sequence[int], ...]

# The weight gradient is the sum of at most this many parts, which threads can compute apart.
_MAX_PARTIAL_SUMS = 16
# A register's worth of outputs, to estimate whether the work repays waking the threads.
_LANES_PER_OPERATION = 8
_WINDOW_SCHEMA = "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation"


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
        (N, out, H_out, W_out), which is channels-last if `input` is.

    Raises:
        ValueError: If the tensors do not fit one another, or the window does not fit the input.
    """
    sum_dtype, out_dtype = layer_dtypes(input, bias)
    window = kernel_size, stride, padding, dilation
    output = _sparse_conv2d(cast(input, sum_dtype), offsets, sources, weights, scale, bias, *window)
    return cast(output, out_dtype)


def plain_conv2d(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *window: Sequence[int],
) -> Tensor:
    """The definition of `torch.ops.hamtorch.sparse_conv2d`, which also runs off the CPU."""
    # Under `torch.jit.trace` sizes are tensors, and comparing those warns.
    if not torch.jit.is_tracing():
        _check_conv2d(input, offsets, sources, weights, scale, bias, window)
    shape = _matrix_shape(input, offsets, window)
    if is_plain_dense(shape, sources.shape[0]):
        matrix = dense_matrix(offsets, sources, cast(weights, input.dtype), shape[1])
        return _dense_conv2d(input, matrix, scale, bias, window)
    kernel_size, stride, padding, dilation = map(tuple, window)
    rows = functional.unfold(input, kernel_size, dilation, padding, stride).mT
    output = sparse_linear(rows, offsets, sources, weights, scale, bias)
    output = cast(output, input.dtype).mT.unflatten(2, _output_size(input, window))
    return _in_format_of(input, output)


def _conv2d_cpu(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *window: Sequence[int],
) -> Tensor:
    output_shape = _check_conv2d(input, offsets, sources, weights, scale, bias, window)
    shape = _matrix_shape(input, offsets, window)
    layout = _layout(input, output_shape, window, transposed=False)
    weights = cast(weights, input.dtype)
    if _takes_dense_product(layout, output_shape, shape, sources):
        matrix = scatter_weights(offsets, sources, weights, shape[1])
        return _dense_conv2d(input, matrix, scale, bias, window)
    output = _new_images(input, output_shape)
    kernels.convolution.convolve(
        _work(output_shape, sources),
        _as_images(input),
        layout,
        *_shifted_connections(offsets, sources, input, layout),
        as_array(weights),
        neuron_array(scale, 1, shape[0], input),
        neuron_array(bias, 0, shape[0], input),
        _as_images(output),
    )
    return output


def _conv2d_fake(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *window: Sequence[int],
) -> Tensor:
    return _new_images(input, _check_conv2d(input, offsets, sources, weights, scale, bias, window))


def _conv2d_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return layer_gradients(ctx, gradient, _sparse_conv2d, _sparse_conv2d_backward, 1)


_sparse_conv2d = define_operator(
    "sparse_conv2d(Tensor input, Tensor offsets, Tensor sources, Tensor weights, Tensor? scale, "
    f"Tensor? bias, {_WINDOW_SCHEMA}) -> Tensor",
    plain=plain_conv2d,
    cpu=_conv2d_cpu,
    fake=_conv2d_fake,
    setup_context=save_layer,
    backward=_conv2d_backward,
)


def _plain_conv2d_backward(gradient: Tensor, input: Tensor, *arguments: Any) -> Gradients:
    gradients = plain_layer_gradients(plain_conv2d, gradient, input, *arguments)
    if gradients[0].ndim < input.ndim:
        return gradients
    return _in_format_of(input, gradients[0]), *gradients[1:]


def _conv2d_backward_cpu(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool,
    *window: Sequence[int],
) -> Gradients:
    needs = needs_input, needs_weights, needs_bias
    input_gradient, weight_gradient, bias_gradient = _conv2d_backward_fake(
        gradient, input, offsets, sources, weights, scale, *needs, *window
    )
    shape = _matrix_shape(input, offsets, window)
    layout = _layout(input, gradient.shape, window, transposed=False)
    weights = cast(weights, input.dtype)
    factors = neuron_array(scale, 1, shape[0], input)
    gradient = _in_format_of(gradient, gradient)
    if needs_bias:
        bias_gradient = sum_by_neuron(gradient, 1)
    if _takes_dense_product(layout, gradient.shape, shape, sources):
        matrix = scatter_weights(offsets, sources, weights, shape[1])
        weight = _as_conv_weight(matrix, scale, input, window)
        wanted = needs_input, needs_weights, False
        dense_gradients = torch.ops.aten.convolution_backward(
            gradient, input, weight, None, *window[1:], False, (0, 0), 1, wanted
        )
        if needs_input:
            input_gradient = _in_format_of(input, dense_gradients[0])
        if needs_weights:
            matrix = dense_gradients[1].flatten(1) * torch.from_numpy(factors).unsqueeze(1)
            weight_gradient = gather_weights(offsets, sources, matrix)
        return input_gradient, weight_gradient, bias_gradient
    if needs_input:
        _fill_input_gradient(gradient, offsets, sources, weights, factors, window, input_gradient)
    if needs_weights:
        sums = np.zeros((min(layout.patches, _MAX_PARTIAL_SUMS), len(sources)), factors.dtype)
        connections = _shifted_connections(offsets, sources, input, layout)
        images = _as_images(gradient), _as_images(input)
        work = _work(gradient.shape, sources)
        kernels.convolution.weight_gradient(work, *images, layout, *connections, sums)
        scales = factors.repeat(np.diff(connections[0]))
        np.multiply(sums.sum(0), scales, out=weight_gradient.numpy())
    return input_gradient, weight_gradient, bias_gradient


def _conv2d_backward_fake(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool,
    *window: Sequence[int],
) -> Gradients:
    output_shape = _check_conv2d(input, offsets, sources, weights, scale, None, window)
    check_gradient(gradient, output_shape, input.dtype)
    empty, weight_gradient, bias_gradient = empty_gradients(
        input, offsets, weights, False, needs_weights, needs_bias
    )
    return _new_images(input, input.shape) if needs_input else empty, weight_gradient, bias_gradient


_sparse_conv2d_backward = define_operator(
    "sparse_conv2d_backward(Tensor gradient, Tensor input, Tensor offsets, Tensor sources, "
    "Tensor weights, Tensor? scale, bool needs_input, bool needs_weights, bool needs_bias, "
    f"{_WINDOW_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    plain=_plain_conv2d_backward,
    cpu=_conv2d_backward_cpu,
    fake=_conv2d_backward_fake,
)


def _fill_input_gradient(
    gradient: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: np.ndarray,
    window: Window,
    out: Tensor,
) -> None:
    """Convolve `gradient` with the transposed list, which is quicker than scattering through W."""
    layout = _layout(out, gradient.shape, window, transposed=True)
    planes = out.shape[1] * layout.written.planes
    new_offsets = np.zeros(planes + 2, np.int64)
    shifts = np.empty(len(sources), np.int64)
    values = np.empty(len(sources), scale.dtype)
    kernels.convolution.transpose_connections(
        *connection_arrays(offsets, sources),
        as_array(weights),
        scale,
        layout,
        new_offsets,
        shifts,
        values,
    )
    kernels.convolution.convolve(
        _work(gradient.shape, sources),
        _as_images(gradient),
        layout,
        new_offsets,
        shifts,
        values,
        np.ones(planes, scale.dtype),
        np.zeros(planes, scale.dtype),
        _as_images(out),
    )


def _dense_conv2d(
    input: Tensor, matrix: Tensor, scale: Tensor | None, bias: Tensor | None, window: Window
) -> Tensor:
    weight = _as_conv_weight(matrix, scale, input, window)
    bias = None if bias is None else cast(bias, input.dtype)
    _, stride, padding, dilation = window
    with without_autocast(input.device):
        output = functional.conv2d(input, weight, bias, stride, padding, dilation)
    return _in_format_of(input, output)


def _as_conv_weight(matrix: Tensor, scale: Tensor | None, input: Tensor, window: Window) -> Tensor:
    """scale × `matrix`, in the shape of `nn.Conv2d`'s weight."""
    if scale is not None:
        matrix = matrix * cast(scale, matrix.dtype).unsqueeze(1)
    return matrix.view(matrix.shape[0], input.shape[1], *window[0])


def _check_conv2d(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    window: Window,
) -> tuple[int, ...]:
    """Check shapes, dtypes and the window, and give the shape of the output."""
    if input.ndim != 4 or any(size == 0 for size in input.shape[1:]):
        raise ValueError(
            f"input must have shape (N, C, H, W), where only N may be 0; got {tuple(input.shape)}"
        )
    channels = check_layer(input, offsets, sources, weights, scale, bias)
    if any(len(pair) != 2 for pair in window):
        raise ValueError("kernel_size, stride, padding and dilation must be pairs")
    kernel_size, stride, padding, dilation = window
    if min(*kernel_size, *stride, *dilation) < 1 or min(padding) < 0:
        raise ValueError(
            "kernel_size, stride and dilation must be positive, and padding at least 0"
        )
    height, width = _output_size(input, window)
    if height < 1 or width < 1:
        raise ValueError(
            f"a kernel of size {tuple(kernel_size)} and dilation {tuple(dilation)} does not fit "
            f"an input of size {tuple(input.shape[2:])} with padding {tuple(padding)}"
        )
    return input.shape[0], channels, height, width


def _output_size(input: Tensor, window: Window) -> list[int]:
    return [
        (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
        for size, kernel_size, stride, padding, dilation in zip(
            input.shape[2:], *window, strict=True
        )
    ]


def _matrix_shape(input: Tensor, offsets: Tensor, window: Window) -> Pair:
    height, width = window[0]
    return offsets.shape[0] - 1, input.shape[1] * height * width


def _layout(input: Tensor, output_shape: Sequence[int], window: Window, transposed: bool) -> Any:
    pairs = tuple(map(tuple, window))
    return kernels.planes.plan_layout(
        input.shape, tuple(output_shape), pairs, input.itemsize, transposed
    )


def _takes_dense_product(
    layout: Any, output_shape: Sequence[int], shape: Pair, sources: Tensor
) -> bool:
    batch, _, height, width = output_shape
    return is_dense_faster(shape, len(sources), batch * height * width, layout.tiled_rows)


def _shifted_connections(
    offsets: Tensor, sources: Tensor, input: Tensor, layout: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The checked offsets, and where in the planes of `layout` each connection reads."""
    connections = connection_arrays(offsets, sources)
    shifts = np.empty(len(sources), np.int64)
    kernels.convolution.find_shifts(*connections, input.shape[1], layout, shifts)
    return connections[0], shifts


def _work(output_shape: Sequence[int], sources: Tensor) -> int:
    batch, channels, height, width = output_shape
    return batch * height * width * (channels + len(sources) // _LANES_PER_OPERATION)


def _memory_format(images: Tensor) -> torch.memory_format:
    # With one channel, both formats count as contiguous, and only the strides tell them apart.
    is_channels_last = images.stride(1) == 1 and images.stride(2) > 1
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _new_images(input: Tensor, shape: Sequence[int]) -> Tensor:
    """An uninitialised batch with the dtype and the memory format of `input`."""
    memory_format = _memory_format(input)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=memory_format)


def _in_format_of(input: Tensor, images: Tensor) -> Tensor:
    """`images`, contiguous in the memory format of `input`."""
    if _memory_format(input) == torch.contiguous_format:
        return images.contiguous()
    # `vmap` refuses `memory_format=`. A view would not do for an operator, as it forbids `relu_`.
    pixels = images.permute(0, 2, 3, 1)
    return images if pixels.is_contiguous() else pixels.contiguous().permute(0, 3, 1, 2).clone()


def _as_images(images: Tensor) -> Any:
    batch, channels, height, width = images.shape
    is_channels_last = _memory_format(images) == torch.channels_last
    values = as_array(images.permute(0, 2, 3, 1) if is_channels_last else images).reshape(-1)
    return kernels.planes.Images(values, batch, channels, height * width, is_channels_last)

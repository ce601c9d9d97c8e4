"""The sparse layer y = scale × (W x) + bias and its gradients, as operators and in plain torch.

W is in compressed sparse row (CSR) form: neuron i owns the connections offsets[i] to
offsets[i + 1], and each connection has a source and a weight.
"""

import math
import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import (
    KERNEL_DTYPES,
    as_array,
    can_call_kernel,
    cast,
    define_operator,
    without_autocast,
)
from hamtorch.sparse.kernels import TILE_BYTES

# Below this many rows, a tile's empty lanes cost more than going through the rows one by one.
_MIN_TILED_ROWS = 6
# A connection costs a tile about as much as this many scalar operations: one for each register.
_WORK_PER_TILE_ROW = 8
# The connections that `_gathered_product` gathers at once, which bounds its temporaries.
_GATHER_CHUNK = 2**16
# A kernel's product with W is made dense only if that takes at most this many entries for each
# connection. The copy is then within an order of magnitude of the layer's own size.
_MAX_DENSE_RATIO = 16
# A plain definition, whose gather is far slower than a kernel, allows the larger of these.
_MAX_PLAIN_DENSE_RATIO = 64
_MAX_PLAIN_DENSE_ENTRIES = 2**24
# What a connection costs for each row, in multiply-adds of a dense product.
_CONNECTION_COST = 2
# Filling a dense W costs as much as multiplying it by this many more rows.
_FILL_ROWS = 64
# A dense product repacks its input and its output, as if both sides of W were this much longer.
_PACKING_MARGIN = 32
_SOURCE_DTYPES = {torch.int16: np.uint16, torch.int32: np.uint32, torch.int64: np.uint64}

# Those of a layer's input, weights and bias.
Gradients = tuple[Tensor, Tensor, Tensor]


def sparse_linear(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A linear layer whose weights are a sparse matrix: y = scale × (W x) + bias.

    Sums are taken in at least float32, also under autocast. The result has the dtype of `input`,
    or that of `bias` for an integer input.

    Args:
        input: (*, in).
        offsets: (out + 1,), int64. Neuron i owns the connections offsets[i] to offsets[i + 1].
        sources: (connections,), the input that each reads. int16 is read as unsigned.
        weights: (connections,), floating-point or integer.
        scale: (out,); 1 by default.
        bias: (out,); 0 by default.

    Returns:
        (*, out).

    Raises:
        ValueError: If the tensors do not fit one another.
    """
    sum_dtype, out_dtype = layer_dtypes(input, bias)
    output = _sparse_linear(cast(input, sum_dtype), offsets, sources, weights, scale, bias)
    return cast(output, out_dtype)


def layer_dtypes(input: Tensor, bias: Tensor | None) -> tuple[torch.dtype, torch.dtype]:
    """The dtypes of a sparse layer's sums and of its output."""
    bias_dtype = torch.float32 if bias is None else bias.dtype
    out_dtype = input.dtype if input.is_floating_point() else bias_dtype
    sum_dtype = torch.float64 if torch.float64 in (out_dtype, bias_dtype) else torch.float32
    return sum_dtype, out_dtype


def widened_sources(sources: Tensor) -> Tensor:
    """`sources` in a dtype that can index. A state dict holds them as int16, read as unsigned."""
    return sources.int() % 2**16 if sources.dtype == torch.int16 else sources


def dense_matrix(offsets: Tensor, sources: Tensor, weights: Tensor, in_features: int) -> Tensor:
    """W as a matrix (out, in_features), by operations that autograd and ONNX can follow."""
    shape = offsets.shape[0] - 1, in_features
    targets = _targets(offsets, sources.shape[0])
    return _dense_matrix(shape, targets, widened_sources(sources).long(), weights)


def is_dense_faster(shape: tuple[int, int], connections: int, rows: int, tiled_rows: int) -> bool:
    """Whether the CPU should multiply `rows` by a dense W, rather than `tiled_rows` by the list.

    `tiled_rows` includes the padding that the kernels compute and drop.
    """
    entries = (shape[0] + _PACKING_MARGIN) * (shape[1] + _PACKING_MARGIN)
    is_faster = entries * (rows + _FILL_ROWS) < _CONNECTION_COST * connections * tiled_rows
    return is_faster and _is_dense_enough(shape, connections)


def is_plain_dense(shape: tuple[int, int], connections: int) -> bool:
    """Whether a plain definition may hold W as a matrix."""
    entries = shape[0] * shape[1]
    if torch.jit.is_tracing():
        # Sizes are tensors there, and comparing those warns.
        entries, connections = operator.index(entries), operator.index(connections)
    return entries <= max(_MAX_PLAIN_DENSE_ENTRIES, _MAX_PLAIN_DENSE_RATIO * connections)


def scatter_weights(offsets: Tensor, sources: Tensor, weights: Tensor, in_features: int) -> Tensor:
    """`dense_matrix` by a kernel, for float32 or float64 `weights`. It records no gradient."""
    matrix = weights.new_empty(len(offsets) - 1, in_features)
    connections = connection_arrays(offsets, sources)
    kernels.tiles.scatter_weights(matrix.numel(), *connections, as_array(weights), matrix.numpy())
    return matrix


def gather_weights(offsets: Tensor, sources: Tensor, matrix: Tensor) -> Tensor:
    """Each connection's entry of `matrix` (out, in): the gradient of `scatter_weights`."""
    entries = matrix.new_empty(sources.shape)
    connections = connection_arrays(offsets, sources)
    kernels.tiles.gather_weights(matrix.numel(), *connections, as_array(matrix), entries.numpy())
    return entries


def plain_linear(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The definition of `torch.ops.hamtorch.sparse_linear`.

    Every tracer and transform can follow this, and it can be differentiated any number of times.
    """
    shape = offsets.shape[0] - 1, input.shape[-1]
    if not is_plain_dense(shape, sources.shape[0]):
        return _scale_and_shift(_gathered_product(input, offsets, sources, weights), scale, bias)
    matrix = dense_matrix(offsets, sources, weights.to(input.dtype), shape[1])
    # A runtime folds the scale into a constant W, but sums of integer codes must stay exact.
    if scale is None or not weights.is_floating_point():
        return _scale_and_shift(_matmul(input, matrix.T), scale, bias)
    return _scale_and_shift(_matmul(input, matrix.T * scale.to(input.dtype)), None, bias)


def _gathered_product(input: Tensor, offsets: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """W x without a dense W: (*, in) gives (*, out)."""
    sources = widened_sources(sources).long()
    connections = sources.shape[0]
    targets = _targets(offsets, connections)
    sums = input.new_zeros(*input.shape[:-1], offsets.shape[0] - 1)
    for first in range(0, connections, _GATHER_CHUNK):
        chunk = slice(first, min(first + _GATHER_CHUNK, connections))
        terms = input.index_select(-1, sources[chunk]) * weights[chunk].to(input.dtype)
        sums = sums.scatter_add(-1, targets[chunk].expand_as(terms), terms)
    return sums


def _linear_cpu(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    neurons = check_layer(input, offsets, sources, weights, scale, bias)
    rows = _as_rows(input)
    if _takes_dense_product(rows, neurons, sources):
        matrix = scatter_weights(offsets, sources, cast(weights, input.dtype), rows.shape[1])
        output = _matmul(input, matrix.T).contiguous()
        # The scale stays out of W, so that sums of integers are as exact as the kernels'.
        if scale is not None:
            output.mul_(cast(scale, input.dtype))
        return output if bias is None else output.add_(cast(bias, input.dtype))
    output = input.new_empty((*input.shape[:-1], neurons))
    if len(rows) < _MIN_TILED_ROWS:
        kernel = kernels.tiles.linear_by_rows
        work = len(rows) * sources.shape[0]
    else:
        kernel = kernels.tiles.linear
        work = _tiled_work(rows, neurons, sources)
    kernel(
        work,
        rows,
        *connection_arrays(offsets, sources),
        _weight_array(weights, input.dtype),
        neuron_array(scale, 1, neurons, input),
        neuron_array(bias, 0, neurons, input),
        _as_rows(output),
    )
    return output


def _linear_other_devices(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    neurons = check_layer(input, offsets, sources, weights, scale, bias)
    matrix = PlainMatrix(offsets, sources, input.shape[-1])
    sums = matrix.product(weights, _as_one_tile(input))
    return _scale_and_shift(_from_one_tile(sums, (*input.shape[:-1], neurons)), scale, bias)


def _linear_fake(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    neurons = check_layer(input, offsets, sources, weights, scale, bias)
    return input.new_empty((*input.shape[:-1], neurons))


def save_layer(ctx: Any, inputs: tuple, output: Tensor) -> None:
    """`setup_context` for an operator on (input, offsets, sources, weights, scale, bias, ...)."""
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[6:]


def layer_gradients(
    ctx: Any, gradient: Tensor, forward: Callable, backward: Callable, neuron_dim: int
) -> tuple[Tensor | None, ...]:
    """The gradients of such an operator, whose output has its neurons along `neuron_dim`."""
    input, offsets, sources, weights, scale = ctx.saved_tensors
    needs_input, _, _, needs_weights, needs_scale, needs_bias = ctx.needs_input_grad[:6]
    needs = needs_input, needs_weights, needs_bias
    input_gradient, weight_gradient, bias_gradient = backward(
        gradient, input, offsets, sources, weights, scale, *needs, *ctx.options
    )
    scale_gradient = None
    if needs_scale:
        sums = forward(input, offsets, sources, weights, None, None, *ctx.options)
        scale_gradient = sum_by_neuron(gradient * sums, neuron_dim)
    return (
        input_gradient if needs_input else None,
        None,
        None,
        weight_gradient if needs_weights else None,
        scale_gradient,
        bias_gradient if needs_bias else None,
        *[None] * len(ctx.options),
    )


def plain_layer_gradients(
    plain: Callable,
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool = False,
    *options: Any,
) -> Gradients:
    """The definition of the backward operator of the layer that `plain` defines.

    It gives the gradients of `input`, `weights` and the bias. One that is not needed is empty.
    """

    def layer(input: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return plain(input, offsets, sources, weights, scale, bias, *options)

    bias = input.new_zeros(offsets.shape[0] - 1)
    gradients = torch.func.vjp(layer, input, weights.to(input.dtype), bias)[1](gradient)
    return (
        gradients[0].contiguous() if needs_input else input.new_empty(0),
        gradients[1] if needs_weights else input.new_empty(0),
        gradients[2] if needs_bias else input.new_empty(0),
    )


def empty_gradients(
    input: Tensor,
    offsets: Tensor,
    weights: Tensor,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool,
) -> Gradients:
    """Uninitialised results for such a backward operator."""
    return (
        input.new_empty(input.shape if needs_input else 0),
        input.new_empty(weights.numel() if needs_weights else 0),
        input.new_empty(offsets.shape[0] - 1 if needs_bias else 0),
    )


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return layer_gradients(ctx, gradient, _sparse_linear, _sparse_linear_backward, -1)


_sparse_linear = define_operator(
    "sparse_linear(Tensor input, Tensor offsets, Tensor sources, Tensor weights, Tensor? scale, "
    "Tensor? bias) -> Tensor",
    plain=plain_linear,
    cpu=_linear_cpu,
    other_devices=_linear_other_devices,
    fake=_linear_fake,
    setup_context=save_layer,
    backward=_linear_backward,
)


def _linear_backward_cpu(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool = False,
) -> Gradients:
    input_gradient, weight_gradient, bias_gradient = _linear_backward_fake(
        gradient, input, offsets, sources, weights, scale, needs_input, needs_weights, needs_bias
    )
    rows = _as_rows(input)
    neurons = gradient.shape[-1]
    if _takes_dense_product(rows, neurons, sources):
        scaled = _scale_and_shift(gradient, scale, None)
        if needs_input:
            matrix = scatter_weights(offsets, sources, cast(weights, input.dtype), rows.shape[1])
            input_gradient = _matmul(scaled, matrix).contiguous()
        if needs_weights:
            matrix = _matmul(scaled.reshape(-1, neurons).T, input.reshape(rows.shape))
            weight_gradient = gather_weights(offsets, sources, matrix)
        if needs_bias:
            bias_gradient = sum_by_neuron(gradient, -1)
        return input_gradient, weight_gradient, bias_gradient
    kernels.tiles.linear_backward(
        _tiled_work(rows, neurons, sources),
        _as_rows(gradient),
        rows,
        *connection_arrays(offsets, sources),
        _weight_array(weights, input.dtype),
        neuron_array(scale, 1, neurons, input),
        input_gradient.numpy().reshape(len(rows) * needs_input, rows.shape[1]),
        weight_gradient.numpy(),
        bias_gradient.numpy(),
    )
    return input_gradient, weight_gradient, bias_gradient


def _linear_backward_other_devices(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool = False,
) -> Gradients:
    input_gradient, weight_gradient, bias_gradient = _linear_backward_fake(
        gradient, input, offsets, sources, weights, scale, needs_input, needs_weights, needs_bias
    )
    matrix = PlainMatrix(offsets, sources, input.shape[-1])
    gradients = _as_one_tile(_scale_and_shift(gradient, scale, None))
    if needs_input:
        input_gradient = _from_one_tile(matrix.transposed_product(weights, gradients), input.shape)
    if needs_weights:
        weight_gradient = matrix.weight_gradient(_as_one_tile(input), gradients)
    if needs_bias:
        bias_gradient = sum_by_neuron(gradient, -1)
    return input_gradient, weight_gradient, bias_gradient


def _linear_backward_fake(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
    needs_bias: bool = False,
) -> Gradients:
    neurons = check_layer(input, offsets, sources, weights, scale, None)
    check_gradient(gradient, (*input.shape[:-1], neurons), input.dtype)
    return empty_gradients(input, offsets, weights, needs_input, needs_weights, needs_bias)


# Graphs in `torch.compile`'s disk cache outlive an upgrade, so a new argument needs a default.
_sparse_linear_backward = define_operator(
    "sparse_linear_backward(Tensor gradient, Tensor input, Tensor offsets, Tensor sources, "
    "Tensor weights, Tensor? scale, bool needs_input, bool needs_weights, bool needs_bias=False) "
    "-> (Tensor, Tensor, Tensor)",
    plain=partial(plain_layer_gradients, plain_linear),
    cpu=_linear_backward_cpu,
    other_devices=_linear_backward_other_devices,
    fake=_linear_backward_fake,
)


def tiled_matrix(offsets: Tensor, sources: Tensor, in_features: int) -> "TiledMatrix | PlainMatrix":
    """W's products on tiles, by kernels where they can run, and otherwise in plain torch."""
    matrix_type = TiledMatrix if can_call_kernel(offsets, sources) else PlainMatrix
    return matrix_type(offsets, sources, in_features)


class TiledMatrix:
    """The connections of W, checked once, with products on float32 or float64 tiles on the CPU.

    Tiles (tiles, size, lanes) hold `lanes` rows of a batch side by side, in `TILE_BYTES`. A loop
    that applies W many times can keep its states in tiles throughout. Nothing here records
    gradients.
    """

    def __init__(self, offsets: Tensor, sources: Tensor, in_features: int) -> None:
        self.in_features = in_features
        self.out_features = _check_connections(offsets, sources)
        self._connections = connection_arrays(offsets, sources)
        self._count = len(sources)
        kernels.tiles.check_connections(*self._connections, in_features, 0, self.out_features)

    def product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        """W x: tiles (tiles, in, lanes) give (tiles, out, lanes)."""
        self._check_tiles(tiles, self.in_features)
        return self._multiply(kernels.tiles.product, weights, tiles, self.out_features)

    def transposed_product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        """Wᵀ g: tiles (tiles, out, lanes) give (tiles, in, lanes)."""
        self._check_tiles(tiles, self.out_features)
        return self._multiply(kernels.tiles.transposed_product, weights, tiles, self.in_features)

    def weight_gradient(self, inputs: Tensor, gradients: Tensor) -> Tensor:
        """For each connection, the sum over the batch of its input × its neuron's gradient."""
        self._check_tiles(inputs, self.in_features)
        self._check_tiles(gradients, self.out_features)
        if len(inputs) != len(gradients) or inputs.dtype != gradients.dtype:
            raise ValueError("inputs and gradients must have the same tiles and dtype")
        out = inputs.new_zeros(self._count)
        work = _WORK_PER_TILE_ROW * len(inputs) * self._count
        kernels.tiles.weight_gradient(
            work, *self._connections, as_array(inputs), as_array(gradients), out.numpy()
        )
        return out

    def _multiply(self, kernel: Any, weights: Tensor, tiles: Tensor, out_size: int) -> Tensor:
        if weights.shape != (self._count,):
            raise ValueError("the layer's weights do not fit its connections")
        out = tiles.new_empty(len(tiles), out_size, tiles.shape[2])
        work = _WORK_PER_TILE_ROW * len(tiles) * self._count
        values = _weight_array(weights, tiles.dtype)
        kernel(work, *self._connections, values, as_array(tiles), out.numpy())
        return out

    def _check_tiles(self, tiles: Tensor, size: int) -> None:
        expected = size, TILE_BYTES // tiles.dtype.itemsize
        if tiles.shape[1:] != expected or tiles.dtype not in KERNEL_DTYPES:
            raise ValueError(
                f"each tile must be float32 or float64 of shape {expected}, "
                f"got {tiles.dtype} of shape {tuple(tiles.shape[1:])}"
            )


class PlainMatrix:
    """`TiledMatrix` in torch's own products, for other devices. Tiles may have any width.

    A dense enough W is made dense. Otherwise `embedding_bag` multiplies: it is the product of a CSR
    matrix and a dense one that every backend has, and it is deterministic. Neither way holds a
    value for each pair of a connection and a row.
    """

    def __init__(self, offsets: Tensor, sources: Tensor, in_features: int) -> None:
        self.in_features = in_features
        self.out_features = _check_connections(offsets, sources)
        connections = sources.shape[0]
        # Refusing bad offsets would make the host wait, and `embedding_bag` trusts them.
        self._offsets = offsets.clamp(0, connections)
        self._sources = widened_sources(sources).long()
        self._shape = self.out_features, in_features
        self._is_dense = _is_dense_enough(self._shape, connections)

    def product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        """W x: tiles (tiles, in, lanes) give (tiles, out, lanes)."""
        weights = weights.to(tiles.dtype)
        if self._is_dense:
            return _matmul(self._dense(weights), tiles)
        return _csr_product(self._offsets, self._sources, weights, tiles)

    def transposed_product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        """Wᵀ g: tiles (tiles, out, lanes) give (tiles, in, lanes)."""
        weights = weights.to(tiles.dtype)
        if self._is_dense:
            return _matmul(self._dense(weights).T, tiles)
        offsets, order = self._by_source
        return _csr_product(offsets, self._targets[order], weights[order], tiles)

    def weight_gradient(self, inputs: Tensor, gradients: Tensor) -> Tensor:
        """For each connection, the sum over the batch of its input × its neuron's gradient."""
        inputs = _join_tiles(inputs)
        gradients = _join_tiles(gradients)
        if inputs.numel() == 0 or gradients.numel() == 0 or self._sources.numel() == 0:
            return inputs.new_zeros(self._sources.shape)
        if self._is_dense:
            return _matmul(gradients, inputs.T)[self._targets, self._sources]
        # This is `torch.sparse.sampled_addmm`, which fewer backends have. It checks no index,
        # is private to torch, and is tested here with its CPU kernel only.
        sources = self._sources.clamp(0, self.in_features - 1)
        sum_mode = 0
        return torch.ops.aten._embedding_bag_per_sample_weights_backward(
            gradients, inputs, sources, self._offsets, self._targets, sum_mode
        )

    @cached_property
    def _targets(self) -> Tensor:
        return _targets(self._offsets, self._sources.shape[0])

    @cached_property
    def _by_source(self) -> tuple[Tensor, Tensor]:
        """The offsets of Wᵀ, and the order that its connections have in W."""
        sources, order = self._sources.sort(stable=True)
        inputs = torch.arange(self.in_features + 1, device=sources.device)
        return torch.searchsorted(sources, inputs), order

    def _dense(self, weights: Tensor) -> Tensor:
        return _dense_matrix(self._shape, self._targets, self._sources, weights)


def _csr_product(offsets: Tensor, sources: Tensor, weights: Tensor, tiles: Tensor) -> Tensor:
    count, _, lanes = tiles.shape
    neurons = offsets.shape[0] - 1
    if tiles.numel() == 0 or sources.numel() == 0:
        return tiles.new_zeros(count, neurons, lanes)
    sums = functional.embedding_bag(
        sources,
        _join_tiles(tiles),
        offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )
    return sums.view(neurons, count, lanes).transpose(0, 1).contiguous()


def _join_tiles(tiles: Tensor) -> Tensor:
    """Tiles (tiles, size, lanes) as one matrix (size, tiles × lanes)."""
    return tiles.transpose(0, 1).flatten(1).contiguous()


def _as_one_tile(values: Tensor) -> Tensor:
    """Values (*, size) as (1, size, batch)."""
    return torch.atleast_2d(values).flatten(0, -2).T.unsqueeze(0)


def _from_one_tile(tile: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tile[0].T.contiguous().view(shape)


def _targets(offsets: Tensor, connections: int) -> Tensor:
    """The neuron that owns each connection. ONNX has no `searchsorted`."""
    starts = offsets[1:-1]
    steps = offsets.new_zeros(connections + 1).scatter_add(0, starts, torch.ones_like(starts))
    return steps[:connections].cumsum(0)


def _is_dense_enough(shape: tuple[int, int], connections: int) -> bool:
    return shape[0] * shape[1] <= _MAX_DENSE_RATIO * connections


def _dense_matrix(
    shape: tuple[int, int], targets: Tensor, sources: Tensor, weights: Tensor
) -> Tensor:
    # Looking the sources up refuses any that would land in another row.
    columns = torch.arange(shape[1], device=sources.device).index_select(0, sources)
    # TorchScript's ONNX exporter would write out `new_zeros(size)`, and its `index_put` cannot add.
    zeros = weights.new_zeros(()).expand(shape[0] * shape[1])
    return zeros.scatter_add(0, targets * shape[1] + columns, weights).view(shape)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product in its operands' precision, as the kernels give it under autocast."""
    with without_autocast(left.device):
        return left @ right


def _scale_and_shift(sums: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        sums = sums * scale.to(sums.dtype)
    if bias is not None:
        sums = sums + bias.to(sums.dtype)
    return sums


def sum_by_neuron(values: Tensor, neuron_dim: int) -> Tensor:
    """The sum over all other dimensions, as a new tensor."""
    values = values.movedim(neuron_dim, -1).unsqueeze(0)
    dims = list(range(values.ndim - 1))
    if values.shape[-1] == 1:
        # torch shares a lone sum among its threads, which makes it depend on their number.
        return values.expand(*values.shape[:-1], 2).sum(dims)[:1].clone()
    return values.sum(dims)


def _check_connections(offsets: Tensor, sources: Tensor) -> int:
    """Check shapes and dtypes, and give the number of neurons. The kernels check the values."""
    if offsets.ndim != 1 or offsets.shape[0] == 0 or offsets.dtype != torch.int64:
        raise ValueError("offsets must be an int64 vector, one longer than the number of neurons")
    if sources.ndim != 1 or sources.dtype not in _SOURCE_DTYPES:
        raise ValueError("sources must be a vector of int16, int32 or int64")
    return offsets.shape[0] - 1


def check_layer(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
) -> int:
    """Check shapes and dtypes, and give the number of neurons."""
    neurons = _check_connections(offsets, sources)
    if input.ndim == 0 or input.dtype not in KERNEL_DTYPES:
        raise ValueError(f"input must be float32 or float64 of shape (*, in), got {input.dtype}")
    if weights.shape != sources.shape:
        raise ValueError("the layer's weights do not fit its connections")
    if scale is not None and scale.shape != (neurons,):
        raise ValueError(f"scale must have shape ({neurons},), got {tuple(scale.shape)}")
    if bias is not None and bias.shape != (neurons,):
        raise ValueError(f"bias must have shape ({neurons},), got {tuple(bias.shape)}")
    return neurons


def check_gradient(gradient: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Refuse a `gradient` that is not of an output with this `shape` and `dtype`."""
    if gradient.shape != shape or gradient.dtype != dtype:
        raise ValueError("gradient must have the shape and dtype of the layer's output")


def connection_arrays(offsets: Tensor, sources: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`offsets` and `sources` as kernels take them, the latter unsigned."""
    return as_array(offsets), as_array(sources).view(_SOURCE_DTYPES[sources.dtype])


def neuron_array(values: Tensor | None, default: int, neurons: int, input: Tensor) -> np.ndarray:
    """A scale or a bias as kernels take it, in the dtype of `input`."""
    if values is None:
        return input.new_full((neurons,), default).numpy()
    return as_array(cast(values, input.dtype))


def _as_rows(values: Tensor) -> np.ndarray:
    rows = as_array(values)
    return rows if rows.ndim == 2 else rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


def _weight_array(weights: Tensor, dtype: torch.dtype) -> np.ndarray:
    return as_array(weights if weights.dtype == torch.int8 else cast(weights, dtype))


def _tiled_work(rows: np.ndarray, neurons: int, sources: Tensor) -> int:
    """The work of the connections, and of transposing the inputs and outputs."""
    tiles = -(-len(rows) * rows.itemsize // TILE_BYTES)
    return _WORK_PER_TILE_ROW * tiles * sources.numel() + rows.size + len(rows) * neurons


def takes_tiles(rows: np.ndarray, neurons: int, sources: Tensor) -> bool:
    """Whether tiles are the quickest way to multiply `rows` by W."""
    return len(rows) >= _MIN_TILED_ROWS and not _takes_dense_product(rows, neurons, sources)


def _takes_dense_product(rows: np.ndarray, neurons: int, sources: Tensor) -> bool:
    batch, size = rows.shape
    padding = 0 if batch < _MIN_TILED_ROWS else -batch % (TILE_BYTES // rows.itemsize)
    return is_dense_faster((neurons, size), sources.shape[0], batch, batch + padding)

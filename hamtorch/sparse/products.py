"""The sparse layer y = scale × (W x) + bias and its gradients, as operators and in plain torch.

W is in compressed sparse row (CSR) form: neuron i owns the connections offsets[i] to
offsets[i + 1], and each connection has a source and a weight.
"""

import contextlib
from functools import cached_property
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
)
from hamtorch.sparse.kernels import TILE_BYTES

# Below this many rows, a tile's empty lanes cost more than going through the rows one by one.
_MIN_TILED_ROWS = 6
# A connection costs a tile about as much as this many scalar operations: one for each register.
_WORK_PER_TILE_ROW = 8
# The connections that `plain_product` gathers at once, which bounds its temporaries.
_GATHER_CHUNK = 2**16
# Off the CPU, W is made dense if that takes at most this many entries for each connection. The copy
# is then within an order of magnitude of the layer's own size.
_MAX_DENSE_RATIO = 16
_SOURCE_DTYPES = {torch.int16: np.uint16, torch.int32: np.uint32, torch.int64: np.uint64}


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


def plain_linear(
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The definition of `torch.ops.hamtorch.sparse_linear`."""
    return _scale_and_shift(plain_product(input, offsets, sources, weights), scale, bias)


def plain_product(states: Tensor, offsets: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Each neuron's sum of weight × input: states (*, in) give (*, len(offsets) - 1).

    Every tracer and transform can follow this, and it can be differentiated any number of times.
    """
    sources = widened_sources(sources).long()
    connections = sources.shape[0]
    shape = offsets.shape[0] - 1, states.shape[-1]
    targets = _targets(offsets, connections)
    if not states.is_cpu and _is_dense_enough(shape, connections):
        dense = _dense_matrix(shape, targets, sources, weights.to(states.dtype))
        return _matmul(states, dense.T)
    sums = states.new_zeros(*states.shape[:-1], shape[0])
    for first in range(0, connections, _GATHER_CHUNK):
        chunk = slice(first, min(first + _GATHER_CHUNK, connections))
        terms = states.index_select(-1, sources[chunk]) * weights[chunk].to(states.dtype)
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
    neurons = _check_linear(input, offsets, sources, weights, scale, bias)
    rows = _as_rows(input)
    output = input.new_empty((*input.shape[:-1], neurons))
    if len(rows) < _MIN_TILED_ROWS:
        kernel = kernels.tiles.linear_by_rows
        work = len(rows) * sources.shape[0]
    else:
        kernel = kernels.tiles.linear
        work = _tiled_work(rows, sources)
    kernel(
        work,
        rows,
        as_array(offsets),
        _as_unsigned(sources),
        _weight_array(weights, input.dtype),
        np.ones(neurons, rows.dtype) if scale is None else as_array(cast(scale, input.dtype)),
        np.zeros(neurons, rows.dtype) if bias is None else as_array(cast(bias, input.dtype)),
        output.numpy().reshape(len(rows), neurons),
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
    neurons = _check_linear(input, offsets, sources, weights, scale, bias)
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
    neurons = _check_linear(input, offsets, sources, weights, scale, bias)
    return input.new_empty((*input.shape[:-1], neurons))


def _linear_setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    input, offsets, sources, weights, scale = ctx.saved_tensors
    needs_input, _, _, needs_weights, needs_scale, needs_bias = ctx.needs_input_grad
    input_gradient = weight_gradient = scale_gradient = bias_gradient = None
    if needs_input or needs_weights:
        input_gradient, weight_gradient = _sparse_linear_backward(
            gradient, input, offsets, sources, weights, scale, needs_input, needs_weights
        )
    if needs_scale:
        sums = sparse_linear(input, offsets, sources, weights)
        scale_gradient = (gradient * sums).sum_to_size(gradient.shape[-1])
    if needs_bias:
        bias_gradient = gradient.sum_to_size(gradient.shape[-1])
    return (
        input_gradient if needs_input else None,
        None,
        None,
        weight_gradient if needs_weights else None,
        scale_gradient,
        bias_gradient,
    )


_sparse_linear = define_operator(
    "sparse_linear(Tensor input, Tensor offsets, Tensor sources, Tensor weights, Tensor? scale, "
    "Tensor? bias) -> Tensor",
    plain=plain_linear,
    cpu=_linear_cpu,
    other_devices=_linear_other_devices,
    fake=_linear_fake,
    setup_context=_linear_setup_context,
    backward=_linear_backward,
)


def plain_linear_backward(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
) -> tuple[Tensor, Tensor]:
    """The definition of `torch.ops.hamtorch.sparse_linear_backward`.

    It gives the gradients of `input` and of `weights`. One that is not needed is empty.
    """

    def linear(input: Tensor, weights: Tensor) -> Tensor:
        return plain_linear(input, offsets, sources, weights, scale, None)

    vector_jacobian_product = torch.func.vjp(linear, input, weights.to(input.dtype))[1]
    input_gradient, weight_gradient = vector_jacobian_product(gradient)
    return (
        input_gradient if needs_input else input.new_empty(0),
        weight_gradient if needs_weights else input.new_empty(0),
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
) -> tuple[Tensor, Tensor]:
    input_gradient, weight_gradient = _linear_backward_fake(
        gradient, input, offsets, sources, weights, scale, needs_input, needs_weights
    )
    gradient_rows = _as_rows(gradient)
    work = _tiled_work(gradient_rows, sources)
    connections = as_array(offsets), _as_unsigned(sources)
    if scale is None:
        scale = input.new_ones(gradient.shape[-1])
    factors = as_array(cast(scale, input.dtype))
    if needs_input:
        values = _weight_array(weights, input.dtype)
        out = _as_rows(input_gradient)
        kernels.tiles.linear_input_gradient(work, gradient_rows, *connections, values, factors, out)
    if needs_weights:
        rows = _as_rows(input)
        out = weight_gradient.numpy()
        kernels.tiles.linear_weight_gradient(work, gradient_rows, rows, *connections, factors, out)
    return input_gradient, weight_gradient


def _linear_backward_other_devices(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
) -> tuple[Tensor, Tensor]:
    input_gradient, weight_gradient = _linear_backward_fake(
        gradient, input, offsets, sources, weights, scale, needs_input, needs_weights
    )
    matrix = PlainMatrix(offsets, sources, input.shape[-1])
    gradients = _as_one_tile(_scale_and_shift(gradient, scale, None))
    if needs_input:
        input_gradient = _from_one_tile(matrix.transposed_product(weights, gradients), input.shape)
    if needs_weights:
        weight_gradient = matrix.weight_gradient(_as_one_tile(input), gradients)
    return input_gradient, weight_gradient


def _linear_backward_fake(
    gradient: Tensor,
    input: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor | None,
    needs_input: bool,
    needs_weights: bool,
) -> tuple[Tensor, Tensor]:
    neurons = _check_linear(input, offsets, sources, weights, scale, None)
    if gradient.shape != (*input.shape[:-1], neurons) or gradient.dtype != input.dtype:
        raise ValueError("gradient must have the shape and dtype of the layer's output")
    return (
        input.new_empty(input.shape if needs_input else 0),
        input.new_empty(weights.shape if needs_weights else 0),
    )


_sparse_linear_backward = define_operator(
    "sparse_linear_backward(Tensor gradient, Tensor input, Tensor offsets, Tensor sources, "
    "Tensor weights, Tensor? scale, bool needs_input, bool needs_weights) -> (Tensor, Tensor)",
    plain=plain_linear_backward,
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
        self._connections = as_array(offsets), _as_unsigned(sources)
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
        # This is `torch.sparse.sampled_addmm`, which fewer backends have. It checks no index.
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
    return weights.new_zeros(shape).index_put((targets, sources), weights, accumulate=True)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product in its operands' precision, as the kernels give it under autocast."""
    device = left.device.type
    has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if has_autocast else contextlib.nullcontext():
        return left @ right


def _scale_and_shift(sums: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        sums = sums * scale.to(sums.dtype)
    if bias is not None:
        sums = sums + bias.to(sums.dtype)
    return sums


def _check_connections(offsets: Tensor, sources: Tensor) -> int:
    """Check shapes and dtypes, and give the number of neurons. The kernels check the values."""
    if offsets.ndim != 1 or offsets.shape[0] == 0 or offsets.dtype != torch.int64:
        raise ValueError("offsets must be an int64 vector, one longer than the number of neurons")
    if sources.ndim != 1 or sources.dtype not in _SOURCE_DTYPES:
        raise ValueError("sources must be a vector of int16, int32 or int64")
    return offsets.shape[0] - 1


def _check_linear(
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


def _as_rows(values: Tensor) -> np.ndarray:
    return as_array(values).reshape(values.shape[:-1].numel(), values.shape[-1])


def _as_unsigned(sources: Tensor) -> np.ndarray:
    return as_array(sources).view(_SOURCE_DTYPES[sources.dtype])


def _weight_array(weights: Tensor, dtype: torch.dtype) -> np.ndarray:
    return as_array(weights if weights.dtype == torch.int8 else cast(weights, dtype))


def _tiled_work(rows: np.ndarray, sources: Tensor) -> int:
    tiles = -(-len(rows) * rows.itemsize // TILE_BYTES)
    return _WORK_PER_TILE_ROW * tiles * sources.shape[0]

"""The sparse product y = W x and its two gradients, on CPU kernels or in plain torch.

Neuron i of W owns the connections offsets[i] to offsets[i + 1]; each has a source and a weight.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse.dispatch import as_array, needs_gradient, runs_compiled

# A row of a tile is four cache lines, whose sums fit the registers of any processor.
TILE_BYTES = 256
# Below this many rows, a tile's empty lanes cost more than going through the rows one by one.
FEW_ROWS = 6
_CHUNK = 2**16


def plain_product(states: Tensor, offsets: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Each neuron's sum of weight × input: states (*, in) give (*, len(offsets) - 1).

    This is the reference. It runs on any device, and can be traced and differentiated twice.
    """
    total, inner = sources.shape[0], offsets[1:-1]
    targets = offsets.new_zeros(total + 1).scatter_add(0, inner, torch.ones_like(inner)).cumsum(0)
    sums = states.new_zeros(*states.shape[:-1], offsets.shape[0] - 1)
    for first in range(0, total, _CHUNK):
        chunk = slice(first, min(first + _CHUNK, total))
        terms = states.index_select(-1, sources[chunk].long()) * weights[chunk].to(states.dtype)
        sums = sums.scatter_add(-1, targets[chunk].expand_as(terms), terms)
    return sums


def sparse_product(states: Tensor, offsets: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """`plain_product` for float32 or float64 states, on the kernels wherever they can run."""
    if not runs_compiled(states, weights, sources):
        return plain_product(states, offsets, sources, weights)
    rows = states.reshape(-1, states.shape[-1])
    if weights.is_floating_point():
        weights = weights.to(states.dtype)
    if needs_gradient(rows, weights):
        sums = _Product.apply(rows, offsets, sources, weights)
    else:
        sums = TiledMatrix(offsets, sources, rows.shape[1]).on_rows(weights, rows)
    return sums.view(*states.shape[:-1], sums.shape[1])


def to_tiles(rows: Tensor) -> Tensor:
    """Rows (batch, size) as tiles (tiles, size, lanes), each of `lanes` rows side by side.

    The last tile is padded with zeros. Elementwise maths works on tiles as it does on rows.
    """
    lanes = TILE_BYTES // rows.dtype.itemsize
    tiles = rows.new_empty(math.ceil(len(rows) / lanes), rows.shape[1], lanes)
    _kernels().to_tiles(rows.numel(), as_array(rows), tiles.numpy())
    return tiles


def from_tiles(tiles: Tensor, batch: int) -> Tensor:
    """The first `batch` rows (batch, size) of `tiles`."""
    rows = tiles.new_empty(batch, tiles.shape[1])
    _kernels().from_tiles(rows.numel(), as_array(tiles), rows.numpy())
    return rows


class TiledMatrix:
    """The connections of W, checked once, with products on float32 or float64 tiles on the CPU.

    A loop that applies W many times can keep its states in tiles throughout. Nothing here
    records gradients.
    """

    def __init__(self, offsets: Tensor, sources: Tensor, in_features: int) -> None:
        indices = as_array(sources)
        self._lists = as_array(offsets), indices.view(f"u{indices.itemsize}")
        self.in_features, self.out_features = in_features, len(offsets) - 1
        self._connections = len(indices)
        # The kernels index without checking.
        if not _kernels().fit(*self._lists, in_features):
            raise ValueError("the layer's connections do not fit its size")

    def product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        """W x: tiles (tiles, in, lanes) give (tiles, out, lanes)."""
        out = tiles.new_empty(len(tiles), self.out_features, tiles.shape[2])
        return self._run(_kernels().product, weights, tiles, self.in_features, out)

    def transposed_product(self, weights: Tensor, tiles: Tensor) -> Tensor:
        """Wᵀ g: tiles (tiles, out, lanes) give (tiles, in, lanes)."""
        out = tiles.new_empty(len(tiles), self.in_features, tiles.shape[2])
        return self._run(_kernels().transposed_product, weights, tiles, self.out_features, out)

    def weight_gradient(self, inputs: Tensor, gradients: Tensor) -> Tensor:
        """For each connection, the sum over the batch of its input × its neuron's gradient."""
        self._check(inputs, self.in_features)
        self._check(gradients, self.out_features)
        if (len(inputs), inputs.dtype) != (len(gradients), gradients.dtype):
            raise ValueError("inputs and gradients must have the same tiles and dtype")
        out = inputs.new_zeros(self._connections)
        arrays = *self._lists, as_array(inputs), as_array(gradients), out.numpy()
        _kernels().weight_gradient(8 * len(inputs) * self._connections, *arrays)
        return out

    def on_rows(self, weights: Tensor, rows: Tensor) -> Tensor:
        """W x for rows (batch, in)."""
        if len(rows) >= FEW_ROWS:
            return from_tiles(self.product(weights, to_tiles(rows)), len(rows))
        out = rows.new_empty(len(rows), self.out_features)
        arrays = *self._lists, self._weights(weights), as_array(rows), out.numpy()
        _kernels().product_of_rows(len(rows) * self._connections, *arrays)
        return out

    def _run(self, kernel: Any, weights: Tensor, tiles: Tensor, size: int, out: Tensor) -> Tensor:
        self._check(tiles, size)
        arrays = *self._lists, self._weights(weights), as_array(tiles), out.numpy()
        kernel(8 * len(tiles) * self._connections, *arrays)
        return out

    def _weights(self, weights: Tensor) -> np.ndarray:
        if weights.shape != (self._connections,):
            raise ValueError("the layer's weights do not fit its connections")
        return as_array(weights)

    def _check(self, tiles: Tensor, size: int) -> None:
        if tiles.shape[1:] != (expected := (size, TILE_BYTES // tiles.dtype.itemsize)):
            raise ValueError(f"each tile must have shape {expected}, got {tuple(tiles.shape[1:])}")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, offsets: Tensor, sources: Tensor, weights: Tensor) -> Any:
        matrix, tiles = TiledMatrix(offsets, sources, rows.shape[1]), to_tiles(rows)
        ctx.save_for_backward(rows, offsets, sources, weights, tiles)
        return from_tiles(matrix.product(weights, tiles), len(rows))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, offsets, sources, weights, inputs = ctx.saved_tensors
        if torch.is_grad_enabled() or not runs_compiled(gradient):

            def product(rows: Tensor, weights: Tensor) -> Tensor:
                return plain_product(rows, offsets, sources, weights)

            to_rows, to_weights = torch.func.vjp(product, rows, weights.to(rows.dtype))[1](gradient)
            return to_rows, None, None, to_weights if ctx.needs_input_grad[3] else None
        matrix, tiles = TiledMatrix(offsets, sources, rows.shape[1]), to_tiles(gradient)
        to_rows = to_weights = None
        if ctx.needs_input_grad[0]:
            to_rows = from_tiles(matrix.transposed_product(weights, tiles), len(rows))
        if ctx.needs_input_grad[3]:
            to_weights = matrix.weight_gradient(inputs, tiles)
        return to_rows, None, None, to_weights


def _kernels() -> Any:
    from hamtorch.sparse.kernels import tiles

    return tiles

"""The neurons of a sparse layer that have the largest fields, as `torch.ops.hamtorch.winners`.

Each function takes `rows` (batch, in), the number `top`, and the layer as `sparse_linear` does:
offsets, sources, weights, scale and bias. It gives (batch, top) neurons, in no order.
"""

import torch
from torch import Tensor

from hamtorch.maths.association import top_in_blocks, top_indices
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import as_array, cast, define_operator
from hamtorch.sparse.products import (
    check_layer,
    connection_arrays,
    plain_linear,
    sparse_linear,
    takes_tiles,
)


def _plain_winners(rows: Tensor, top: int, *layer: Tensor) -> Tensor:
    return top_indices(plain_linear(rows, *layer), top)


def _winners_in_blocks(rows: Tensor, top: int, *layer: Tensor) -> Tensor:
    neurons = _check(rows, top, *layer)
    return top_in_blocks(lambda block: sparse_linear(block, *layer), rows, neurons, top)


def _winners_cpu(rows: Tensor, top: int, *layer: Tensor) -> Tensor:
    offsets, sources, weights, scale, bias = layer
    if not takes_tiles(as_array(rows), _check(rows, top, *layer), sources):
        return _winners_in_blocks(rows, top, *layer)
    # The kernel's lists keep the lowest scores.
    values = (as_array(cast(tensor, rows.dtype)) for tensor in (weights, -scale, -bias))
    lowest = kernels.winners.lowest_fields(
        as_array(rows), top, *connection_arrays(offsets, sources), *values
    )
    return torch.from_numpy(lowest)


def _winners_fake(rows: Tensor, top: int, *layer: Tensor) -> Tensor:
    _check(rows, top, *layer)
    return rows.new_empty((rows.shape[0], top), dtype=torch.long)


def _check(rows: Tensor, top: int, *layer: Tensor) -> int:
    """Check shapes and dtypes, and give the number of neurons."""
    neurons = check_layer(rows, *layer)
    if rows.ndim != 2 or not 1 <= top <= neurons:
        raise ValueError(f"rows must have shape (batch, in), and top be from 1 to {neurons}")
    return neurons


winners = define_operator(
    "winners(Tensor rows, int top, Tensor offsets, Tensor sources, Tensor weights, Tensor scale, "
    "Tensor bias) -> Tensor",
    plain=_plain_winners,
    cpu=_winners_cpu,
    other_devices=_winners_in_blocks,
    fake=_winners_fake,
)

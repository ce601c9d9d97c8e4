"""Products with the few rows of a table that each query has picked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hamtorch.sparse.dispatch import can_call_kernel
from hamtorch.sparse.products import PlainMatrix


class Picks:
    """A copy of the rows of `table` (count, size) at `indices` (queries, top), with gradients.

    In eager mode on the CPU it holds each row once, however many queries have picked it.

    Args:
        table: The parameter.
        indices: The rows that each query has picked.
        sparse: Whether the table's gradient is sparse.
        prepare: What to do with the rows (*, size) before any product.
    """

    def __init__(
        self, table: Tensor, indices: Tensor, sparse: bool, prepare: Callable[[Tensor], Tensor]
    ) -> None:
        self._positions = None
        if can_call_kernel(table, indices):
            # This is `unique`, without its sort.
            is_picked = indices.new_zeros(len(table)).index_fill_(0, indices.flatten(), 1)
            self._positions = is_picked.cumsum(0).take(indices) - 1
            indices = is_picked.nonzero()[:, 0]
        self._rows = prepare(functional.embedding(indices, table, sparse=sparse))

    def dot(self, vectors: Tensor) -> Tensor:
        """Each query's vector (queries, size) times each of its rows, (queries, top)."""
        if self._positions is None:
            return (vectors.unsqueeze(1) @ self._rows.transpose(1, 2)).squeeze(1)
        return _Derivative.apply(self._positions, len(self._rows), None, vectors, self._rows)

    def sum(self, weights: Tensor) -> Tensor:
        """The sum of each query's rows by its `weights` (queries, top), (queries, size)."""
        if self._positions is None:
            return (weights.unsqueeze(1) @ self._rows).squeeze(1)
        return _Derivative.apply(self._positions, len(self._rows), weights, None, self._rows)


class _Derivative(torch.autograd.Function):
    """The gradient of Σ weights[q, j] × vectors[q] · table[positions[q, j]] by the missing operand.

    That sum is linear in each of the three. So the gradients of one of these are the other two.
    """

    @staticmethod
    def forward(ctx: Any, positions: Tensor, count: int, *operands: Any) -> Tensor:
        ctx.save_for_backward(positions, *operands)
        ctx.count = count
        weights, vectors, table = operands
        offsets = positions.shape[1] * torch.arange(len(positions) + 1, device=positions.device)
        matrix = PlainMatrix(offsets, positions.flatten(), count)
        if weights is None:
            return matrix.weight_gradient(table[None], vectors[None]).view(positions.shape)
        if vectors is None:
            return matrix.product(weights.flatten(), table[None])[0]
        return matrix.transposed_product(weights.flatten(), vectors[None])[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        positions, *saved = ctx.saved_tensors
        operands = [gradient if operand is None else operand for operand in saved]

        def by(index: int) -> Tensor:
            others = *operands[:index], None, *operands[index + 1 :]
            derivative = _Derivative.apply if can_call_kernel(gradient) else _plain_derivative
            return derivative(positions, ctx.count, *others)

        needed = enumerate(ctx.needs_input_grad[2:])
        return None, None, *(by(index) if is_needed else None for index, is_needed in needed)


def _plain_derivative(
    positions: Tensor, count: int, weights: Any, vectors: Any, table: Any
) -> Tensor:
    """`_Derivative` in operations that can follow a batch of gradients."""
    if weights is None:
        return (table[positions] * vectors.unsqueeze(1)).sum(2)
    if vectors is None:
        return (table[positions] * weights.unsqueeze(2)).sum(1)
    terms = (weights.unsqueeze(2) * vectors.unsqueeze(1)).reshape(-1, vectors.shape[1])
    return terms.new_zeros(count, terms.shape[1]).index_add(0, positions.flatten(), terms)

"""Modern Hopfield retrieval: a softmax over the keys that match a query reads their values."""

import math
from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor
from torch.nn import functional

from hamtorch.support.checks import check_integer, check_number, quoted

# Gathering a row, with its gradient, costs about as much as this many rows of a matrix product.
_GATHER_COST = 64
# `top_indices` first compares the maxima of groups of this many scores.
_GROUP = 16
# A search holds this many scores at a time, 16 MB, but those of enough rows to share the keys.
_BLOCK_SCORES, _MIN_BLOCK_ROWS = 2**22, 64


@overload
def associate(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None = None,
    beta: float | Tensor | None = None,
    top: int | None = None,
    steps: int = 1,
    mask: Tensor | None = None,
    *,
    return_weights: Literal[False] = False,
) -> Tensor: ...
@overload
def associate(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None = None,
    beta: float | Tensor | None = None,
    top: int | None = None,
    steps: int = 1,
    mask: Tensor | None = None,
    *,
    return_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def associate(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None = None,
    beta: float | Tensor | None = None,
    top: int | None = None,
    steps: int = 1,
    mask: Tensor | None = None,
    *,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Modern Hopfield retrieval (Ramsauer et al., 2021): softmax(β × queries keysᵀ) values.

    With several steps, each but the last replaces a query q by its mixture of the keys. That never
    raises the energy |q|² / 2 − logsumexp(β × keys q) / β, whose sum is over the `top` keys.
    Gradients reach the queries, the keys, the values and `beta`. Operands of four dimensions go
    through torch's fused attention, which has no second derivative, unless `return_weights`.

    Args:
        queries: (*, L, size), or (size,) for one. Leading dimensions broadcast, as in `matmul`.
        keys: (*, N, size).
        values: (*, N, out); by default the keys.
        beta: The inverse temperature; by default 1 / √size, as in attention. A tensor broadcasts
            against (*, L, 1).
        top: Read only each query's best keys, this many; by default all.
        steps: The number of retrievals.
        mask: True or 1 for the keys that are real. It is (*, N), or (*, L, N) to differ by
            query, and has every leading dimension, if only of size 1. A key that no query sees may
            hold anything, even NaN. A query with no real key gives zeros.
        return_weights: Whether to return the last step's softmax too.

    Returns:
        The retrieved values (*, L, out); with `return_weights`, also the weights (*, L, N).

    Raises:
        ValueError: If the shapes do not fit one another.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> patterns = torch.tensor([[1.0, 1.0, -1.0], [-1.0, 1.0, 1.0]])
        >>> ham.associate(torch.tensor([1.0, 0.0, 0.0]), patterns, beta=2, steps=3).round().tolist()
        [1.0, 1.0, -1.0]
    """
    _check_operands(queries, keys, keys if values is None else values)
    steps = check_integer("steps", steps, 1)
    top = None if top is None else check_integer("top", top, 1)
    if isinstance(beta, Tensor):
        beta = beta.to(queries.dtype)
    else:
        beta = float(keys.shape[-1]) ** -0.5 if beta is None else check_number("beta", beta)
    is_single = queries.ndim == 1
    states = queries.unsqueeze(0) if is_single else queries
    if mask is not None:
        mask = _mask_of_scores(mask, states, keys)
        # A weight of zero would not silence a NaN.
        keys = _without_padding(keys, mask)
        values = None if values is None else _without_padding(values, mask)
    values = keys if values is None else values

    for _ in range(steps - 1):
        states, _weights = _retrieve(states * beta, keys, keys, top, mask, False)
    output, weights = _retrieve(states * beta, keys, values, top, mask, return_weights)
    if is_single:
        output, weights = output.squeeze(-2), None if weights is None else weights.squeeze(-2)
    return output if weights is None else (output, weights)


def top_indices(scores: Tensor, top: int) -> Tensor:
    """Where the `top` largest of each row of `scores` (*, count) are, in no order, (*, top).

    They lie in the `top` groups with the largest maxima, which are far quicker to find.
    """
    count = scores.shape[-1]
    if not is_worth_gathering(count, top):
        return scores.topk(top, sorted=False).indices
    groups, spare = count // _GROUP, count % _GROUP
    maxima = scores[..., : count - spare].unflatten(-1, (_GROUP, groups)).amax(-2)
    members = groups * torch.arange(_GROUP, device=scores.device).unsqueeze(-1)
    candidates = (maxima.topk(top, sorted=False).indices.unsqueeze(-2) + members).flatten(-2)
    if spare:
        ungrouped = torch.arange(count - spare, count, device=scores.device)
        candidates = torch.cat([candidates, ungrouped.expand(*scores.shape[:-1], -1)], -1)
    return candidates.gather(-1, scores.gather(-1, candidates).topk(top, sorted=False).indices)


@torch.no_grad()
def top_in_blocks(score: Callable[[Tensor], Tensor], rows: Tensor, count: int, top: int) -> Tensor:
    """`top_indices(score(rows), top)`, without holding `count` scores for every row at once."""
    # A trace must serve every number of rows.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return top_indices(score(rows), top)
    blocks = rows.split(max(_MIN_BLOCK_ROWS, _BLOCK_SCORES // count))
    return torch.cat([top_indices(score(block), top) for block in blocks])


def is_worth_gathering(count: int, top: int) -> bool:
    """Whether it is quicker to gather `top` of `count` rows than to multiply by them all."""
    # In an export, the count may be a symbol that must serve every size.
    return isinstance(count, int) and count > _GATHER_COST * top


def _retrieve(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    top: int | None,
    mask: Tensor | None,
    needs_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """One step, from queries that β has scaled. The weights are None unless they are needed."""
    if top is not None and top < keys.shape[-2]:
        return _retrieve_top(queries, keys, values, top, mask, needs_weights)
    has_heads = queries.ndim == 4 and queries.shape[:2] == keys.shape[:-2] == values.shape[:-2]
    if has_heads and not needs_weights:
        return _fused_attention(queries, keys, values, mask), None
    weights = _softmax(queries @ keys.transpose(-1, -2), mask)
    return weights @ values, weights if needs_weights else None


def _retrieve_top(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    top: int,
    mask: Tensor | None,
    needs_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    scores = queries @ keys.transpose(-1, -2)
    ranked = scores.detach() if mask is None else scores.detach().where(mask, -math.inf)
    best = top_indices(ranked, top)
    is_real = None if mask is None else mask.expand_as(scores).gather(-1, best)
    if is_worth_gathering(keys.shape[-2], top):
        # Scoring the best again keeps all other keys out of the backward pass.
        best_scores = queries.unsqueeze(-2) @ _rows(keys, best).transpose(-1, -2)
        weights = _softmax(best_scores.squeeze(-2), is_real)
        output = (weights.unsqueeze(-2) @ _rows(values, best)).squeeze(-2)
        return output, _scatter_like(weights, best, scores) if needs_weights else None
    weights = _scatter_like(_softmax(scores.gather(-1, best), is_real), best, scores)
    return weights @ values, weights if needs_weights else None


def _fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """torch's kernel for (batch, heads, L, size), which never holds the weights."""
    if mask is None:
        return functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    # Only some of its backends give zeros for a query that sees no key.
    sees_a_key = mask.any(-1, keepdim=True)
    output = functional.scaled_dot_product_attention(
        queries, keys, values, mask | ~sees_a_key, scale=1.0
    )
    return output.where(sees_a_key, 0)


def _softmax(scores: Tensor, is_real: Tensor | None) -> Tensor:
    if is_real is None:
        return scores.softmax(-1)
    return scores.where(is_real, torch.finfo(scores.dtype).min).softmax(-1).where(is_real, 0)


def _scatter_like(weights: Tensor, indices: Tensor, scores: Tensor) -> Tensor:
    return torch.zeros_like(scores, dtype=weights.dtype).scatter(-1, indices, weights)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """The rows of `table` (*, N, size) at `indices` (*, L, top), as (*, L, top, size)."""
    *batch, count, _ = table.shape
    starts = count * torch.arange(math.prod(batch), device=table.device).view(*batch, 1, 1)
    return functional.embedding(indices + starts, table.flatten(0, -2))


def _mask_of_scores(mask: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """`mask`, checked, as (*, 1 or L, N) with the leading dimensions of the scores."""
    # A mask of floats may be one that attention adds, in which 0 is real.
    if not isinstance(mask, Tensor) or mask.is_floating_point():
        found = mask.dtype if isinstance(mask, Tensor) else quoted(mask)
        raise ValueError(f"mask must be a boolean tensor, True for what is real, got {found}")
    batch = torch.broadcast_shapes(queries.shape[:-2], keys.shape[:-2])
    per_query, per_key = (*batch, queries.shape[-2], keys.shape[-2]), (*batch, keys.shape[-2])
    expected = per_query if mask.ndim == len(per_query) else per_key
    fits = mask.ndim in (1, len(expected)) and mask.shape[-1] == keys.shape[-2]
    if not (fits and _can_expand(mask.shape, expected)):
        raise ValueError(f"mask must have shape {per_key} or {per_query}, got {tuple(mask.shape)}")
    mask = mask if mask.ndim == len(per_query) else mask.unsqueeze(-2)
    return mask.bool().expand(*batch, -1, -1)


def _without_padding(table: Tensor, mask: Tensor) -> Tensor:
    """`table` (*, N, size), with zeros in the rows that no query sees."""
    is_seen = mask.any(-2)
    if is_seen.shape != table.shape[:-1]:
        is_seen, _ = torch.broadcast_tensors(is_seen, table[..., 0])
        is_seen = is_seen.long().sum_to_size(table.shape[:-1]) > 0
    return table.where(is_seen.unsqueeze(-1), 0)


def _can_expand(shape: torch.Size, target: tuple[int, ...]) -> bool:
    sides = zip(shape[::-1], target[::-1], strict=False)
    return all(side == full or side == 1 for side, full in sides)


def _check_operands(queries: Tensor, keys: Tensor, values: Tensor) -> None:
    for name, operand in (("queries", queries), ("keys", keys), ("values", values)):
        if not (isinstance(operand, Tensor) and operand.is_floating_point()):
            found = operand.dtype if isinstance(operand, Tensor) else quoted(operand)
            raise ValueError(f"{name} must be a floating-point tensor, got {found}")
    has_axes = queries.ndim >= 1 and keys.ndim >= 2 and values.ndim >= 2
    if not has_axes or queries.shape[-1] != keys.shape[-1] or keys.shape[-2] != values.shape[-2]:
        shapes = ", ".join(str(tuple(operand.shape)) for operand in (queries, keys, values))
        raise ValueError(
            "queries, keys and values must have shapes (*, L, size), (*, N, size) and (*, N, out), "
            f"got {shapes}"
        )

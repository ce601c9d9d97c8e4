"""The retry loop of Stowe & Kak's storage procedure."""

import numpy as np

from hamtorch.sparse.kernels.threads import jit, parallel_kernel

STORED, OUT_OF_RETRIES, TOO_LARGE, SKIPPED = range(4)


@jit
def _train_neuron(
    gram: np.ndarray,
    wanted: np.ndarray,
    amounts: np.ndarray,
    rates: np.ndarray,
    levels: np.ndarray,
    edges: np.ndarray,
    orders: np.ndarray,
    per_pattern: int,
    per_group: int,
    largest: int,
) -> int:
    """Train one neuron, whose weights are the sum of amounts[p] × pattern p. Return its outcome.

    Holding the fields and updating them through the Gram matrix makes a check cost one comparison.
    """
    count = len(wanted)
    fields = np.zeros(count, np.int64)
    for p in range(count):
        fields += amounts[p] * gram[p]
    low, high = edges[wanted], edges[wanted + 1]
    for order in orders:
        for _ in range(per_group):
            all_right = True
            for p in order:
                field, added = fields[p], 0
                if low[p] < field <= high[p]:
                    continue
                all_right = False
                level = wanted[p]
                for _ in range(per_pattern):
                    if not edges[level] < field <= edges[level + 1]:
                        level = np.searchsorted(edges, field) - 1
                    if level == wanted[p]:
                        break
                    step = rates[p] * (levels[wanted[p]] - levels[level])
                    if abs(amounts[p] + added + step) > largest:
                        return TOO_LARGE
                    added += step
                    field += step * gram[p, p]
                amounts[p] += added
                for q in range(count):
                    fields[q] += added * gram[p, q]
            if all_right:
                return STORED
    return STORED if ((low < fields) & (fields <= high)).all() else OUT_OF_RETRIES


@parallel_kernel
def train_sets(
    part: int,
    parts: int,
    indices: np.ndarray,
    amounts: np.ndarray,
    rates: np.ndarray,
    levels: np.ndarray,
    edges: np.ndarray,
    orders: np.ndarray,
    per_pattern: int,
    per_group: int,
    largest: int,
    give_up_early: bool,
    outcomes: np.ndarray,
) -> None:
    """Train every neuron of every set, in int64, and fill in `outcomes`, (sets, size).

    `indices` (sets, count, size) are the patterns' places in `levels`. `amounts` and `rates` are
    (sets, size, count); `amounts` is updated in place. `edges` are the thresholds between two
    sentinels. With `give_up_early`, a set stops at its first failing neuron.
    """
    sets, count, size = indices.shape
    for trial in range(part, sets, parts):
        values = levels[indices[trial].ravel()].reshape(count, size)
        whole = np.zeros((count, count), np.int64)
        for p in range(count):
            for q in range(count):
                for j in range(size):
                    whole[p, q] += values[p, j] * values[q, j]
        gram = np.empty_like(whole)
        for i in range(size):
            for p in range(count):
                for q in range(count):
                    gram[p, q] = whole[p, q] - values[p, i] * values[q, i]
            outcomes[trial, i] = _train_neuron(
                gram,
                indices[trial, :, i].copy(),
                amounts[trial, i],
                rates[trial, i],
                levels,
                edges,
                orders,
                per_pattern,
                per_group,
                largest,
            )
            if give_up_early and outcomes[trial, i] != STORED:
                break

"""The retry loop of Stowe & Kak's storage procedure: a perceptron rule, in its dual form."""

import numpy as np

from hamtorch.sparse.kernels.threads import jit, parallel_kernel

STORED, OUT_OF_RETRIES, TOO_LARGE, SKIPPED = range(4)


@jit
def _train_neuron(
    gram: np.ndarray,
    targets: np.ndarray,
    coefficients: np.ndarray,
    rates: np.ndarray,
    levels: np.ndarray,
    thresholds: np.ndarray,
    orders: np.ndarray,
    per_pattern: int,
    per_group: int,
    max_coefficient: int,
) -> int:
    """Train one neuron, whose weights are the sum of coefficients[p] × pattern p.

    A wrong pattern adds rates[p] × (its target level - the output level) to its coefficient, up to
    `per_pattern` times in a row. Each of `orders` gets `per_group` passes over the patterns.
    Keeping the fields, and updating them through the Gram matrix, makes a check one comparison.

    Returns:
        `STORED`, `OUT_OF_RETRIES`, or `TOO_LARGE` if a coefficient would pass `max_coefficient`.
    """
    count = len(targets)
    fields = np.zeros(count, np.int64)
    for p in range(count):
        fields += coefficients[p] * gram[p]
    low = thresholds[targets]
    high = thresholds[targets + 1]
    for order in orders:
        for _ in range(per_group):
            all_correct = True
            for p in order:
                field = fields[p]
                if low[p] < field <= high[p]:
                    continue
                all_correct = False
                change = 0
                level = targets[p]
                for _ in range(per_pattern):
                    if not thresholds[level] < field <= thresholds[level + 1]:
                        level = np.searchsorted(thresholds, field) - 1
                    if level == targets[p]:
                        break
                    step = rates[p] * (levels[targets[p]] - levels[level])
                    if abs(coefficients[p] + change + step) > max_coefficient:
                        return TOO_LARGE
                    change += step
                    field += step * gram[p, p]
                coefficients[p] += change
                for q in range(count):
                    fields[q] += change * gram[p, q]
            if all_correct:
                return STORED
    return STORED if ((low < fields) & (fields <= high)).all() else OUT_OF_RETRIES


@parallel_kernel
def train_sets(
    part: int,
    parts: int,
    indices: np.ndarray,
    coefficients: np.ndarray,
    rates: np.ndarray,
    levels: np.ndarray,
    thresholds: np.ndarray,
    orders: np.ndarray,
    per_pattern: int,
    per_group: int,
    max_coefficient: int,
    give_up_early: bool,
    outcomes: np.ndarray,
) -> None:
    """Train every neuron of every set, in int64, and fill in `outcomes`, (sets, size).

    `indices` (sets, count, size) are the patterns as indices into `levels`. `coefficients` and
    `rates` are (sets, size, count), and the first is updated in place. `thresholds` has a sentinel
    at each end. With `give_up_early`, a set stops at its first failing neuron.
    """
    sets, count, size = indices.shape
    for trial in range(part, sets, parts):
        patterns = levels[indices[trial].ravel()].reshape(count, size)
        full_gram = np.zeros((count, count), np.int64)
        for p in range(count):
            for q in range(count):
                for j in range(size):
                    full_gram[p, q] += patterns[p, j] * patterns[q, j]
        gram = np.empty_like(full_gram)
        for neuron in range(size):
            # A neuron does not read itself.
            for p in range(count):
                for q in range(count):
                    gram[p, q] = full_gram[p, q] - patterns[p, neuron] * patterns[q, neuron]
            outcomes[trial, neuron] = _train_neuron(
                gram,
                indices[trial, :, neuron].copy(),
                coefficients[trial, neuron],
                rates[trial, neuron],
                levels,
                thresholds,
                orders,
                per_pattern,
                per_group,
                max_coefficient,
            )
            if give_up_early and outcomes[trial, neuron] != STORED:
                break

"""Stowe & Kak's procedure as the paper tells it: the whole matrix, one update at a time.

The compiled loop is tested against this, and timed beside it.
"""

import numpy as np


def store_plainly(
    patterns: np.ndarray,
    levels: np.ndarray,
    thresholds: np.ndarray,
    orders: np.ndarray,
    per_pattern: int,
    per_group: int,
) -> tuple[np.ndarray, bool]:
    """The final weights for whole-number `patterns`, and whether they store all of them."""
    others = 1 - np.eye(patterns.shape[1], dtype=np.int64)
    weight = patterns.T @ patterns * others

    def output(states: np.ndarray) -> np.ndarray:
        return levels[np.searchsorted(thresholds, states @ weight.T)]

    for order in orders:
        for _ in range(per_group):
            for pattern in patterns[order]:
                for _ in range(per_pattern):
                    error = pattern - output(pattern)
                    if not error.any():
                        break
                    weight += np.outer(error, pattern) * others
            if np.array_equal(output(patterns), patterns):
                return weight, True
    return weight, False

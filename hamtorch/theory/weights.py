"""The distribution of a Hebbian weight, which is a sum of `count` random ±1."""

import numpy as np
from scipy.special import gammaln

from hamtorch.support.case import MAX_COUNT
from hamtorch.support.checks import check_choice, check_integer


def signed_sum(terms: int) -> tuple[np.ndarray, np.ndarray]:
    """The values of a sum of `terms` random ±1, and the logarithms of their probabilities."""
    ones = np.arange(terms + 1)
    ways = gammaln(terms + 1) - gammaln(ones + 1) - gammaln(terms - ones + 1)
    return 2 * ones - terms, ways - np.logaddexp.reduce(ways)


def weight_distribution(count: int, method: str = "exact") -> tuple[np.ndarray, np.ndarray]:
    """Compute the distribution of one Hebbian weight.

    Args:
        count: The number of patterns.
        method: "exact" (binomial) or "gaussian" (the thesis's Eq. 2.2).

    Returns:
        The values -count, 2 - count, ..., count, and their probabilities, as NumPy arrays.

    Shape:
        Both arrays are (count + 1,).

    Example:
        >>> import hamtorch as ham
        >>> values, shares = ham.theory.weight_distribution(2)
        >>> values.tolist(), shares.round(2).tolist()
        ([-2, 0, 2], [0.25, 0.5, 0.25])
    """
    check_choice("method", method, ("exact", "gaussian"))
    count = check_integer("count", count, 1, MAX_COUNT[1])
    values, log_shares = signed_sum(count)
    if method == "exact":
        return values, np.exp(log_shares)
    return values, 2 / np.sqrt(2 * np.pi * count) * np.exp(-(values**2) / (2 * count))

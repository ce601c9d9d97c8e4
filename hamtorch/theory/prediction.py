"""Predicted recall and cost, by either method."""

import math

from scipy.special import log_ndtr, ndtr

from hamtorch.support.checks import check_choice
from hamtorch.theory import field, overlaps, thesis
from hamtorch.theory.weights import weight_distribution

METHODS = ("refined", "thesis")


def neuron_error(
    size: int,
    count: int,
    min_weight: float = 0,
    flips: int = 0,
    order: int = 1,
    method: str = "refined",
) -> float:
    """The probability that a given neuron is wrong after one step. "refined" is exact.

    The arguments are those of `recall_probability`.
    """
    check_choice("method", method, METHODS)
    case = thesis.predictable_case(size, count, min_weight, flips, order)
    if method == "thesis":
        return float(ndtr(-thesis.signal_to_noise(size, count, min_weight, flips, order)))
    groups = {False: case.size - case.flips, True: case.flips}
    errors = (n * field.error_probability(case, flipped) for flipped, n in groups.items() if n)
    return sum(errors) / case.size


def recall_probability(
    size: int,
    count: int,
    min_weight: float = 0,
    flips: int = 0,
    order: int = 1,
    method: str = "refined",
) -> float:
    """The probability that one synchronous step recalls a whole stored pattern.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        flips: The positions changed in the probe.
        order: 1, or 2 for an unpruned second-order memory.
        method: "refined" starts from the exact distribution of a field, allows for the overlaps
            that neurons share, and errs low. "thesis" is the published (1 - Q(C))^N.

    Example:
        >>> round(recall_probability(150, 10, min_weight=4, method="thesis"), 3)
        0.975
    """
    if method == "thesis":
        ratio = thesis.signal_to_noise(size, count, min_weight, flips, order)
        return math.exp(int(size) * log_ndtr(ratio))
    error = neuron_error(size, count, min_weight, flips, order, method)
    return overlaps.all_right(thesis.predictable_case(size, count, min_weight, flips, order), error)


def connections(size: int, count: int, min_weight: float = 0, method: str = "refined") -> float:
    """The expected connections of a first-order memory. A pair's two directions count as two."""
    check_choice("method", method, METHODS)
    case = thesis.predictable_case(size, count, min_weight, 0, 1)
    if method == "thesis":
        return case.size * thesis.kept_inputs_and_signal(case)[0]
    values, shares = weight_distribution(count)
    return case.size * case.possible_inputs * float(shares[abs(values) >= case.min_weight].sum())

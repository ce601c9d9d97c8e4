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
    """Predict the probability that a given neuron is wrong after one synchronous step.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        flips: The positions changed in the probe.
        order: 1, or 2 for an unpruned second-order memory.
        method: "refined" is exact. "thesis" is the normal tail Q(C), of `signal_to_noise`.

    Returns:
        The probability, averaged over flipped and intact neurons.

    Example:
        >>> import hamtorch as ham
        >>> round(ham.theory.neuron_error(size=100, count=15), 4)
        0.0039
    """
    check_choice("method", method, METHODS)
    case = thesis.predictable_case(size, count, min_weight, flips, order)
    if method == "thesis":
        return float(ndtr(-thesis.signal_to_noise(size, count, min_weight, flips, order)))
    expected_errors = 0.0
    for flipped, neurons in ((False, case.size - case.flips), (True, case.flips)):
        if neurons:
            expected_errors += neurons * field.error_probability(case, flipped)
    return expected_errors / case.size


def recall_probability(
    size: int,
    count: int,
    min_weight: float = 0,
    flips: int = 0,
    order: int = 1,
    method: str = "refined",
) -> float:
    """The probability that one synchronous step recalls a stored pattern exactly.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        flips: The positions changed in the probe.
        order: 1, or 2 for an unpruned second-order memory.
        method: "refined" starts from the exact distribution of a field, allows for the overlaps
            that neurons share, and errs low. "thesis" is the published (1 - Q(C))^N.

    Returns:
        The probability, over random patterns and probes.

    Example:
        >>> import hamtorch as ham
        >>> round(ham.theory.recall_probability(150, 10, min_weight=4, method="thesis"), 3)
        0.975
    """
    if method == "thesis":
        ratio = thesis.signal_to_noise(size, count, min_weight, flips, order)
        return math.exp(int(size) * log_ndtr(ratio))
    error = neuron_error(size, count, min_weight, flips, order, method)
    return overlaps.no_error_probability(
        thesis.predictable_case(size, count, min_weight, flips, order), error
    )


def connections(size: int, count: int, min_weight: float = 0, method: str = "refined") -> float:
    """Predict the connections that a pruned first-order memory keeps.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        method: "refined" is exact. "thesis" is its Eq. 2.16.

    Returns:
        The expected number. A pair's two directions count as two.

    Example:
        >>> import hamtorch as ham
        >>> round(ham.theory.connections(size=150, count=10, min_weight=4))
        7683
    """
    check_choice("method", method, METHODS)
    case = thesis.predictable_case(size, count, min_weight, 0, 1)
    if method == "thesis":
        return case.size * thesis.kept_inputs_and_signal(case)[0]
    values, shares = weight_distribution(count)
    return case.size * case.possible_inputs * float(shares[abs(values) >= case.min_weight].sum())

"""The thesis's signal-to-noise analysis (chapters II and IV)."""

import math
from typing import NamedTuple

import numpy as np

from hamtorch.support.case import Case
from hamtorch.theory.weights import weight_distribution


class WeightSignal(NamedTuple):
    """What the weights of each magnitude give a neuron on their own. Each array is (magnitudes,).

    Attributes:
        magnitude: D, for each value above zero.
        inputs: L, a neuron's expected number of such weights (Eq. 2.3).
        signal: The mean field, L D²/M (Eq. 2.10).
        noise: Its standard deviation, sqrt(L (D² - D⁴/M²)).
        ratio: C, signal over noise (Eq. 2.11).
    """

    magnitude: np.ndarray
    inputs: np.ndarray
    signal: np.ndarray
    noise: np.ndarray
    ratio: np.ndarray


def weight_signal(size: int, count: int) -> WeightSignal:
    """Compute the signal and noise that the weights of each magnitude give a neuron.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.

    Returns:
        A named tuple of arrays: each `magnitude` D above zero, a neuron's expected number of such
        `inputs` (Eq. 2.3), their mean field `signal` (Eq. 2.10), its standard deviation `noise`,
        and the `ratio` C of the two (Eq. 2.11).

    Shape:
        Each array is (magnitudes,).

    Example:
        >>> import hamtorch as ham
        >>> table = ham.theory.weight_signal(size=100, count=6)
        >>> table.magnitude.tolist(), table.inputs.round(1).tolist()
        ([2, 4, 6], [46.2, 17.0, 3.2])
    """
    case = Case(size, count)
    values, shares = weight_distribution(count, "gaussian")
    magnitude = values[values > 0]
    inputs = 2 * case.possible_inputs * shares[values > 0]
    signal = inputs * magnitude**2 / case.count
    noise = magnitude * np.sqrt(inputs * (1 - (magnitude / case.count) ** 2))
    ratio = np.divide(signal, noise, out=np.where(signal > 0, np.inf, 0), where=noise > 0)
    return WeightSignal(magnitude, inputs, signal, noise, ratio)


def largest_weight(size: int, count: int) -> float:
    """Compute the thesis's D_T (Eq. 2.12), the largest weight that a neuron expects.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.

    Returns:
        The magnitude past which a neuron expects less than one such weight.

    Example:
        >>> import hamtorch as ham
        >>> round(ham.theory.largest_weight(size=150, count=10), 1)
        9.3
    """
    case = Case(size, count)
    expected = 8 * case.possible_inputs**2 / (math.pi * case.count)
    return math.sqrt(case.count * max(0.0, math.log(expected)))


def kept_inputs_and_signal(case: Case) -> tuple[float, float]:
    """A neuron's connections (Eq. 2.16) and mean field, from the magnitudes D0 to D_T."""
    if case.min_weight == 0:
        return case.possible_inputs, case.possible_inputs
    table = weight_signal(case.size, case.count)
    top = largest_weight(case.size, case.count)
    kept = (case.min_weight <= table.magnitude) & (table.magnitude <= top)
    return float(table.inputs[kept].sum()), float(table.signal[kept].sum())


def signal_to_noise(
    size: int, count: int, min_weight: float = 0, flips: int = 0, order: int = 1
) -> float:
    """The thesis's C: a neuron's mean field over its standard deviation.

    First order: C = sqrt((N-1) m / (M - m)), where m is the share of the signal that survives
    pruning, scaled down for flipped inputs (section 4.4). Second order: Eq. 4.26.

    Args:
        size: The number of neurons, up to a million.
        count: The number of random ±1 patterns stored.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        flips: The positions changed in the probe.
        order: 1, or 2 for an unpruned second-order memory.

    Returns:
        C, which is infinite if there is no noise.

    Example:
        >>> import hamtorch as ham
        >>> ham.theory.signal_to_noise(size=101, count=5)
        5.0
    """
    case = predictable_case(size, count, min_weight, flips, order)
    size, count, flips = case.size, case.count, case.flips
    agreement = size - 2 * flips
    if order == 2:
        signal = float(agreement**2)
        variance = float((3 * size**2 - 2 * size) * (count - 1))
    else:
        share = kept_inputs_and_signal(case)[1] / (size - 1)
        inputs = ((size - flips) * (agreement - 1) + flips * (agreement + 1)) / size
        signal = inputs * share
        variance = (size - 1) * share * (count - share)
    if variance <= 0:
        return math.copysign(math.inf, signal) if signal else 0.0
    return signal / math.sqrt(variance)


def predictable_case(size: int, count: int, min_weight: float, flips: int, order: int) -> Case:
    """The checked case, if the theory covers it."""
    case = Case(size, count, min_weight, flips, order)
    if order == 2 and min_weight > 0:
        raise ValueError("there is no theory for pruned second-order memories; use simulate")
    return case

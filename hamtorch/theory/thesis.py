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
    """Signal, noise and C for each weight magnitude."""
    case = Case(size, count)
    values, shares = weight_distribution(count, "gaussian")
    magnitude, inputs = values[values > 0], 2 * case.possible_inputs * shares[values > 0]
    signal = inputs * magnitude**2 / case.count
    noise = magnitude * np.sqrt(inputs * (1 - (magnitude / case.count) ** 2))
    ratio = np.divide(signal, noise, out=np.where(signal > 0, np.inf, 0), where=noise > 0)
    return WeightSignal(magnitude, inputs, signal, noise, ratio)


def largest_weight(size: int, count: int) -> float:
    """D_T (Eq. 2.12): the magnitude past which a neuron expects less than one such weight."""
    case = Case(size, count)
    expected = 8 * case.possible_inputs**2 / (math.pi * case.count)
    return math.sqrt(case.count * max(0.0, math.log(expected)))


def kept_inputs_and_signal(case: Case) -> tuple[float, float]:
    """A neuron's connections (Eq. 2.16) and mean field, from the magnitudes D0 to D_T."""
    if case.min_weight == 0:
        return case.possible_inputs, case.possible_inputs
    each = weight_signal(case.size, case.count)
    top = largest_weight(case.size, case.count)
    kept = (case.min_weight <= each.magnitude) & (each.magnitude <= top)
    return float(each.inputs[kept].sum()), float(each.signal[kept].sum())


def signal_to_noise(
    size: int, count: int, min_weight: float = 0, flips: int = 0, order: int = 1
) -> float:
    """The thesis's C: a neuron's mean field over its standard deviation.

    First order: C = sqrt((N-1) m / (M - m)), where m is the share of the signal that survives
    pruning, scaled down for flipped inputs (section 4.4). Second order: Eq. 4.26.
    """
    case = predictable_case(size, count, min_weight, flips, order)
    size, count, flips = case.size, case.count, case.flips
    agreement = size - 2 * flips
    if order == 2:
        signal, variance = float(agreement**2), float((3 * size**2 - 2 * size) * (count - 1))
    else:
        share = kept_inputs_and_signal(case)[1] / (size - 1)
        inputs = ((size - flips) * (agreement - 1) + flips * (agreement + 1)) / size
        signal, variance = inputs * share, (size - 1) * share * (count - share)
    if variance <= 0:
        return math.copysign(math.inf, signal) if signal else 0.0
    return signal / math.sqrt(variance)


def predictable_case(size: int, count: int, min_weight: float, flips: int, order: int) -> Case:
    """The checked case, if the theory covers it."""
    case = Case(size, count, min_weight, flips, order)
    if order == 2 and min_weight > 0:
        raise ValueError("there is no theory for pruned second-order memories; use simulate")
    return case

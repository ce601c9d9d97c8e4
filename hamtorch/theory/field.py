"""The probability that one neuron is wrong, from the exact distribution of its field.

Signs are taken so that the right answer is positive. The field is then a sum of independent
integer terms, and it is wrong if negative, and half the time if zero.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len, rfft
from scipy.optimize import brentq
from scipy.special import erfcx

from hamtorch.support.case import Case
from hamtorch.theory.weights import signed_sum

# A field with more possible values than this is so fine-grained that a normal curve fits it.
_LONGEST_TRANSFORM = 2**20
# exp(-40) is below float64's precision, so a stronger tilt changes nothing.
_STRONGEST_TILT = 40.0
# Frequencies whose transform is below this are lost in the rounding of the others.
_VANISHING = 1e-25


class Term(NamedTuple):
    """`copies` independent terms that take `values` with probabilities `exp(log_shares)`."""

    values: np.ndarray
    log_shares: np.ndarray
    copies: int


def kept_weights(case: Case) -> Term:
    """One connection's part of the field: 1 + (a sum of count - 1 random ±1), or 0 if pruned."""
    others, log_shares = signed_sum(case.count - 1)
    return Term(np.where(abs(others + 1) >= case.min_weight, others + 1, 0), log_shares, 1)


def _connections(case: Case, flipped: bool) -> list[Term]:
    values, log_shares, _ = kept_weights(case)
    wrong_inputs = case.flips - 1 if flipped else case.flips
    right = Term(values, log_shares, case.size - 1 - wrong_inputs)
    return [right, Term(-values, log_shares, wrong_inputs)]


def twins_when_wrong(case: Case) -> float:
    """How many intact neurons a wrong one expects to have that match it in every pattern."""
    terms = _connections(case, flipped=False)
    intact = terms[0]
    shares, _ = _tilted(intact, _tilt_to_zero(terms))
    return intact.copies * float(shares[-1])


def error_probability(case: Case, flipped: bool) -> float:
    """The probability that a neuron, whose own input is `flipped` or not, is wrong after a step."""
    if case.order == 1:
        return _lower_tail(_connections(case, flipped))

    # Another pattern adds ±(overlap² - N), and this neuron's own input is part of the overlap.
    rest, log_shares = signed_sum(case.size - 1)
    values = np.concatenate([sign * ((rest + sign) ** 2 - case.size) for sign in (1, -1)])
    crosstalk = Term(values, np.tile(log_shares, 2) - math.log(2), case.count - 1)
    signal = np.array([(case.size - 2 * case.flips) ** 2 - case.size])
    return _lower_tail([crosstalk, Term(signal, np.zeros(1), 1)])


def _lower_tail(terms: Sequence[Term]) -> float:
    """P(sum < 0) + P(sum = 0) / 2, with full relative precision however small it is.

    A Fourier transform resolves only the middle of a distribution. Tilting each term by
    exp(-tilt × value) moves the middle to zero, and the tilt is undone afterwards.
    """
    terms = [term for term in terms if term.copies > 0]
    # Only the sum's sign matters, so a common factor can go. That shortens the transform.
    factor = max(1, math.gcd(*(int(np.gcd.reduce(term.values)) for term in terms)))
    terms = [term._replace(values=term.values // factor) for term in terms]
    tilt = _tilt_to_zero(terms)
    mean, deviation, log_scale = _moments(terms, tilt)
    if log_scale < -700:  # The probability underflows.
        return 0.0

    tilted = [_tilted(term, tilt)[0] for term in terms]
    jump = max(
        np.ptp(term.values[shares > 1e-30]) for term, shares in zip(terms, tilted, strict=True)
    )
    # Twelve deviations each way, and a few of a term's largest jumps, so that nothing wraps round.
    length = 24 * deviation + 8 * jump + 8
    if length > _LONGEST_TRANSFORM and deviation > 0:
        if mean < -30 * deviation:
            return 1.0
        scaled_tail = erfcx((tilt * deviation + mean / deviation) / math.sqrt(2)) / 2
        return math.exp(log_scale - (mean / deviation) ** 2 / 2) * float(scaled_tail)

    length = next_fast_len(int(length), real=True)
    start = round(mean) - length // 2
    stop = min(start + length, 1)
    if stop <= start:
        return 0.0
    frequencies, spectrum = _spectrum(terms, tilted, length)
    # Undoing the tilt and adding up the sums from start to stop is a geometric series.
    rates = tilt + 2j * np.pi * frequencies / length
    series = np.full_like(rates, stop - start)
    np.divide(np.expm1(rates * (start - stop)), np.expm1(-rates), out=series, where=rates != 0)
    series = series * np.exp(rates * (stop - 1))
    if stop == 1:
        series -= 0.5  # A sum of zero is wrong only half the time.
    mirrored = np.where(2 * frequencies % length == 0, 1, 2)
    tail = float((spectrum * series).real @ mirrored) / length
    return min(1.0, max(0.0, math.exp(log_scale) * tail))


def _spectrum(
    terms: Sequence[Term], tilted: Sequence[np.ndarray], length: int
) -> tuple[np.ndarray, np.ndarray]:
    """The frequencies at which the sum's transform does not vanish, and its values there.

    Many copies leave only a few dozen, however long the transform is.
    """
    transforms = [
        rfft(np.bincount(term.values % length, shares, length))
        for term, shares in zip(terms, tilted, strict=True)
    ]
    dominant = max(range(len(terms)), key=lambda index: terms[index].copies)
    frequencies = np.flatnonzero(
        abs(transforms[dominant]) > _VANISHING ** (1 / terms[dominant].copies)
    )
    powers = [
        transform[frequencies] ** term.copies
        for term, transform in zip(terms, transforms, strict=True)
    ]
    return frequencies, np.prod(powers, axis=0)


def _tilt_to_zero(terms: Sequence[Term]) -> float:
    """The tilt that brings a positive mean as near to zero as it goes."""
    if _moments(terms, 0)[0] <= 0:
        return 0.0
    if _moments(terms, _STRONGEST_TILT)[0] >= 0:
        return _STRONGEST_TILT
    return brentq(lambda tilt: _moments(terms, tilt)[0], 0, _STRONGEST_TILT, xtol=1e-18, rtol=1e-9)


def _tilted(term: Term, tilt: float) -> tuple[np.ndarray, float]:
    """The term's tilted probabilities, and the logarithm of what they were divided by."""
    logs = term.log_shares - tilt * term.values
    shares = np.exp(logs - logs.max())
    return shares / shares.sum(), float(logs.max() + np.log(shares.sum()))


def _moments(terms: Sequence[Term], tilt: float) -> tuple[float, float, float]:
    """The tilted sum's mean and standard deviation, and the logarithm of its total scale."""
    mean = variance = log_scale = 0.0
    for term in terms:
        shares, log_total = _tilted(term, tilt)
        middle = float(shares @ term.values)
        mean += term.copies * middle
        variance += term.copies * float(shares @ (term.values - middle) ** 2)
        log_scale += term.copies * log_total
    return mean, math.sqrt(variance), log_scale

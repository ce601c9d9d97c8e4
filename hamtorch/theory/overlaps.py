"""From one neuron's error to a whole pattern's, allowing for what the neurons share.

A probe has one overlap with each of the other patterns, and every neuron feels the same ones.
Large overlaps make many neurons fail together, so fewer probes fail than if neurons were
independent. Here a neuron's noise is sqrt(shared) × radius × cosine + sqrt(1 - shared) × its own
noise: the radius is the length of the vector of overlaps, and the cosine is that vector's angle
with the neuron's signs in the other patterns. Given the overlaps, neurons are independent.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainc, exprel, gammainccinv, ndtr
from scipy.stats import binom

from hamtorch.support.case import Case
from hamtorch.theory.field import kept_weights, twins_when_wrong

# The quadrature points for a cosine.
_BINS = 64
# Up to this many other patterns, a neuron's possible signs are few enough to list.
_MAX_ENUMERATED = 10
# The model takes overlaps to be normal. These two allowances keep it on the safe side of
# simulation, which experiments/theory_accuracy.py checks.
_SHARING_DISCOUNT = 0.85
_COMPETITION = 6


def no_error_probability(case: Case, error: float) -> float:
    """The probability that no neuron is wrong, if each is wrong with probability `error`."""
    if error >= 1:
        return 0.0
    # Minus the logarithm of the result, were the neurons independent.
    neg_log = -case.size * math.log1p(-error)
    competitors = case.size
    bound = 1 - case.size * error
    if case.order == 1 and case.count - 2 < case.min_weight <= case.count <= 30:
        competitors = min(case.size, 2**case.count)
        bound = max(bound, _clique_bound(case))
    elif 1e-18 < error < 0.25:
        neg_log = min(neg_log, _neg_log_recall(case, error))
    # In a small network, one neuron's luck is another's loss: they share a fixed set of signs.
    return max(bound, math.exp(-neg_log * (1 + _COMPETITION * neg_log / competitors)))


def _neg_log_recall(case: Case, error: float) -> float:
    """Minus the logarithm of the probability that no neuron is wrong."""
    overlaps, shared = _sharing(case)
    if overlaps < 1:
        return math.inf
    cosines, directions = _cosines(overlaps)
    radii, likelihood = _radii(overlaps)
    # A neuron's own signs are part of the overlaps, so long overlaps also lend it some signal.
    feedback = (radii**2 - overlaps) / math.sqrt(overlaps * case.size) if case.order == 1 else 0
    common = math.sqrt(shared) * (np.outer(cosines, radii) - feedback)

    def errors(signal: float) -> np.ndarray:
        return directions @ ndtr((common - signal) / math.sqrt(1 - shared))

    def excess(signal: float) -> float:
        return math.log(max(errors(signal).mean(0) @ likelihood, 1e-300) / error)

    # The signal is set so that one neuron's error stays exactly `error`.
    given_overlaps = errors(brentq(excess, -20, 20, xtol=1e-6)).clip(max=1 - 1e-16)
    # Neurons that match in every pattern also share the rest of their noise, and fail as one.
    twins = twins_when_wrong(case) if case.order == 1 and case.flips < case.size else 0
    distinct = case.size * exprel(-twins) ** (_SHARING_DISCOUNT - shared)
    failure = -np.expm1(distinct * np.log1p(-given_overlaps)).mean(0) @ likelihood
    return -math.log1p(-failure) if failure < 1 else math.inf


def _clique_bound(case: Case) -> float:
    """A lower bound for when only weights of magnitude `count` are kept.

    The network then falls into cliques of neurons that agree, or disagree, in every pattern. A
    clique fails as one, when too many of its members are flipped.
    """
    cliques = 2 ** (case.count - 1)
    flipped = np.arange(case.flips + 1)
    intact = binom(case.size - case.flips, 1 / cliques)
    # Intact members need a majority without their own vote; a tie goes right half the time.
    outvoted = intact.cdf(flipped) - intact.pmf(0) * np.select(
        [flipped == 0, flipped == 1], [1, 0.5]
    )
    tied = intact.pmf(flipped + 1) * (1 - 0.5 ** (flipped + 1))
    return 1 - cliques * float(binom.pmf(flipped, case.flips, 1 / cliques) @ (outvoted + tied))


def _sharing(case: Case) -> tuple[int, float]:
    """How many overlaps there are, and the share of a field's variance that they explain."""
    if case.order == 2:
        # Squared overlaps vary in total size as much as a seventh as many normal ones would.
        overlaps = max(case.count // 7, _MAX_ENUMERATED + 1) if case.count > 1 else 0
        return overlaps, _SHARING_DISCOUNT
    values, log_shares, _ = kept_weights(case)
    shares = np.exp(log_shares)
    others = np.arange(1 - case.count, case.count, 2)
    variance = shares @ (values - shares @ values) ** 2
    if variance < 1e-300:
        return 0, 0.0
    overlaps = case.count - 1
    covariance = shares @ (values * others)
    return overlaps, _SHARING_DISCOUNT * covariance**2 / (variance * overlaps)


@lru_cache(maxsize=64)
def _cosines(overlaps: int) -> tuple[np.ndarray, np.ndarray]:
    """Cosines (bins,), and their probabilities (directions, bins) for the overlaps' directions."""
    reach = min(1.0, 11 / math.sqrt(overlaps))
    edges = np.linspace(-reach, reach, _BINS + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    if overlaps > _MAX_ENUMERATED:
        # Every direction looks alike. The upper tail mirrors the lower, which keeps its precision.
        lower = np.diff(
            betainc((overlaps - 1) / 2, (overlaps - 1) / 2, (1 + edges[: _BINS // 2 + 1]) / 2)
        )
        return middles, np.concatenate([lower, lower[::-1]])[None]
    # A fixed sample of directions serves as the quadrature rule.
    directions = np.random.default_rng(0).standard_normal((128, overlaps))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) * math.sqrt(overlaps)
    signs = 1 - 2 * (np.arange(2**overlaps)[:, None] >> np.arange(overlaps) & 1)
    counts = [np.histogram(row.clip(-1, 1), edges)[0] for row in directions @ signs.T]
    return middles, np.array(counts) / 2**overlaps


@lru_cache(maxsize=64)
def _radii(overlaps: int) -> tuple[np.ndarray, np.ndarray]:
    """Lengths of a standard normal vector, far into the tail, and their probabilities."""
    scores = np.linspace(-4.5, 10, 48)
    likelihood = np.exp(-(scores**2) / 2)
    return np.sqrt(2 * gammainccinv(overlaps / 2, ndtr(-scores))), likelihood / likelihood.sum()

"""95% confidence intervals for shares."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(share: float, trials: float) -> tuple[float, float]:
    """Wilson's interval for a `share` of independent `trials`. It has width even at 0 and 1."""
    pull = _Z**2 / trials
    half = math.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = ((share + pull / 2 + side) / (1 + pull) for side in (-half, half))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def interval_from_moments(share: float, variance: float, networks: int) -> tuple[float, float]:
    """The interval for a mean `share`, from the sample variance of the networks' own shares.

    Probes of one network are correlated, so the spread among networks decides how many
    independent trials they are worth. Where they show no spread, each counts as one.
    """
    spread_shows = networks > 1 and variance > 1e-15
    if not spread_shows:
        return wilson_interval(share, networks)
    # Student's t quantile, by the first terms of its series, widens the interval for few networks.
    widening = 1 + (_Z**2 + 1) / (4 * (networks - 1)) + 1.44 / (networks - 1) ** 2
    return wilson_interval(share, max(1.0, networks * share * (1 - share) / variance / widening**2))


def interval_across(shares: ArrayLike) -> tuple[float, float]:
    """The interval for the mean of `shares`, which holds one share for each network."""
    values = np.asarray(shares, dtype=np.float64).ravel()
    variance = float(values.var(ddof=1)) if len(values) > 1 else 0.0
    return interval_from_moments(float(values.mean()), variance, len(values))

"""95% confidence intervals for shares."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(share: float, trials: float) -> tuple[float, float]:
    """Wilson's interval for a `share` of independent `trials`. It has width even at 0 and 1."""
    pull = _Z**2 / trials
    half = math.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = ((share + pull / 2 + side) / (1 + pull) for side in (-half, half))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def interval_from_moments(
    share: float, variance: float, networks: int, independent_each: int = 1
) -> tuple[float, float]:
    """The interval for a mean `share`, from the sample variance of the networks' own shares.

    Probes of one network are correlated, so the spread among networks decides how many
    independent trials they are worth. If they show none, each is worth `independent_each`.
    """
    if networks == 1 or variance < 1e-15:
        return wilson_interval(share, networks * independent_each)
    # Student's t over the normal quantile, by its series, widens the interval for few networks.
    widening = 1 + (_Z**2 + 1) / (4 * (networks - 1)) + 1.44 / (networks - 1) ** 2
    return wilson_interval(share, max(1.0, networks * share * (1 - share) / variance / widening**2))


class Share(NamedTuple):
    """A measured fraction and its 95% interval."""

    mean: float
    interval: tuple[float, float]


def share_across(shares: ArrayLike, independent_each: int = 1) -> Share:
    """The mean of `shares`, which holds one share for each network, and its interval."""
    values = np.asarray(shares, dtype=np.float64).ravel()
    mean, variance = float(values.mean()), float(values.var(ddof=1)) if len(values) > 1 else 0.0
    return Share(mean, interval_from_moments(mean, variance, len(values), independent_each))

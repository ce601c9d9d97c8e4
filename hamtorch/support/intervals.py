"""95% confidence intervals for shares."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(share: float, trials: float) -> tuple[float, float]:
    """Wilson's interval for a `share` of independent `trials`. It has width even at 0 and 1."""
    return _score_interval(share, _Z**2 * share * (1 - share) / trials, trials)


def interval_from_moments(
    share: float, variance: float, networks: int, trials_per_network: int = 1
) -> tuple[float, float]:
    """The interval for a mean `share`, from the sample `variance` of the networks' own shares.

    Probes of one network are correlated, so the networks are the sample. Their spread alone would
    give no width at 100%, and too little near it, where a network that fails outright is too rare
    to have been seen. So this is a score interval, like Wilson's: each end uses the variance that
    would hold if the mean lay there because of such unseen networks. It is continuous in `share`
    and `variance`, and narrowest at 0 and 100%, where it is Wilson's interval.

    Args:
        share: The mean of the networks' shares.
        variance: Their unbiased sample variance. It is ignored for one network.
        networks: How many there are.
        trials_per_network: How many of one network's outcomes are known to be independent.
            With 1, all of a network's probes may fail together.
    """
    trials = networks * trials_per_network
    if networks == 1:
        return wilson_interval(share, trials)
    # Imported here because SciPy is slow to load, and a single memory's recall does not need it.
    from scipy.special import stdtrit

    student_t = float(stdtrit(networks - 1, 0.975))
    return _score_interval(share, student_t**2 * max(variance, 0.0) / networks, trials)


def _score_interval(share: float, squared_margin: float, trials: float) -> tuple[float, float]:
    """Widen a `squared_margin` of error, as observed, by the outcomes that `trials` could miss.

    Mixing failures into the sample until its mean p falls by d changes the squared margin to
    `squared_margin` (1 - d/p) + z² d (p - d) / `trials`. The lower end is where that equals d².
    The upper end mixes in successes alike. For a binomial margin, these are Wilson's ends.
    """
    unseen = _Z**2 / trials

    def distance(room: float) -> float:
        if room <= 0:
            return 0.0
        linear = unseen * room - squared_margin / room
        root = math.sqrt(linear**2 + 4 * (1 + unseen) * squared_margin)
        return min(room, (linear + root) / (2 * (1 + unseen)))

    return share - distance(share), share + distance(1 - share)


class Share(NamedTuple):
    """A measured fraction and its 95% interval."""

    mean: float
    interval: tuple[float, float]


def share_across(shares: ArrayLike, trials_per_network: int = 1) -> Share:
    """The mean of `shares`, which holds one share for each network, and its interval.

    If a network's probes are independent trials, give their number as `trials_per_network`.
    """
    values = np.asarray(shares, dtype=np.float64).ravel()
    mean = float(values.mean())
    variance = float(values.var(ddof=1)) if len(values) > 1 else 0.0
    if trials_per_network > 1:
        # A few networks can agree by chance more closely than independent trials allow.
        variance = max(variance, mean * (1 - mean) / trials_per_network)
    return Share(mean, interval_from_moments(mean, variance, len(values), trials_per_network))

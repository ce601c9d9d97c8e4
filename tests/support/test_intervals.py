import numpy as np
import pytest
from scipy import stats

from hamtorch.support.intervals import share_across, wilson_interval

PROBES = 20


def width(shares, trials_per_network=1):
    low, high = share_across(shares, trials_per_network).interval
    return high - low


@pytest.mark.parametrize("hits", [0, 1, 81, 100])
def test_wilsons_interval_is_scipys(hits):
    expected = stats.binomtest(hits, 100).proportion_ci(method="wilson")
    assert wilson_interval(hits / 100, 100) == pytest.approx(tuple(expected))
    assert share_across([hits / 100], 100).interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize("networks", [5, 50, 500])
@pytest.mark.parametrize("trials_per_network", [1, PROBES])
def test_intervals_narrow_steadily_towards_100_percent(networks, trials_per_network):
    hits, widths = np.full(networks, PROBES), []
    for miss in range(networks // 2 + 1):
        widths.append(width(hits / PROBES, trials_per_network))
        hits[miss] -= 1
    ratios = np.divide(widths[1:], widths[:-1])
    assert (ratios > 1).all()
    # With independent probes it is Wilson's, which widens by about half at the first miss.
    assert ratios.max() < (1.1 if trials_per_network == 1 else 1.7)


@pytest.mark.parametrize("networks", [5, 40, 500])
@pytest.mark.parametrize("truth", [0.5, 0.8, 0.98, 0.997])
@pytest.mark.parametrize("correlation", [0.001, 0.2, 0.99])
def test_intervals_cover_the_truth_when_probes_are_correlated(networks, truth, correlation):
    random, total = np.random.default_rng(0), 1 / correlation - 1
    chances = random.beta(truth * total, (1 - truth) * total, (400, networks))
    shares = random.binomial(PROBES, chances) / PROBES
    # Where networks fail outright this is Wilson's interval, which dips to 84% near the ends.
    least = 0.84 if correlation > 0.9 else 0.95
    assert np.mean([low <= truth <= high for _, (low, high) in map(share_across, shares)]) >= least


def test_intervals_cover_a_rare_network_that_fails_outright_among_many_small_misses():
    random = np.random.default_rng(0)
    shares = random.binomial(PROBES, 0.997 * (random.random((400, 50)) > 0.02)) / PROBES
    intervals = [share_across(row).interval for row in shares]
    assert np.mean([low <= 0.997 * 0.98 <= high for low, high in intervals]) >= 0.95


def test_with_many_networks_the_interval_is_little_wider_than_students():
    random = np.random.default_rng(0)
    shares = random.binomial(PROBES, random.beta(4, 1, 500)) / PROBES
    low, high = stats.ttest_1samp(shares, 0).confidence_interval()
    assert 1 < width(shares) / (high - low) < 1.2

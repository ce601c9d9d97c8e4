"""Whether a probe singles its answer out from the closest rivals.

No one distance could tell, as a noisy copy is often farther from its pattern than a stranger is.
But a damaged copy sides with its pattern against every rival, and a stranger lies between them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hamtorch.maths.widening import Array, covariance

# An answer is clear if both measures give it this support: the probe is then about twice as far
# along from each rival as it has left to go.
CLEAR_SUPPORT = 0.3
# Damage such as dimming defeats one measure, so the other may suffice alone, at a higher bar.
SOLE_SUPPORT = 0.4
# A weak correlation or one of few positions can lead by chance. So the probe's counts as at least
# this, and a rival as this many positions less alike than it is.
MIN_CORRELATION, EXTRA_POSITIONS = 0.5, 2
# Unrelated patterns have a `distance` of about 0.5 in two levels, and a larger one in more.
MAX_BINARY_DISTANCE = 1 / 3
MAX_DISTANCE = 0.5


def support(
    codes: Tensor, mask: Tensor | None, patterns: Tensor, answer: Tensor, rivals: Tensor
) -> Tensor:
    """How far each probe lies on its answer's side of each rival, by two measures, within `mask`.

    It is 1 at the answer, 0 halfway and -1 at the rival. For probe y, answer w and rival r:

    - by Manhattan distance, (d(y, r) - d(y, w)) / d(w, r);
    - by correlation, (c(y, w) - c(y, r)) / (max(c(y, w), ½) × (1 - c(w, r)) + 2 / positions),
      which noise and changes of brightness or contrast leave near 1.

    Shape:
        `codes` and `mask`: (rows, size). `patterns`: (count, size). `answer`: (rows,).
        `rivals`: (rows, length). Output: (rows, length, 2).
    """
    probes = codes.double()
    weights = torch.ones_like(probes) if mask is None else mask.double()
    answers = patterns[answer].double()

    def compare(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        variances = covariance(first, first, weights) * covariance(second, second, weights)
        correlation = covariance(first, second, weights) / variances.clamp_min(1).sqrt()
        return ((first - second).abs() * weights).sum(1), correlation

    distance, correlation = compare(probes, answers)
    slack = EXTRA_POSITIONS / weights.sum(1).clamp_min(1)
    supports = []
    for column in rivals.unbind(1):
        rival = patterns[column].double()
        rival_distance, rival_correlation = compare(probes, rival)
        separation, likeness = compare(answers, rival)
        expected_lead = correlation.clamp_min(MIN_CORRELATION) * (1 - likeness) + slack
        by_distance = (rival_distance - distance) / separation.clamp_min(1)
        supports.append(
            torch.stack([by_distance, (correlation - rival_correlation) / expected_lead], 1)
        )
    return torch.stack(supports, 1)


def is_supported(
    codes: Array,
    seen: Array,
    mask: Array,
    patterns: Array,
    answer: Array,
    rivals: Array,
    groups: Array,
    if_unopposed: Array,
    support: Callable[..., Array],
) -> Array:
    """Whether each answer is clear of its rivals, or has `SOLE_SUPPORT` within `mask`.

    Args:
        codes: Those of the probes, (rows, size).
        seen: Which positions count, (rows, size).
        mask: Those of them that are `widening.detail`.
        patterns: The codes of the patterns, (count, size).
        answer: Each probe's pattern, (rows,).
        rivals: Other patterns that are near the probe, (rows, length).
        groups: The same number for patterns of one output, which are no rivals, (count,).
        if_unopposed: The result for a probe that has no rival left, (rows,).
        support: The function above, or its kernel.

    Returns:
        Booleans, (rows,).
    """
    overall = support(codes, seen, patterns, answer, rivals)
    is_rival = groups[rivals] != groups[answer][:, None]
    ignored = ~is_rival[:, :, None]
    is_clear = ((overall >= CLEAR_SUPPORT) | ignored).all(1).all(1)
    in_detail = support(codes, mask, patterns, answer, rivals)
    suffices = ((in_detail >= SOLE_SUPPORT) | ignored).all(1)
    allows = ((in_detail > -CLEAR_SUPPORT) | ignored).all(1)
    # A probe that is darker than every pattern lies beyond the darkest, whatever it shows.
    has_sole_support = suffices[:, 1] | (suffices[:, 0] & allows[:, 1])
    return (is_clear | has_sole_support) & (is_rival.any(1) | if_unopposed)


def is_far(distance: Tensor, two_levels: bool) -> Tensor:
    """Whether each `distance`, from 0 to 1, is near that of an unrelated pattern."""
    return distance > (MAX_BINARY_DISTANCE if two_levels else MAX_DISTANCE)

"""The range over which each position of a set of patterns is measured.

Spans are kept as halves throughout, because that of two finite values may itself overflow.
"""

import torch
from torch import Tensor

from hamtorch.maths.matching import Coding
from hamtorch.patterns.levels import Levels

# Ranges and repeats are estimated on samples of these sizes, so that no large set is sorted.
_SAMPLE_ROWS = 1024
_SAMPLE_VALUES = 2**16
# This share of a column's values at either end may be outliers; but of fewer rows, none is.
_OUTLIER_SHARE = 0.02
_MIN_ROWS_FOR_OUTLIERS = 8
# A column is narrow if the shared range is this many times its own: it would get under 8 codes.
_NARROW_COLUMN = 32
# All columns get their own range if the shared one is this many times the median column's, which
# would get under 32 codes.
_NARROW_MEDIAN = 8
# Neighbouring samples of a signal are on the same side of their medians in this share of patterns,
# where unrelated columns are in half. Fewer columns than this can be so by chance.
_SIGNAL_AGREEMENT, _MIN_SIGNAL_COLUMNS = 0.75, 32


def coding_of(patterns: Tensor, levels: Levels | None) -> Coding:
    """The coding for `patterns` (count, *shape), which are on the CPU: min-max scaling.

    Positions share one range where theirs are alike, as in pictures and embeddings, or where they
    are samples of one signal, since noise is then alike too. The columns of a table of mixed units
    each get their own.
    """
    top = Coding.top_for(levels is not None and len(levels) == 2)
    bytelike = _is_bytelike(patterns) if levels is None else len(levels) <= 256
    is_picture = bytelike and patterns.ndim > 2
    if top == 1 or is_picture:
        values = patterns if levels is None else levels.values.cpu()
        low, high = values.aminmax()
        return _coding_between(low.double().view(1), high.double().view(1), top)

    low, high = _robust_ranges(patterns.flatten(1))
    half_spans = high / 2 - low / 2
    shared_half_span = high.max() / 2 - low.min() / 2
    varies = half_spans > 0
    median_half_span = half_spans[varies].median() if varies.any() else shared_half_span
    narrow = varies & (_NARROW_COLUMN * half_spans < shared_half_span)
    is_median_narrow = _NARROW_MEDIAN * median_half_span < shared_half_span
    if (is_median_narrow or narrow.any()) and _is_signal(patterns.flatten(1), half_spans):
        return _coding_between(low.amin(0, keepdim=True), high.amax(0, keepdim=True), top)
    if is_median_narrow:
        # A constant column has no range, so it borrows the median one.
        return _coding_between(low, torch.where(varies, high, low + 2 * median_half_span), top)
    if narrow.any() and not bytelike:
        low = torch.where(narrow, low, low.min())
        high = torch.where(narrow, high, high.max())
        return _coding_between(low, high, top)
    return _coding_between(low.amin(0, keepdim=True), high.amax(0, keepdim=True), top)


def exceeds_range(coding: Coding, rows: Tensor, share: float) -> bool:
    """Whether any of `rows` (count, size) is outside its range by more than this `share` of it."""
    scaled = coding.scaled(rows) / coding.top
    return bool(((scaled < -share) | (scaled > 1 + share)).any())


def range_ends(coding: Coding) -> Tensor:
    """The values of the lowest and the highest code, (2, 1) or (2, size)."""
    return torch.stack([coding.low, coding.low + coding.top / coding.gain])


def _is_signal(rows: Tensor, half_spans: Tensor) -> bool:
    """Whether most columns move with the next and have a like range, as the bins of a spectrum do.

    A range of their own would blow the noise in a signal's quiet parts up until it decides.
    """
    sample = _sample_of(rows).double()
    if len(sample) < _MIN_ROWS_FOR_OUTLIERS or sample.shape[1] < _MIN_SIGNAL_COLUMNS:
        return False
    is_high = sample > sample.median(0).values
    agreements = (is_high[:, 1:] == is_high[:, :-1]).double().mean(0)
    ratios = (half_spans[1:] / half_spans[:-1]).log2().abs()
    return bool(((agreements > _SIGNAL_AGREEMENT) & (ratios < 1)).double().mean() > 1 / 2)


def _sample_of(rows: Tensor) -> Tensor:
    return rows[:: -(-len(rows) // _SAMPLE_ROWS)]


def _is_bytelike(patterns: Tensor) -> bool:
    """Whether values repeat as those of 8-bit data do, whatever it was divided by."""
    sample = patterns.flatten()[:: patterns.numel() // _SAMPLE_VALUES + 1]
    return len(sample.unique()) <= min(256, len(sample) // 2)


def _robust_ranges(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's low and high, without outliers that would squeeze the rest into one code.

    As with Tukey's fences, a range reaches past two quantiles by a share of their distance: half.
    """
    minimum = rows.amin(0).double()
    maximum = rows.amax(0).double()
    sample = _sample_of(rows)
    if len(sample) < _MIN_ROWS_FOR_OUTLIERS:
        return minimum, maximum
    ordered = sample.sort(0).values
    outliers = max(1, round(_OUTLIER_SHARE * len(sample)))
    low = ordered[outliers].double()
    high = ordered[-1 - outliers].double()
    half_span = high / 2 - low / 2
    return (
        torch.where(half_span > 0, (low - half_span).maximum(minimum), minimum),
        torch.where(half_span > 0, (high + half_span).minimum(maximum), maximum),
    )


def _coding_between(low: Tensor, high: Tensor, top: int) -> Coding:
    """The coding that takes `low` to 0 and `high` to `top`. An empty range counts as one unit."""
    half_span = high / 2 - low / 2
    gain = top / 2 / torch.where(half_span > 0, half_span, 0.5)
    return Coding(low.clone(), gain.clamp_max(torch.finfo(gain.dtype).max), top)

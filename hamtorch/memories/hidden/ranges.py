"""The range over which each position of a set of patterns is measured."""

import torch
from torch import Tensor

from hamtorch.maths.matching import Coding
from hamtorch.patterns.levels import Levels

_SAMPLE_ROWS, _SAMPLE_VALUES = 1024, 2**16
_TAIL = 0.02


def coding_of(patterns: Tensor, levels: Levels | None) -> Coding:
    """The coding for `patterns` (count, *shape) on the CPU.

    Positions share one range where theirs are alike, as in pictures and embeddings, since noise
    is then alike too. The columns of a table of mixed units each get their own.
    """
    top = Coding.top_for(levels is not None and len(levels) == 2)
    bytelike = _is_bytelike(patterns) if levels is None else len(levels) <= 256
    if top == 1 or (bytelike and patterns.ndim > 2):
        low, high = (patterns if levels is None else levels.values.cpu()).aminmax()
        return _over(low.double().view(1), high.double().view(1), top)
    low, high = _usual_ranges(patterns.flatten(1))
    spans, whole = high / 2 - low / 2, high.max() / 2 - low.min() / 2
    typical = spans[spans > 0].median() if spans.any() else whole
    own = (spans > 0) & (32 * spans < whole) & (not bytelike)
    if 8 * typical < whole:
        return _over(low, torch.where(spans > 0, high, low + 2 * typical), top)
    if own.any():
        return _over(torch.where(own, low, low.min()), torch.where(own, high, high.max()), top)
    return _over(low.amin(0, keepdim=True), high.amax(0, keepdim=True), top)


def _is_bytelike(patterns: Tensor) -> bool:
    """Whether values repeat as those of 8-bit data do, whatever it was divided by."""
    sample = patterns.flatten()[:: patterns.numel() // _SAMPLE_VALUES + 1]
    return len(sample.unique()) <= min(256, len(sample) // 2)


def _usual_ranges(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's range, without outliers that would squeeze the rest into one code."""
    least, most = rows.amin(0).double(), rows.amax(0).double()
    sample = rows[:: -(-len(rows) // _SAMPLE_ROWS)]
    if len(sample) < 8:
        return least, most
    ordered, tail = sample.sort(0).values, max(1, round(_TAIL * len(sample)))
    low, high = ordered[tail].double(), ordered[-1 - tail].double()
    slack = high / 2 - low / 2
    return (
        torch.where(slack > 0, (low - slack).maximum(least), least),
        torch.where(slack > 0, (high + slack).minimum(most), most),
    )


def _over(low: Tensor, high: Tensor, top: int) -> Coding:
    # In halves, because the span of two finite values may itself overflow.
    half = high / 2 - low / 2
    gain = (top / 2 / torch.where(half > 0, half, 0.5)).clamp_max(torch.finfo(half.dtype).max)
    return Coding(low.clone(), gain, top)

"""The rule by which hidden neurons compete, in plain torch. The CPU kernels must agree with it.

1. Each value of a probe becomes a whole code: `Coding.encode`.
2. A neuron's score is the sum of min(|code - expected|, cap) over its own inputs: `scores`.
3. The few lowest scores make the shortlist: `shortlist`.
4. The shortlisted patterns are compared with the probe at every position: `nearest`.

Every sum is of whole numbers, so no order of summing decides a result. Ties go to the lower index.
"""

from functools import reduce
from operator import add, and_
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.patterns.precision import field_dtype

# With the codes 0 to 255, an error counts in full from 72. Less loses Gaussian noise, and more
# loses covered regions.
_BYTE_TOP, _BYTE_CAP = 255, 72
FULL_ERROR = _BYTE_CAP / _BYTE_TOP
# The last comparison counts in these parts of a code, to tell close continuous patterns apart.
FINE = 256
# It caps errors at twice the cap. A position counts DETAIL times as much as one that ends a run of
# RUN equal values.
DETAIL, RUN = 8, 5
_BLOCK_VALUES = 2**22
# In the soft choice, being wrong on a tenth more of its inputs leaves a neuron a third the say.
_SHARPNESS = 12


class Coding(NamedTuple):
    """How values become codes: (value - low) × gain, rounded and held within 0 to `top`.

    `low` and `gain` have one entry for all positions, or one for each. `top` is 1 for two
    levels, and otherwise 255.
    """

    low: Tensor
    gain: Tensor
    top: int

    @staticmethod
    def top_for(two_levels: bool) -> int:
        """The highest code."""
        return 1 if two_levels else _BYTE_TOP

    @property
    def cap(self) -> int:
        """The most that one position can cost, in codes."""
        return min(self.top, _BYTE_CAP)

    def scaled(self, rows: Tensor) -> Tensor:
        """`rows` (*, size) in units of a code, not yet rounded."""
        wide = field_dtype(rows.device)
        return (rows.to(wide) - self.low.to(wide)) * self.gain.to(wide)

    def encode(self, rows: Tensor) -> Tensor:
        """The codes of `rows` (*, size), as uint8. Halfway takes the lower one."""
        return (self.scaled(rows) - 0.5).ceil().clamp(0, self.top).to(torch.uint8)

    def weights(self, codes: Tensor) -> Tensor:
        """`codes` as weights from -1 to 1."""
        return codes.float() * (2 / self.top) - 1

    def rounded(self, weight: Tensor) -> Tensor:
        """The code nearest to each weight, as uint8."""
        codes = ((weight.float() + 1) * (self.top / 2)).round()
        return torch.where(codes > 0, codes, 0).clamp(0, self.top).to(torch.uint8)


class Match(NamedTuple):
    """For each probe: the winner, and the sum of its capped errors, in 1/FINE of a code."""

    winner: Tensor
    errors: Tensor


def capped_costs(codes: Tensor, expected: Tensor, cap: int) -> Tensor:
    """What each input adds to its neuron's score."""
    return (codes.int() - expected.int()).abs().clamp(0, cap)


def scores(
    codes: Tensor, known: Tensor | None, sources: Tensor, expected: Tensor, cap: int
) -> Tensor:
    """Each neuron's score (rows, neurons) on `codes` (rows, size). Lower is better.

    With a mask it is the mean cost of the known inputs and of one more at half the cap, so that a
    neuron with hardly any known input does not win by that.
    """
    costs = capped_costs(codes[:, sources], expected, cap)
    if known is None:
        return costs.sum(-1)
    seen = known[:, sources]
    return (2 * (costs * seen).sum(-1) + cap).float() / ((seen.sum(-1) + 1) * cap).float()


def shortlist(
    codes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    expected: Tensor,
    cap: int,
    length: int,
    rows: int,
) -> Tensor:
    """The `length` neurons of lowest score, best first, in blocks that suit this many `rows`."""
    count, fan_in = map(int, sources.shape)
    step = max(1, _BLOCK_VALUES // (rows * fan_in))
    best: list[Tensor] = []
    for first in range(0, count, step):
        block = slice(first, min(first + step, count))
        found = scores(codes, known, sources[block].long(), expected[block], cap)
        # The bits of positive floats sort as the floats do.
        ranks = found if known is None else found.view(torch.int32).long()
        places = torch.arange(block.start, block.stop, device=codes.device)
        both = torch.cat([*best, ranks * count + places], 1)
        best = [both.topk(min(length, block.stop), largest=False).values]
    return best[0] % count


def nearest(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    coding: Coding,
    rows: int,
) -> Match:
    """Of each probe's `candidates` (rows or 1, few), the pattern nearest to it on known positions.

    A value that equals the four before it counts less: covered regions are flat, and would
    otherwise elect the blankest pattern. That is not done with a mask, or for two levels.
    """
    wide, (count, size) = field_dtype(probes.device), map(int, patterns.shape)
    values, step = probes.to(wide).unsqueeze(1), max(1, _BLOCK_VALUES // (rows * size))
    weights = torch.full_like(values, DETAIL, dtype=torch.long)
    if known is None and coding.top > 1 and size >= RUN:
        ends = values[..., RUN - 1 :]
        flat = reduce(
            and_, (values[..., at : at + size - RUN + 1] == ends for at in range(RUN - 1))
        )
        weights = torch.cat([weights[..., : RUN - 1], torch.where(flat, 1, DETAIL)], -1)
    summed, weighted = [], []
    for some in candidates.split(step, 1):
        gaps = (values - patterns[some].to(wide)).abs()
        if known is not None:
            gaps = torch.where(known.unsqueeze(1), gaps, 0)
        errors = ((gaps * coding.gain.to(wide)).clamp(0, 2 * coding.cap) * FINE).ceil().long()
        summed.append(errors.clamp_max(FINE * coding.cap).sum(-1))
        weighted.append((errors * weights).sum(-1))
    ranks = torch.cat(weighted, 1) * count + candidates
    place = ranks.argmin(1, keepdim=True)
    return Match(ranks.gather(1, place)[:, 0] % count, torch.cat(summed, 1).gather(1, place)[:, 0])


def soft_output(
    probes: Tensor,
    sources: Tensor,
    weight: Tensor,
    outputs: Tensor,
    candidates: Tensor,
    coding: Coding,
) -> Tensor:
    """A smooth stand-in for the winner's row of `outputs`: a softmax over the `candidates`.

    An input costs d² / (d² + (cap / 2)²), which has a slope even where the capped cost has none.
    """
    dtype = torch.promote_types(weight.dtype, torch.float32)
    if probes.dtype == torch.float64 or outputs.dtype == torch.float64:
        dtype = torch.float64
    codes = coding.scaled(probes).clamp(-coding.top, 2 * coding.top).to(dtype)
    places = sources[candidates].long().expand(codes.shape[0], -1, -1)
    seen = codes.gather(1, places.flatten(1)).view(places.shape)
    squares = (seen - (weight[candidates].to(dtype) + 1) * (coding.top / 2)).square()
    costs = (squares / (squares + (coding.cap / 2) ** 2)).mean(-1)
    shares = (-_SHARPNESS * costs).softmax(-1)
    # One candidate at a time, so that long patterns are never held in that many copies.
    pairs = zip(shares.unbind(1), candidates.unbind(1), strict=True)
    return reduce(add, (share.unsqueeze(1) * outputs[neurons] for share, neurons in pairs))

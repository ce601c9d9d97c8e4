"""The pruned search, in which hidden neurons compete. The CPU kernels must agree with it.

It is a nearest-neighbour search in two stages, a cheap filter and an exact re-ranking:

1. Each value of a probe is quantised to an integer code: `Coding.encode`.
2. A neuron's score is the truncated L1 distance on its own inputs, the sum of
   min(|code - expected|, cap): `scores`.
3. The lowest scores make the shortlist: `shortlist`.
4. The shortlisted patterns are compared with the probe at every position: `check`.

Every sum is of integers, so no order of summing decides a result. Ties go to the lower index.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.patterns.precision import field_dtype

BYTE_TOP = 255
# Patterns of these dtypes can be their own codes.
CODE_DTYPES = (torch.uint8, torch.bool)
# With the codes 0 to 255, an error counts in full from here. A lower cap recalls less under
# Gaussian noise, and a higher one recalls less when a region is covered.
_BYTE_CAP = 72
# The share of the range from which an error counts in full.
FULL_ERROR = _BYTE_CAP / BYTE_TOP
# `check` counts errors in these fractions of a code, to tell close continuous patterns apart.
STEPS_PER_CODE = 256
# A value is flat if it ends a run of FLAT_RUN equal values. Covered regions are flat, and would
# elect the blankest pattern, so `check` counts other values DETAIL_WEIGHT times as much.
FLAT_RUN = 5
DETAIL_WEIGHT = 8
# The values in one temporary tensor: 32 MB in float64.
BLOCK_VALUES = 2**22
# The softmax's inverse temperature. A neuron that is wrong on a tenth more of its inputs gets
# exp(-1.2), or about a third, of the weight.
_INVERSE_TEMPERATURE = 12


class Coding(NamedTuple):
    """How values become codes: (value - low) × gain, rounded and clamped from 0 to `top`.

    Attributes:
        low: The value of code 0: (1,) for all positions, or (size,).
        gain: The codes in one unit of value, in the shape of `low`.
        top: The highest code: 1 for two levels, and otherwise 255.
    """

    low: Tensor
    gain: Tensor
    top: int

    @staticmethod
    def top_for(two_levels: bool) -> int:
        """The highest code."""
        return 1 if two_levels else BYTE_TOP

    @property
    def cap(self) -> int:
        """The most that one position can cost, in codes."""
        return min(self.top, _BYTE_CAP)

    @property
    def is_identity(self) -> bool:
        """Whether every value from 0 to `top` is its own code."""
        return bool((self.low == 0).all() and (self.gain == 1).all())

    def at(self, positions: Tensor, size: int) -> "Coding":
        """The coding of values that were gathered at these `positions`, out of `size`."""
        return Coding(self.low.expand(size)[positions], self.gain.expand(size)[positions], self.top)

    def scaled(self, rows: Tensor) -> Tensor:
        """`rows` (*, size) in units of a code, not yet rounded."""
        dtype = field_dtype(rows.device)
        return (rows.to(dtype) - self.low.to(dtype)) * self.gain.to(dtype)

    def encode(self, rows: Tensor) -> Tensor:
        """The codes of `rows` (*, size), as uint8. Halfway takes the lower one."""
        return (self.scaled(rows) - 0.5).ceil().clamp(0, self.top).to(torch.uint8)

    def weights(self, codes: Tensor) -> Tensor:
        """`codes` as weights from -1 to 1."""
        return codes.float() * (2 / self.top) - 1

    def rounded(self, weight: Tensor) -> Tensor:
        """The code nearest to each weight, as uint8. NaN gives 0."""
        codes = ((weight.float() + 1) * (self.top / 2)).round()
        return torch.where(codes > 0, codes, 0).clamp(0, self.top).to(torch.uint8)


def capped_costs(codes: Tensor, expected: Tensor, cap: int) -> Tensor:
    """min(|codes - expected|, cap): what each input adds to its neuron's score."""
    return (codes.int() - expected.int()).abs().clamp(0, cap)


def scores(
    codes: Tensor, known: Tensor | None, sources: Tensor, expected: Tensor, cap: int
) -> Tensor:
    """Each neuron's truncated L1 distance from each probe, on its own inputs. Lower is better.

    With a mask it is (2 × sum + cap) / ((known inputs + 1) × cap). That is the mean cost with one
    more input at half the cap, so that a neuron with hardly any known input does not win by that.

    Shape:
        `codes` and `known`: (rows, size). `sources` and `expected`: (count, fan_in).
        Output: (rows, count), int64 without a mask and float32 with one.
    """
    costs = capped_costs(codes[:, sources], expected, cap)
    if known is None:
        return costs.sum(-1)
    known_inputs = known[:, sources]
    totals = (costs * known_inputs).sum(-1)
    return (2 * totals + cap).float() / ((known_inputs.sum(-1) + 1) * cap).float()


def shortlist(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    coding: Coding,
    length: int,
    batch_size: int,
) -> Tensor:
    """The `length` neurons of lowest `scores` for each probe, best first.

    Neurons are scored in blocks that suit `batch_size` probes, which changes no result.

    Shape:
        `probes` and `known`: (rows, size). `sources` and `weight`: (count, fan_in).
        Output: (rows, length).
    """
    count, fan_in = map(int, sources.shape)
    codes = coding.encode(probes)
    expected = coding.rounded(weight.detach())
    block_size = max(1, BLOCK_VALUES // (batch_size * fan_in))
    best = codes.new_empty(0)
    for start in range(0, count, block_size):
        stop = min(start + block_size, count)
        ranks = scores(codes, known, sources[start:stop].long(), expected[start:stop], coding.cap)
        if known is not None:
            # The bits of positive floats sort as the floats do.
            ranks = ranks.view(torch.int32).long()
        # One key holds the score and the neuron, since `topk` leaves the order of ties open.
        keys = ranks * count + torch.arange(start, stop, device=codes.device)
        if start > 0:
            keys = torch.cat([best, keys], 1)
        best = keys.topk(min(length, stop), largest=False).values
    return best % count


def check(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    coding: Coding,
    batch_size: int,
) -> tuple[Tensor, Tensor]:
    """Of each probe's `candidates`, the one whose pattern is nearest on the known positions.

    The error at a position is ceil(STEPS_PER_CODE × min(|probe - pattern| × gain, 2 × cap)), and
    the lowest weighted sum of errors wins. Without a mask, and for more than two levels, flat
    values weigh less. Candidates are compared in blocks that suit `batch_size` probes.

    Shape:
        `probes` and `known`: (rows, size). `patterns`: (count, size).
        `candidates`: (rows, length), or (1, length) if all probes share them.
        Outputs: the winner, and the unweighted sum of its errors, each up to cap. Both (rows,).
    """
    count, size = map(int, patterns.shape)
    dtype = field_dtype(probes.device)
    values = probes.to(dtype).unsqueeze(1)
    weights = torch.full_like(values, DETAIL_WEIGHT, dtype=torch.long)
    if known is None and coding.top > 1 and size >= FLAT_RUN:
        later_weights = torch.where(_ends_flat_run(values), 1, DETAIL_WEIGHT)
        weights = torch.cat([weights[..., : FLAT_RUN - 1], later_weights], -1)

    capped_sums = []
    weighted_sums = []
    for block in candidates.split(max(1, BLOCK_VALUES // (batch_size * size)), 1):
        gaps = (values - patterns[block].to(dtype)).abs()
        if known is not None:
            gaps = torch.where(known.unsqueeze(1), gaps, 0)
        gaps = (gaps * coding.gain.to(dtype)).clamp(0, 2 * coding.cap)
        errors = (gaps * STEPS_PER_CODE).ceil().long()
        capped_sums.append(errors.clamp_max(STEPS_PER_CODE * coding.cap).sum(-1))
        weighted_sums.append((errors * weights).sum(-1))

    keys = torch.cat(weighted_sums, 1) * count + candidates
    best = keys.argmin(1, keepdim=True)
    winner = keys.gather(1, best)[:, 0] % count
    return winner, torch.cat(capped_sums, 1).gather(1, best)[:, 0]


def _ends_flat_run(values: Tensor) -> Tensor:
    """For `values` (*, size), whether each from the FLAT_RUN-th on ends a run of equal ones."""
    ends = values[..., FLAT_RUN - 1 :]
    length = int(ends.shape[-1])
    flat = values[..., :length] == ends
    for offset in range(1, FLAT_RUN - 1):
        flat = flat & (values[..., offset : offset + length] == ends)
    return flat


def attention(
    probes: Tensor,
    sources: Tensor,
    weight: Tensor,
    candidates: Tensor,
    coding: Coding,
) -> Tensor:
    """A smooth stand-in for the choice of a winner: a softmax over the `candidates`.

    An input that is d codes off costs d² / (d² + (cap / 2)²). That is the Geman-McClure loss,
    which has a slope even where the capped cost has none. A logit is a multiple of the mean cost.

    Shape:
        `probes`: (rows, size). `sources` and `weight`: (count, fan_in).
        `candidates`: (rows or 1, length). Output: (rows, length).
    """
    dtype = torch.promote_types(weight.dtype, torch.float32)
    dtype = torch.promote_types(dtype, probes.dtype)
    codes = coding.scaled(probes).clamp(-coding.top, 2 * coding.top).to(dtype)
    positions = sources[candidates].long().expand(codes.shape[0], -1, -1)
    inputs = codes.gather(1, positions.flatten(1)).view(positions.shape)
    expected = (weight[candidates].to(dtype) + 1) * (coding.top / 2)
    squares = (inputs - expected).square()
    costs = (squares / (squares + (coding.cap / 2) ** 2)).mean(-1)
    return (-_INVERSE_TEMPERATURE * costs).softmax(-1)


def soft_output(attention: Tensor, outputs: Tensor, candidates: Tensor) -> Tensor:
    """The `outputs` (count, output size) of the `candidates`, weighted: (rows, output size)."""
    # One candidate at a time, so that long patterns are never held in that many copies.
    shares = attention.unsqueeze(2).unbind(1)
    neurons = candidates.unbind(1)
    output = shares[0] * outputs[neurons[0]]
    for share, neuron in zip(shares[1:], neurons[1:], strict=True):
        output = output + share * outputs[neuron]
    return output

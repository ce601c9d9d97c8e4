"""The search among short rows, such as a table's. The CPU kernel must agree with it.

A few fields cannot show what kind of damage they have had, as a picture's pixels do. So a probe
is explained in two fixed ways, and the row under which it is likeliest wins:

- as a record, each of whose fields is exact, slightly off or wrong. This is the model of
  Fellegi and Sunter's record linkage;
- as a point, with Gaussian noise of any one strength on all its coordinates.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths.matching import BLOCK_VALUES
from hamtorch.maths.widening import lowest

# Rows up to this size are records. The product of their fields' chances stays within float64.
_MAX_RECORD_SIZE = 32
# But from this size on, positions that share one range can show their damage, as a picture's do.
_MIN_SIGNAL_SIZE = 16
# The chances that a field is exact, and that it is any of its column's values. Otherwise its error
# follows Cauchy's distribution, of a width that is this share of the column's spread.
EXACT_CHANCE, WRONG_CHANCE, ERROR_WIDTH = 0.6, 0.1, 0.015
# An answer is trusted if it is 2 ** this times as likely as any rival.
MIN_LEAD = 5
# Description lengths are rounded to these fractions of a bit, so that the last digit of a logarithm
# decides no tie. An exact field must still beat the closest miss.
_BIT_FRACTIONS = 2**30
# A column of few values has an error at least this many steps wide, so that near beats far.
_MIN_WIDTH = 0.25
# Steps and ratios are kept within this factor of 1, so that nothing overflows.
_EXTREME = 1e150


class Fields(NamedTuple):
    """What the columns of a table are like. Each tensor is float64, of shape (size,).

    Attributes:
        inverse_width: 1 / the width of a slight error.
        slight_chance: The chance of each value within that width.
        wrong_chance: The chance of each value, if the field is wrong.
        gain: The factor that brings the column to the scale of the others.
        step: The median gap between the column's distinct values, on that scale.
    """

    inverse_width: Tensor
    slight_chance: Tensor
    wrong_chance: Tensor
    gain: Tensor
    step: Tensor


def are_records(size: int, gain: Tensor) -> bool:
    """Whether patterns of this `size`, whose coding has this `gain`, are matched as records."""
    has_unlike_columns = gain.shape[0] > 1
    return size < _MIN_SIGNAL_SIZE or (has_unlike_columns and size <= _MAX_RECORD_SIZE)


def fields_of(patterns: Tensor, gain: Tensor) -> Tensor:
    """The `Fields` of `patterns` (count, size), whose coding has this `gain`, as (5, size)."""
    gain = gain.expand(patterns.shape[1])
    gaps = patterns.double().T.sort().values.diff()
    value_counts = (gaps > 0).sum(1).double() + 1
    # A constant column has no gap, and gets one code's.
    gaps = torch.cat([gaps.where(gaps > 0, torch.inf).sort().values, 1 / gain.unsqueeze(1)], 1)
    middle = torch.where(value_counts > 1, (value_counts.long() - 2) // 2, gaps.shape[1] - 1)
    steps = gaps.gather(1, middle.unsqueeze(1))[:, 0].clamp(_EXTREME**-2, _EXTREME**2)
    widths = (ERROR_WIDTH * value_counts).clamp_min(_MIN_WIDTH)
    fields = Fields(
        inverse_width=1 / (widths * steps),
        slight_chance=(1 - EXACT_CHANCE - WRONG_CHANCE) / (math.pi * widths).clamp_min(1),
        wrong_chance=WRONG_CHANCE / value_counts,
        gain=gain,
        step=(steps * gain).clamp(1 / _EXTREME, _EXTREME),
    )
    return torch.stack(fields)


def nominate(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    groups: Tensor,
    fields: Tensor,
    k: int,
    batch_size: int,
) -> Tensor:
    """The `k` likeliest patterns as records, and then the `k` likeliest as points.

    Only the best of each of the `groups` counts, as in `widening.nominate`. Patterns are compared
    in blocks that suit `batch_size` probes, which changes no result.

    Shape:
        `probes` and `known`: (rows, size). `patterns`: (count, size). `groups`: (count,).
        Output: (rows, 2 × k).
    """
    columns = Fields(*fields.unbind())
    chances = []
    distances = []
    for block in patterns.split(max(1, BLOCK_VALUES // (batch_size * int(patterns.shape[1])))):
        field_chances, squares = _compare(probes, known, block, columns)
        # Field by field, so that every engine rounds alike and finds the same ties.
        chances.append(reduce(torch.mul, field_chances.unbind(2)))
        distances.append(reduce(torch.add, squares.unbind(2)))
    return torch.cat(
        [lowest(-torch.cat(chances, 1), k, groups), lowest(torch.cat(distances, 1), k, groups)], 1
    )


def description_lengths(
    probes: Tensor, known: Tensor | None, patterns: Tensor, fields: Tensor, nominees: Tensor
) -> Tensor:
    """-log₂(chance as a record + chance as a point), less that of the probe given itself.

    Shape:
        `probes` and `known`: (rows, size). `patterns`: (count, size).
        `nominees` and the output: (rows, length).
    """
    columns = Fields(*fields.unbind())
    rows = torch.cat([probes.double().unsqueeze(1), patterns[nominees].double()], 1)
    chances, squares = _compare(probes, known, rows, columns)

    seen = torch.ones_like(rows[:, 0]) if known is None else known.double()
    count = seen.sum(1, keepdim=True)
    # A value stands for all within its step, which adds the variance of rounding.
    squares = squares.sum(2) + (seen * columns.step.square()).sum(1, keepdim=True) / 12
    variance = squares.clamp(_EXTREME**-2, _EXTREME**2) / count.clamp_min(1)
    log_volume = (seen * columns.step.log2()).sum(1, keepdim=True)
    as_point = log_volume - count / 2 * (2 * math.pi * math.e * variance).log2()
    likelihoods = torch.logaddexp2(chances.log2().sum(2), as_point)
    return ((likelihoods[:, :1] - likelihoods[:, 1:]) * _BIT_FRACTIONS).round() / _BIT_FRACTIONS


def _compare(
    probes: Tensor, known: Tensor | None, patterns: Tensor, fields: Fields
) -> tuple[Tensor, Tensor]:
    """Each field's chance in a record, and its squared error in a point: (rows, count, size).

    `patterns` is (count, size), or (rows, count, size).
    """
    gaps = probes.double().unsqueeze(1) - patterns.double()
    errors = gaps * fields.inverse_width
    chances = fields.slight_chance / (1 + errors * errors) + fields.wrong_chance
    chances = torch.where(gaps == 0, chances + EXACT_CHANCE, chances)
    squares = (gaps * fields.gain).square()
    if known is not None:
        chances = torch.where(known.unsqueeze(1), chances, 1)
        squares = torch.where(known.unsqueeze(1), squares, 0)
    return chances, squares

"""The pruned search of `maths/matching.py`, as operators in `torch.ops.hamtorch`.

`shortlist` and `check` are its two stages. `screen` lists the best neurons and says whether the
first is clear of the rest, in one call, as it is all that most probes need.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths import doubt, matching
from hamtorch.maths.matching import Coding
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import (
    as_array,
    batch_size,
    check_rows,
    define_operator,
)

# With this many positions for each input, the scores cost too little to compile a kernel for.
_LONG_PATTERN = 32


class HiddenLayer(NamedTuple):
    """Hidden neurons, one for each pattern.

    Attributes:
        sources: The positions that each neuron reads, (count, fan_in).
        weight: The values that it expects there, from -1 to 1, (count, fan_in).
        patterns: (count, size).
        coding: How values become codes.
    """

    sources: Tensor
    weight: Tensor
    patterns: Tensor
    coding: Coding

    def match(self, probes: Tensor, known: Tensor | None, length: int) -> Tensor:
        """The winner for each of `probes` (rows, size), out of a shortlist of this `length`.

        Only the positions that `known` (rows, size) marks are compared, if it is given.
        """
        return self.check(probes, known, self.shortlist(probes, known, length))[0]

    def check(
        self, probes: Tensor, known: Tensor | None, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The nearest of `candidates` (rows or 1, length), and its errors. Both are (rows,)."""
        return check(probes, known, self.patterns, candidates, *self.coding)

    def screen(
        self, probes: Tensor, known: Tensor | None, codes: Tensor, length: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The `length` neurons of lowest score; the best; its errors; and whether it is clear.

        `codes` are those of the patterns. The first result is (rows, length), and the rest (rows,).
        """
        sources, weight, patterns, coding = self
        return _screen(probes, known, sources, weight.detach(), patterns, codes, *coding, length)

    def shortlist(self, probes: Tensor, known: Tensor | None, length: int) -> Tensor:
        """The `length` neurons of lowest score (rows, length); or all (1, count), if no more."""
        count = int(self.sources.shape[0])
        if length >= count:
            return torch.arange(count, device=probes.device).unsqueeze(0)
        return _shortlist(probes, known, self.sources, self.weight.detach(), *self.coding, length)


def plain_shortlist(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    length: int,
) -> Tensor:
    """`maths.matching.shortlist`, with the coding as three arguments."""
    coding = Coding(low, gain, top)
    if int(sources.numel()) < int(probes.shape[1]):
        probes, known, sources, coding = _gather_inputs(probes, known, sources, coding)
    return matching.shortlist(probes, known, sources, weight, coding, length, batch_size(probes))


def _shortlist_cpu(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    length: int,
) -> Tensor:
    coding = Coding(low, gain, top)
    check_rows(probes, known, probes)
    _check_coding(coding, probes.shape[1])
    return torch.from_numpy(_rank_on_cpu(probes, None, known, sources, weight, coding, length))


def _rank_on_cpu(
    probes: Tensor,
    codes: np.ndarray | None,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    coding: Coding,
    length: int,
) -> np.ndarray:
    """The shortlist for checked `probes`, whose `codes` may be at hand."""
    if sources.ndim != 2 or sources.dtype not in (torch.int32, torch.long) or not sources.numel():
        raise ValueError("sources must be int32 or int64 of shape (count, fan_in), and not empty")
    if weight.shape != sources.shape:
        raise ValueError(f"weight must be shaped as sources, got {tuple(weight.shape)}")
    if not 1 <= length <= sources.shape[0]:
        raise ValueError(f"length must be from 1 to {len(sources)}, got {length}")

    size = probes.shape[1]
    inputs = sources.numel()
    # The kernel checks its sources, but gathering or narrowing them first would hide a bad one.
    if inputs < size or sources.dtype != torch.int32:
        lowest, highest = sources.aminmax()
        if lowest < 0 or highest >= size:
            raise ValueError(f"sources must be positions below {size}")
    if size >= _LONG_PATTERN * inputs:
        return plain_shortlist(probes, known, sources, weight, *coding, length).numpy()
    if inputs < size:
        probes, known, sources, coding = _gather_inputs(probes, known, sources, coding)
        codes = None
    if codes is None:
        codes, _ = kernels.matching.encode(probes, coding)
    rows, size = probes.shape
    return kernels.matching.shortlist(codes, rows, size, known, sources, weight, coding, length)


def _shortlist_fake(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    length: int,
) -> Tensor:
    return probes.new_empty((probes.shape[0], length), dtype=torch.long)


_shortlist = define_operator(
    "shortlist(Tensor probes, Tensor? known, Tensor sources, Tensor weight, Tensor low, "
    "Tensor gain, int top, int length) -> Tensor",
    plain=plain_shortlist,
    cpu=_shortlist_cpu,
    fake=_shortlist_fake,
)


def plain_check(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, Tensor]:
    """The winner and errors of `maths.matching.check`, with the coding as three arguments."""
    coding = Coding(low, gain, top)
    return matching.check(probes, known, patterns, candidates, coding, batch_size(probes))


def _check_cpu(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, Tensor]:
    coding = Coding(low, gain, top)
    check_rows(probes, known, patterns)
    _check_coding(coding, probes.shape[1])
    rows = len(probes)
    shape = candidates.shape
    if (
        candidates.dtype != torch.long
        or len(shape) != 2
        or shape[0] not in (rows, 1)
        or not shape[1]
    ):
        raise ValueError(
            f"candidates must be int64 of shape ({rows} or 1, length), with length > 0"
        )
    return kernels.matching.check(probes, known, patterns, candidates.numpy(), coding)


def _check_fake(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, Tensor]:
    winner = probes.new_empty(probes.shape[0], dtype=torch.long)
    return winner, torch.empty_like(winner)


check = define_operator(
    "check(Tensor probes, Tensor? known, Tensor patterns, Tensor candidates, Tensor low, "
    "Tensor gain, int top) -> (Tensor, Tensor)",
    plain=plain_check,
    cpu=_check_cpu,
    fake=_check_fake,
)


def plain_screen(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    patterns: Tensor,
    codes: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    length: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`HiddenLayer.screen`. A neuron is clear if it has `CLEAR_SUPPORT` against all on the list."""
    listed = plain_shortlist(probes, known, sources, weight, low, gain, top, length)
    _, errors = plain_check(probes, known, patterns, listed[:, :1], low, gain, top)
    probe_codes = Coding(low, gain, top).encode(probes)
    supports = doubt.support(probe_codes, known, codes, listed[:, 0], listed)
    return (
        listed,
        listed[:, 0].clone(),
        errors,
        (supports[:, 1:] >= doubt.CLEAR_SUPPORT).flatten(1).all(1),
    )


def _screen_cpu(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    patterns: Tensor,
    codes: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    length: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    coding = Coding(low, gain, top)
    check_coded(probes, known, patterns, codes, coding)
    if patterns.shape[0] != sources.shape[0]:
        raise ValueError(f"patterns must be one for each of {len(sources)} rows of sources")
    probe_codes, is_exact = kernels.matching.encode(probes, coding)
    listed = _rank_on_cpu(probes, probe_codes, known, sources, weight, coding, length)
    best = listed[:, 0].copy()
    pattern_codes = as_array(codes)
    # Patterns have exact codes if they have two levels, or are their own.
    if is_exact and known is None and (top == 1 or codes is patterns):
        errors = kernels.matching.code_errors(probe_codes, pattern_codes, best, coding.cap)
    else:
        _, errors = kernels.matching.check(probes, known, patterns, listed[:, :1], coding)
    mask = None if known is None else as_array(known)
    is_clear = kernels.widening.is_clear(probe_codes, mask, pattern_codes, listed, top)
    return torch.from_numpy(listed), torch.from_numpy(best), errors, torch.from_numpy(is_clear)


def _screen_fake(
    probes: Tensor,
    known: Tensor | None,
    sources: Tensor,
    weight: Tensor,
    patterns: Tensor,
    codes: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    length: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    errors = probes.new_empty(probes.shape[0], dtype=torch.long)
    listed = errors.new_empty((probes.shape[0], length))
    return listed, torch.empty_like(errors), errors, torch.empty_like(errors, dtype=torch.bool)


_screen = define_operator(
    "screen(Tensor probes, Tensor? known, Tensor sources, Tensor weight, Tensor patterns, "
    "Tensor codes, Tensor low, Tensor gain, int top, int length) -> "
    "(Tensor, Tensor, Tensor, Tensor)",
    plain=plain_screen,
    cpu=_screen_cpu,
    fake=_screen_fake,
)


def check_coded(
    probes: Tensor, known: Tensor | None, patterns: Tensor, codes: Tensor, coding: Coding
) -> None:
    """Refuse what would take a kernel that reads `patterns` and their `codes` out of bounds."""
    check_rows(probes, known, patterns)
    _check_coding(coding, probes.shape[1])
    if codes.dtype not in matching.CODE_DTYPES or codes.shape != patterns.shape:
        raise ValueError("codes must be uint8 or bool, and shaped as the patterns")


def _check_coding(coding: Coding, size: int) -> None:
    range_shapes = ((1,), (size,))
    if coding.low.shape not in range_shapes or coding.gain.shape not in range_shapes:
        raise ValueError(f"low and gain must have shape (1,) or ({size},)")
    if coding.top not in (1, matching.BYTE_TOP):
        raise ValueError(f"top must be 1 or 255, got {coding.top}")


def _gather_inputs(
    probes: Tensor, known: Tensor | None, sources: Tensor, coding: Coding
) -> tuple[Tensor, Tensor | None, Tensor, Coding]:
    """The same arguments with one position for each input, as most of a long pattern is unread."""
    positions = sources.flatten().long()
    new_sources = torch.arange(positions.shape[0], device=probes.device).view(sources.shape)
    new_known = None if known is None else known[:, positions]
    return probes[:, positions], new_known, new_sources, coding.at(positions, int(probes.shape[1]))

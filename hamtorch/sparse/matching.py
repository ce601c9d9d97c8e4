"""Finds the hidden neuron that wins each probe.

`torch.ops.hamtorch.shortlist` and `nearest` run the two stages of `maths/matching.py` on the CPU
kernels. `HiddenLayer` calls them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths import matching
from hamtorch.maths.matching import Coding, Match
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import (
    define_operator,
    is_traced,
    needs_gradient,
    runs_operator,
)

# Probes are matched in chunks of at most this many values and rows, which bounds the temporaries.
_CHUNK_VALUES = 2**25
_CHUNK_ROWS = 4096
# A trace must serve every batch size, so the plain definitions cut their blocks for this one.
_TRACED_BATCH_SIZE = 16
# A mask leaves each neuron fewer inputs to score, so at least this many neurons are checked.
_MASKED_SHORTLIST = 16
# With fewer known inputs to a neuron, on average, scores say too little, and all are checked.
_MIN_KNOWN_INPUTS = 16
# With this many positions for each input, the scores cost too little to compile a kernel for.
_LONG_PATTERN = 32
# Gradients flow through a soft choice among this many of the best neurons. Each costs a pass over
# the output, and the softmax gives the later ones little weight.
_SOFT_CANDIDATES = 16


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

    def match(self, probes: Tensor, known: Tensor | None, length: int) -> Match:
        """The winner for each of `probes` (rows, size), out of a shortlist of this `length`.

        Only the positions that `known` (rows, size) marks are compared, if it is given.
        """
        if self.patterns.shape[0] != self.sources.shape[0]:
            raise ValueError(
                f"there must be one pattern for each row of sources, got {self.patterns.shape[0]} "
                f"for {self.sources.shape[0]}"
            )
        if is_traced():
            return self._search(probes, known, length)
        rows, size = probes.shape
        chunk_rows = min(max(1, _CHUNK_VALUES // size), _CHUNK_ROWS)
        if rows > chunk_rows:
            return self._match_in_chunks(probes, known, length, chunk_rows)
        if known is None:
            return self._search(probes, None, length)
        return self._match_known(probes, known, length)

    def shortlist(self, probes: Tensor, known: Tensor | None, length: int) -> Tensor:
        """The `length` neurons of lowest score (rows, length); or all (1, count), if no more."""
        count = int(self.sources.shape[0])
        if length >= count:
            return torch.arange(count, device=probes.device).unsqueeze(0)
        return _shortlist(probes, known, self.sources, self.weight.detach(), *self.coding, length)

    def with_soft_gradient(self, output: Tensor, probes: Tensor, outputs: Tensor) -> Tensor:
        """A straight-through estimator: `output`, with the gradient of `matching.soft_output`.

        Shape:
            `output`: (rows, output size), the winners' rows of `outputs`, (count, output size).
            `probes`: (rows, size).
        """
        # A TorchScript trace is checked by running it again without gradients, and `torch.func`
        # does not say whether it needs them.
        if not needs_gradient(probes, self.weight) and runs_operator(probes, self.weight):
            return output
        finite = probes.detach()
        if finite.is_floating_point():
            finite = finite.nan_to_num(0, 0, 0)
        candidates = self.shortlist(finite, None, _SOFT_CANDIDATES)
        soft = matching.soft_output(
            probes, self.sources, self.weight, outputs, candidates, self.coding
        )
        return output - (soft.detach() - soft).to(output.dtype)

    def _match_in_chunks(
        self, probes: Tensor, known: Tensor | None, length: int, chunk_rows: int
    ) -> Match:
        matches = []
        for start in range(0, len(probes), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            mask = None if known is None else known[chunk]
            matches.append(self.match(probes[chunk], mask, length))
        winner = torch.cat([match.winner for match in matches])
        return Match(winner, torch.cat([match.errors for match in matches]))

    def _match_known(self, probes: Tensor, known: Tensor, length: int) -> Match:
        """`match` with a longer shortlist, or with every neuron for probes that show little."""
        count, fan_in = self.sources.shape
        shows_little = known.sum(1) * fan_in < _MIN_KNOWN_INPUTS * probes.shape[1]
        groups = [(shows_little, count), (~shows_little, max(length, _MASKED_SHORTLIST))]
        results = probes.new_empty((2, len(probes)), dtype=torch.long)
        for selected, group_length in groups:
            if selected.any():
                match = self._search(probes[selected], known[selected], group_length)
                results[:, selected] = torch.stack(match)
        return Match(winner=results[0], errors=results[1])

    def _search(self, probes: Tensor, known: Tensor | None, length: int) -> Match:
        candidates = self.shortlist(probes, known, length)
        return Match(*_nearest(probes, known, self.patterns, candidates, *self.coding))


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
    return matching.shortlist(probes, known, sources, weight, coding, length, _batch_size(probes))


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
    _check_probes(probes, known, coding)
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
        return plain_shortlist(probes, known, sources, weight, low, gain, top, length)
    if inputs < size:
        probes, known, sources, coding = _gather_inputs(probes, known, sources, coding)

    return kernels.matching.shortlist(probes, known, sources, weight, coding, length)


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


def plain_nearest(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, Tensor]:
    """The winner and errors of `maths.matching.nearest`, with the coding as three arguments."""
    coding = Coding(low, gain, top)
    match = matching.nearest(probes, known, patterns, candidates, coding, _batch_size(probes))
    return match.winner, match.errors


def _nearest_cpu(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    candidates: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, Tensor]:
    coding = Coding(low, gain, top)
    _check_probes(probes, known, coding)
    rows, size = probes.shape
    if patterns.ndim != 2 or patterns.shape[1] != size:
        raise ValueError(f"patterns must have shape (count, {size}), got {tuple(patterns.shape)}")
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
    return kernels.matching.nearest(probes, known, patterns, candidates, coding)


def _nearest_fake(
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


_nearest = define_operator(
    "nearest(Tensor probes, Tensor? known, Tensor patterns, Tensor candidates, Tensor low, "
    "Tensor gain, int top) -> (Tensor, Tensor)",
    plain=plain_nearest,
    cpu=_nearest_cpu,
    fake=_nearest_fake,
)


def _check_probes(probes: Tensor, known: Tensor | None, coding: Coding) -> None:
    """Refuse what would take a kernel out of the bounds of the probes, the mask or the ranges."""
    if probes.ndim != 2 or probes.shape[1] == 0:
        raise ValueError(f"probes must have shape (rows, size), got {tuple(probes.shape)}")
    if known is not None and (known.dtype != torch.bool or known.shape != probes.shape):
        raise ValueError("known must be boolean, and shaped as the probes")
    range_shapes = ((1,), probes.shape[1:])
    if coding.low.shape not in range_shapes or coding.gain.shape not in range_shapes:
        raise ValueError(f"low and gain must have shape (1,) or ({probes.shape[1]},)")
    if not 1 <= coding.top <= 255:
        raise ValueError(f"top must be from 1 to 255, got {coding.top}")


def _gather_inputs(
    probes: Tensor, known: Tensor | None, sources: Tensor, coding: Coding
) -> tuple[Tensor, Tensor | None, Tensor, Coding]:
    """The same arguments with one position for each input, as most of a long pattern is unread."""
    positions = sources.flatten().long()
    new_sources = torch.arange(positions.shape[0], device=probes.device).view(sources.shape)
    new_known = None if known is None else known[:, positions]
    return probes[:, positions], new_known, new_sources, coding.at(positions, int(probes.shape[1]))


def _batch_size(probes: Tensor) -> int:
    return _TRACED_BATCH_SIZE if is_traced() else max(1, len(probes))

"""Finds the hidden neuron that wins each probe, on the CPU kernels or in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths import matching
from hamtorch.maths.matching import Coding, Match
from hamtorch.sparse.dispatch import is_traced, runs_compiled

_CHUNK_VALUES, _CHUNK_ROWS = 2**25, 4096
# A trace must serve every batch size, so its blocks are cut for this one.
_TRACED_ROWS = 16
# A mask leaves each neuron fewer inputs, so more neurons are checked; and below this many, all.
_MASKED_SHORTLIST, _FEW_KNOWN_INPUTS = 16, 16
# With this many positions for each input, the scores cost too little to compile a kernel for.
_LONG_PATTERN = 32


class HiddenLayer(NamedTuple):
    """Hidden neurons: `sources` and `weight` (count, fan_in), `patterns` (count, size)."""

    sources: Tensor
    weight: Tensor
    patterns: Tensor
    coding: Coding

    def match(self, probes: Tensor, known: Tensor | None, length: int) -> Match:
        """The winner for each row of `probes`, of a shortlist of this `length`."""
        if is_traced():
            return self._match(probes, known, length)
        rows, size = probes.shape
        step = min(max(1, _CHUNK_VALUES // size), _CHUNK_ROWS)
        if rows > step:
            masks = [None] * rows if known is None else known.split(step)
            parts = [
                self.match(*pair, length) for pair in zip(probes.split(step), masks, strict=False)
            ]
            return Match(*map(torch.cat, zip(*parts, strict=True)))
        if known is None:
            return self._match(probes, None, length)
        found = probes.new_empty((2, rows), dtype=torch.long)
        scarce = known.sum(1) * self.sources.shape[1] < _FEW_KNOWN_INPUTS * size
        for some, few in ((scarce, len(self.sources)), (~scarce, max(length, _MASKED_SHORTLIST))):
            if some.any():
                found[:, some] = torch.stack(self._match(probes[some], known[some], few))
        return Match(*found)

    def shortlist(self, probes: Tensor, known: Tensor | None, length: int) -> Tensor:
        """The `length` neurons of lowest score (rows, length); or all (1, count), if no more."""
        count, coding = int(self.sources.shape[0]), self.coding
        if length >= count:
            return torch.arange(count, device=probes.device).unsqueeze(0)
        sources, size = self.sources, int(probes.shape[1])
        inputs = count * int(sources.shape[1])
        if inputs < size:
            # Most of a long pattern is never read, so only what is gets coded.
            read = sources.flatten().long()
            low, gain = (each.expand(size)[read] for each in coding[:2])
            probes, coding = probes[:, read], Coding(low, gain, coding.top)
            known = None if known is None else known[:, read]
            sources = torch.arange(inputs, device=probes.device).view(count, -1)
        if size < _LONG_PATTERN * inputs and runs_compiled(probes, self.weight):
            from hamtorch.sparse.kernels import matching as kernels

            return kernels.shortlist(probes, known, sources, self.weight, coding, length)
        codes, expected = coding.encode(probes), coding.rounded(self.weight.detach())
        return matching.shortlist(
            codes, known, sources, expected, coding.cap, length, _rows_of(probes)
        )

    def _match(self, probes: Tensor, known: Tensor | None, length: int) -> Match:
        arguments = probes, known, self.patterns, self.shortlist(probes, known, length), self.coding
        if runs_compiled(probes, self.patterns):
            from hamtorch.sparse.kernels import matching as kernels

            return kernels.nearest(*arguments)
        return matching.nearest(*arguments, _rows_of(probes))


def _rows_of(probes: Tensor) -> int:
    return _TRACED_ROWS if is_traced() else max(1, len(probes))

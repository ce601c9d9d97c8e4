"""Kept connections as lists, one run for each neuron (compressed sparse rows)."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.rounding import exact_or_rounded_rows


class Connections(NamedTuple):
    """Neurons whose field is scale × (sum of weight × input) + bias, over their own connections.

    Attributes:
        counts: Each neuron's number of connections, (out,).
        sources: The input that each connection reads, (connections,), neuron by neuron.
        weights: Its weight: floating-point, or an int8 code.
        scale: (out,), positive.
        bias: (out,).
    """

    counts: Tensor
    sources: Tensor
    weights: Tensor
    scale: Tensor
    bias: Tensor

    @classmethod
    def from_rows(
        cls,
        weight: Tensor,
        mask: Tensor,
        bias: Tensor | None = None,
        scale: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> Self:
        """List the entries of `weight` (out, width) under `mask`.

        `columns`, of that shape or (width,), gives the input that each entry reads.
        """
        if columns is None:
            columns = torch.arange(mask.shape[1], device=mask.device)
        ones = torch.ones(len(mask), device=mask.device)
        sources = columns.expand_as(mask)[mask].int()
        return cls(
            mask.sum(1),
            sources,
            weight.detach()[mask],
            ones if scale is None else scale,
            0 * ones if bias is None else bias.detach(),
        )

    @classmethod
    def join(cls, blocks: Sequence["Connections"]) -> Self:
        """The neurons of all the `blocks`, in order."""
        return cls(*(torch.cat(parts) for parts in zip(*blocks, strict=True)))

    def to(self, device: torch.device | str) -> "Connections":
        """A copy on `device`."""
        return Connections(*(part.to(device) for part in self))

    def of_neurons(self, neurons: Tensor) -> "Connections":
        """The connections of these `neurons`, in their order."""
        counts = self.counts[neurons]
        shifts = self.counts.cumsum(0)[neurons] - counts.cumsum(0)
        places = torch.repeat_interleave(shifts, counts)
        places += torch.arange(len(places), device=places.device)
        return Connections(
            counts,
            self.sources[places],
            self.weights[places],
            self.scale[neurons],
            self.bias[neurons],
        )

    def targets(self) -> Tensor:
        """The neuron that each connection feeds, (connections,)."""
        return torch.repeat_interleave(self.counts, output_size=len(self.sources))

    def values(self) -> Tensor:
        """Each connection's weight times its neuron's scale, in the dtype of fields."""
        wide = field_dtype(self.weights.device)
        return self.weights.to(wide) * self.scale.to(wide)[self.targets()]

    def row_sums(self, each: Tensor) -> Tensor:
        """The sum of `each` (connections,) over every neuron's connections, (out,)."""
        return each.new_zeros(len(self.counts)).index_add_(0, self.targets(), each)

    def norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self.row_sums(self.values().square()).sqrt()

    def nonzero(self) -> "Connections":
        """These connections, but for those whose weight is zero."""
        kept = self.weights != 0
        counts = self.row_sums(kept.long())
        return self._replace(counts=counts, sources=self.sources[kept], weights=self.weights[kept])

    def is_symmetric(self) -> bool:
        """Whether each connection has one of the same value that runs the other way."""
        ends, size = (self.targets(), self.sources.long()), len(self.counts)
        (there, ours), (back, theirs) = ((a * size + b).sort() for a, b in (ends, ends[::-1]))
        return torch.equal(there, back) and torch.equal(self.values()[ours], self.values()[theirs])

    def check(self, size: int) -> None:
        """Raise unless these are finite connections from `size` inputs."""
        sound = (
            self.counts.ndim == self.sources.ndim == 1
            and self.scale.shape == self.bias.shape == self.counts.shape
            and self.weights.shape == self.sources.shape
            and (self.counts >= 0).all()
            and self.counts.sum() == len(self.sources)
            and ((self.sources >= 0) & (self.sources < size)).all()
            and (self.scale > 0).all()
            and all(part.isfinite().all() for part in (self.weights, self.scale, self.bias))
        )
        if not sound:
            raise ValueError("the layer's connections do not fit its size, or are not finite")

    def dense(self, size: int) -> tuple[Tensor, Tensor]:
        """The scaled weights and the mask, as matrices (out, size)."""
        mask = torch.zeros(len(self.counts), size, dtype=torch.bool, device=self.counts.device)
        weight = torch.zeros_like(
            mask, dtype=torch.promote_types(self.weights.dtype, self.scale.dtype)
        )
        places = self.targets(), self.sources.long()
        mask[places], weight[places] = True, self.values().to(weight)
        return weight, mask

    def cuts(self, thresholds: Tensor, largest_input: float) -> Tensor:
        """For whole weights and inputs, the largest sum that stays at or below each threshold.

        Bisecting on the very arithmetic of the field makes every tie fall as it does there.

        Shape:
            Output: (out, len(thresholds)), whole numbers in float64.
        """
        reach = int(largest_input * self.row_sums(self.weights.double().abs()).max())
        scale, bias = self.scale.double().unsqueeze(1), self.bias.double().unsqueeze(1)
        cuts = scale.new_full((len(scale), len(thresholds)), -reach - 1)
        for power in reversed(range((2 * reach + 1).bit_length())):
            trial = (cuts + 2**power).clamp_max(reach)
            cuts = torch.where(trial * scale + bias <= thresholds, trial, cuts)
        return cuts

    def rounded(self, bits: int, centre: Tensor) -> tuple["Connections", bool]:
        """These connections with `bits`-bit weights, and whether that changed no weight.

        The bias makes up for the rounding at the input `centre`. Each neuron has its own scale,
        unless that would break a symmetry, on which falling energy depends.
        """
        if not centre.is_cpu:
            # Exact rounding needs float64 and NumPy.
            rounded, exact = self.to("cpu").rounded(bits, centre.cpu())
            return rounded.to(centre.device), exact
        width = max(1, int(self.counts.max()))
        mask = torch.arange(width, device=self.counts.device) < self.counts.unsqueeze(1)
        weight = torch.zeros_like(mask, dtype=torch.float64).masked_scatter_(mask, self.values())
        columns = torch.zeros_like(mask, dtype=torch.long).masked_scatter_(
            mask, self.sources.long()
        )
        codes, scale = exact_or_rounded_rows(weight, bits)
        if len(centre) == len(weight) and (weight != codes * scale).any() and self.is_symmetric():
            codes, scale = exact_or_rounded_rows(weight.view(1, -1), bits)
            codes, scale = codes.view_as(weight), scale.expand(len(weight), 1)
        scale = scale.to(holding_dtype(scale, self.bias.dtype))
        error = weight - codes * scale
        bias = (self.bias + (error * centre[columns]).sum(1)).to(scale)
        # One bit has no code for zero.
        kept = codes != 0 if bits == 1 else mask
        return Connections.from_rows(
            codes.to(torch.int8), kept, bias, scale[:, 0], columns
        ), not error.any()

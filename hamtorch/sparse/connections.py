"""The one list of connections: a sparse matrix in compressed sparse rows, with scale and bias."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.rounding import as_codes, exact_or_rounded_rows, round_rows

# Sources are int32, so target × this + source orders connections by target and then by source.
_KEY_STRIDE = 2**31


class Connections(NamedTuple):
    """Neurons whose field is scale × (sum of weight × input) + bias, over their own connections.

    This is a named tuple of the five tensors, so `len(sources)` counts the connections.
    No method changes a list; `select`, `added` and `_replace` give new ones, and `Layer.rewire`
    hands one to a layer. The list of an ensemble holds its networks' neurons one after another,
    and counts each source within its own network.

    Attributes:
        counts: Each neuron's number of connections, (out,).
        sources: The input that each connection reads, (connections,), neuron by neuron.
        weights: Its weight: floating-point, or an int8 code.
        scale: Each neuron's positive factor, (out,).
        bias: Each neuron's bias, (out,).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> weight = torch.tensor([[0.0, 2.0, -1.0], [3.0, 0.0, 0.0]])
        >>> connections = ham.Connections.from_rows(weight, weight != 0)
        >>> connections.targets().tolist(), connections.sources.tolist()
        ([0, 0, 1], [1, 2, 0])
        >>> connections.select(connections.weights > 0).dense(3)[0].tolist()
        [[0.0, 2.0, 0.0], [3.0, 0.0, 0.0]]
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
        """List the entries of a dense matrix that a mask keeps.

        Args:
            weight: (out, width), or (networks, out, width) for an ensemble.
            mask: Boolean, of the same shape.
            bias: (out,) or (networks, out); zero by default.
            scale: Of the same shape; one by default.
            columns: The input that each entry reads, of the shape of `weight` or (width,). By
                default it is the entry's column.

        Returns:
            The connections, detached from autograd.
        """
        if columns is None:
            columns = torch.arange(mask.shape[-1], device=mask.device)
        counts = mask.sum(-1).flatten()
        ones = torch.ones(len(counts), device=mask.device)
        return cls(
            counts,
            columns.expand_as(mask)[mask].int(),
            weight.detach()[mask],
            ones if scale is None else scale.flatten(),
            torch.zeros_like(ones) if bias is None else bias.detach().flatten(),
        )

    @classmethod
    def join(cls, blocks: Sequence["Connections"]) -> Self:
        """Put lists one after another.

        Args:
            blocks: Blocks of one layer's neurons, or the networks of an ensemble.

        Returns:
            The neurons of all the blocks, in order.
        """
        return cls(*(torch.cat(tensors) for tensors in zip(*blocks, strict=True)))

    def to(self, device: torch.device | str) -> "Connections":
        """Move the list.

        Args:
            device: Where to.

        Returns:
            The list on `device`. It shares the tensors that were already there.
        """
        return Connections(*(tensor.to(device) for tensor in self))

    def targets(self) -> Tensor:
        """The neuron that each connection feeds, (connections,)."""
        return torch.repeat_interleave(self.counts, output_size=len(self.sources))

    def offsets(self) -> Tensor:
        """Row pointers, (out + 1,): neuron i owns the connections offsets[i] to offsets[i + 1]."""
        return torch.cat([self.counts.new_zeros(1), self.counts.cumsum(0)])

    def values(self) -> Tensor:
        """Each connection's weight times its neuron's scale, in the dtype of fields."""
        dtype = field_dtype(self.weights.device)
        return self.weights.to(dtype) * at_targets(self, self.scale.to(dtype))

    def norms(self) -> Tensor:
        """The Euclidean norm of each neuron's scaled weights, (out,)."""
        return self.row_sums(self.values().square()).sqrt()

    def row_sums(self, values: Tensor) -> Tensor:
        """Sum over each neuron's connections.

        Args:
            values: (connections,).

        Returns:
            (out,).
        """
        return values.new_zeros(len(self.counts)).scatter_add_(0, self.targets(), values)

    def dense(self, size: int) -> tuple[Tensor, Tensor]:
        """Turn the list into matrices.

        Args:
            size: The number of inputs.

        Returns:
            The scaled weights and the boolean mask, both (out, size).
        """
        dtype = torch.promote_types(self.weights.dtype, self.scale.dtype)
        mask = torch.zeros(len(self.counts), size, dtype=torch.bool, device=self.counts.device)
        weight = torch.zeros_like(mask, dtype=dtype)
        entries = self.targets(), self.sources.long()
        mask[entries] = True
        weight.index_put_(entries, self.values().to(dtype), accumulate=True)
        return weight, mask

    def of_neurons(self, neurons: Tensor) -> "Connections":
        """Pick neurons.

        Args:
            neurons: Their indices, (chosen,).

        Returns:
            The list of those neurons alone, in that order.
        """
        counts = self.counts[neurons]
        shifts = self.counts.cumsum(0)[neurons] - counts.cumsum(0)
        indices = torch.repeat_interleave(shifts, counts)
        indices += torch.arange(len(indices), device=indices.device)
        return Connections(
            counts,
            self.sources[indices],
            self.weights[indices],
            self.scale[neurons],
            self.bias[neurons],
        )

    def select(self, keep: Tensor) -> "Connections":
        """Drop connections. Every neuron stays, with its scale and bias.

        Args:
            keep: Boolean, (connections,).

        Returns:
            The connections where `keep` is True.
        """
        if keep.dtype != torch.bool or keep.shape != self.sources.shape:
            raise ValueError(
                f"keep must be boolean and of shape {tuple(self.sources.shape)}, "
                f"got {keep.dtype} of shape {tuple(keep.shape)}"
            )
        counts = self.row_sums(keep.long())
        return Connections(counts, self.sources[keep], self.weights[keep], self.scale, self.bias)

    def nonzero(self) -> "Connections":
        """These connections, but for those whose weight is zero."""
        return self.select(self.weights != 0)

    def added(self, targets: Values, sources: Values, weights: Values | float = 0) -> "Connections":
        """Add connections. One that is already there keeps its weight, and none is listed twice.

        Args:
            targets: The neuron that each new connection feeds, (new,).
            sources: The input that it reads, (new,).
            weights: Its weight before the neuron's scale, (new,), or one number for all.

        Returns:
            The old and the new connections, with each neuron's sources ascending.

        Raises:
            ValueError: If a target is not one of the neurons, a source is no index, or the list
                holds int8 codes and a weight is not such an integer.
        """
        targets = _as_indices(targets, "targets", len(self.counts)).to(self.counts.device)
        sources = _as_indices(sources, "sources", _KEY_STRIDE).to(self.counts.device)
        if targets.ndim != 1 or targets.shape != sources.shape:
            raise ValueError(
                "targets and sources must both have shape (new,), "
                f"got {tuple(targets.shape)} and {tuple(sources.shape)}"
            )
        new_weights = self.weights.new_empty(len(targets))
        device = new_weights.device
        if self.weights.is_floating_point():
            new_weights[:] = torch.as_tensor(weights, dtype=new_weights.dtype, device=device)
        else:
            new_weights[:] = as_codes(torch.as_tensor(weights, device=device), 8)
        keys = torch.cat([_keys(self.targets(), self.sources), _keys(targets, sources)])
        keys, order = keys.sort(stable=True)
        is_first = keys.diff(prepend=keys.new_full((1,), -1)) > 0
        keys, order = keys[is_first], order[is_first]
        starts = _KEY_STRIDE * torch.arange(len(self.counts) + 1, device=keys.device)
        return Connections(
            torch.searchsorted(keys, starts).diff(),
            (keys % _KEY_STRIDE).int(),
            torch.cat([self.weights, new_weights])[order],
            self.scale,
            self.bias,
        )

    def find(self, targets: Tensor, sources: Tensor) -> Tensor:
        """Look connections up.

        Args:
            targets: The neuron that each feeds, (wanted,).
            sources: The input that it reads, (wanted,).

        Returns:
            The index of each in this list, or -1 if it is absent, (wanted,).
        """
        keys, wanted = _keys(self.targets(), self.sources), _keys(targets, sources)
        if len(keys) == 0:
            return torch.full_like(wanted, -1)
        keys, order = _sorted(keys)
        nearest = torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)
        return torch.where(keys[nearest] == wanted, order[nearest], -1)

    def is_symmetric(self) -> bool:
        """Whether each connection has one of the same value that runs the other way."""
        indices = self._transpose_indices()
        values = self.values()
        return bool((indices >= 0).all()) and torch.equal(values, values[indices])

    def check(self, size: int) -> None:
        """Check that the tensors agree with one another and with a layer's size.

        Args:
            size: The number of inputs.

        Raises:
            ValueError: If they do not, or a value is not finite.
        """
        problem = self._structure_error(size)
        if problem is None and not (self.scale > 0).all():
            problem = "a scale is not positive"
        values = self.weights, self.scale, self.bias
        if problem is None and not all(tensor.isfinite().all() for tensor in values):
            problem = "a weight, scale or bias is NaN or infinite"
        if problem is not None:
            raise ValueError(
                f"the layer's connections do not fit its size, or are not finite: {problem}"
            )

    def cuts(self, thresholds: Tensor, largest_input: float) -> Tensor:
        """For integer weights and inputs, the largest sum that stays at or below each threshold.

        Bisecting on the very arithmetic of the field makes every tie fall as it does there.

        Args:
            thresholds: The thresholds of the field, (thresholds,).
            largest_input: The largest magnitude of an input.

        Returns:
            Integers in float64, (out, thresholds).
        """
        largest_sum = int(largest_input * self.row_sums(self.weights.double().abs()).max())
        scale, bias = self.scale.double().unsqueeze(1), self.bias.double().unsqueeze(1)
        return bisect_cuts(lambda sums: sums * scale + bias, thresholds, len(scale), largest_sum)

    def rounded(self, bits: int, centre: Tensor) -> tuple["Connections", bool]:
        """Round the weights to few bits.

        Each neuron has its own scale, unless that would break a symmetry, on which falling energy
        depends.

        Args:
            bits: The bits of a weight, from 1 to 8.
            centre: The input (in,) at which the bias makes up for the rounding.

        Returns:
            The connections with int8 codes, and whether the rounding changed no weight.
        """
        if not centre.is_cpu:
            # Exact rounding needs float64 and NumPy.
            rounded, exact = self.to("cpu").rounded(bits, centre.cpu())
            return rounded.to(centre.device), exact
        values = self.values()
        codes, scale = integer_codes(self, values, bits, keep_integers=True)
        is_square = len(centre) == len(self.counts)
        if is_square and (values != codes * at_targets(self, scale)).any() and self.is_symmetric():
            codes, scale = integer_codes(self, values, bits, shared_scale=True, keep_integers=True)
        scale = scale.to(holding_dtype(scale, self.bias.dtype))
        error = values - codes * at_targets(self, scale)
        bias = (self.bias + self.row_sums(error * at_sources(self, centre))).to(scale)
        rounded = Connections(self.counts, self.sources.int(), codes.to(torch.int8), scale, bias)
        # One bit has no code for zero.
        return rounded.nonzero() if bits == 1 else rounded, not error.any()

    def _transpose_indices(self) -> Tensor:
        """The index of the connection that runs the other way, or -1, (connections,)."""
        return self.find(self.sources, self.targets())

    def _structure_error(self, size: int) -> str | None:
        """Why these tensors are not connections from `size` inputs, or None if they are."""
        if self.counts.ndim != 1 or not self.counts.shape == self.scale.shape == self.bias.shape:
            return "there must be one count, scale and bias for each neuron"
        if self.sources.ndim != 1 or self.weights.shape != self.sources.shape:
            return (
                f"weights of shape {tuple(self.weights.shape)} do not match "
                f"sources of shape {tuple(self.sources.shape)}"
            )
        if (self.counts < 0).any() or self.counts.sum() != len(self.sources):
            return f"the neurons' fan-ins do not add up to the {len(self.sources):,} sources"
        if ((self.sources < 0) | (self.sources >= size)).any():
            return f"a source is not from 0 to {size - 1:,}"
        return None


def bisect_cuts(
    field: Callable[[Tensor], Tensor], thresholds: Tensor, neurons: int, largest_sum: int
) -> Tensor:
    """The largest integer sum whose `field` is at or below each threshold, (neurons, thresholds).

    `field` maps float64 sums of that shape to fields, which must not fall as a sum rises. Sums run
    from -`largest_sum` to `largest_sum`, and the cut is one lower if all of them pass.
    """
    cuts = thresholds.new_full((neurons, len(thresholds)), -largest_sum - 1, dtype=torch.float64)
    for bit in reversed(range((2 * largest_sum + 1).bit_length())):
        trial = (cuts + 2**bit).clamp_max(largest_sum)
        cuts = torch.where(field(trial) <= thresholds, trial, cuts)
    return cuts


def has_duplicates(connections: Connections) -> bool:
    """Whether a neuron lists an input twice. Fields count both, but `find` gives only one."""
    keys, _ = _sorted(_keys(connections.targets(), connections.sources))
    return bool((keys.diff() == 0).any())


def is_self_connection(connections: Connections, neurons: int) -> Tensor:
    """Whether each connection reads its own neuron, in networks of so many `neurons` each."""
    return connections.sources == connections.targets() % neurons


def at_targets(connections: Connections, per_neuron: Tensor) -> Tensor:
    """Give each connection the value of the neuron that it feeds: (out,) to (connections,)."""
    return per_neuron.index_select(0, connections.targets())


def at_sources(connections: Connections, per_input: Tensor) -> Tensor:
    """Give each connection the value of the input that it reads: (in,) to (connections,)."""
    return per_input.index_select(0, connections.sources)


def padded_rows(connections: Connections, values: Tensor) -> tuple[Tensor, Tensor]:
    """`values` (connections,) as zero-padded rows (out, largest fan-in), and the mask of them."""
    counts = connections.counts
    mask = torch.arange(max(1, int(counts.max())), device=counts.device) < counts.unsqueeze(1)
    return values.new_zeros(mask.shape).masked_scatter_(mask, values), mask


def values_from(
    connections: Connections, old: Connections, values: Tensor, fill: Tensor | float = 0
) -> Tensor:
    """For each connection, its entry in `values` of the list `old`, or `fill` if it is new."""
    indices = old.find(connections.targets(), connections.sources)
    # The extra entry is what -1 picks, even from an empty list.
    return torch.where(indices >= 0, torch.cat([values, values.new_zeros(1)])[indices], fill)


def symmetrized(connections: Connections, values: Tensor) -> Tensor:
    """Average `values` over the two directions of each connection. Both must be listed."""
    return (values + values.index_select(0, connections._transpose_indices())) / 2


def block_diagonal(connections: Connections, networks: int, size: int) -> Connections:
    """An ensemble of networks with `size` inputs, as one network. `sources % size` undoes it."""
    network = connections.targets() // (len(connections.counts) // networks)
    return connections._replace(sources=(connections.sources + size * network).int())


def integer_codes(
    connections: Connections,
    values: Tensor,
    bits: int,
    *,
    shared_scale: bool = False,
    keep_integers: bool = False,
) -> tuple[Tensor, Tensor]:
    """Find integer codes and scales whose product is near a value for each connection.

    Args:
        connections: They say which values share a neuron, and so a scale.
        values: Floating-point, (connections,).
        bits: The bits of a code, from 1 to 8.
        shared_scale: Give all neurons one scale, which keeps symmetric values symmetric.
        keep_integers: Leave integers exact where they fit, if only by a common factor.

    Returns:
        The codes (connections,) and the positive scales (out,), in the dtype of `values`.
    """
    round_values = exact_or_rounded_rows if keep_integers else round_rows
    if shared_scale and len(values):
        codes, scale = round_values(values.unsqueeze(0), bits)
        return codes[0], scale[0].repeat(len(connections.counts))
    rows, mask = padded_rows(connections, values)
    codes, scale = round_values(rows, bits)
    return codes.masked_select(mask), scale[:, 0]


def _as_indices(values: Values, name: str, stop: int) -> Tensor:
    tensor = as_tensor(values, name)
    indices = tensor.long()
    is_integer = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
    if tensor.numel() and not (is_integer and ((indices >= 0) & (indices < stop)).all()):
        raise ValueError(f"{name} must be from 0 to {stop - 1:,}, and of an integer dtype")
    return indices


def _keys(targets: Tensor, sources: Tensor) -> Tensor:
    return targets.long() * _KEY_STRIDE + sources


def _sorted(keys: Tensor) -> tuple[Tensor, Tensor]:
    """`keys.sort()`. Most lists are in order already, which is far quicker to check."""
    if (keys.diff() >= 0).all():
        return keys, torch.arange(len(keys), device=keys.device)
    return keys.sort()

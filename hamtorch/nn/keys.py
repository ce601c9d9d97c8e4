"""The keys of one head of a `MemoryLayer`, dense or compact. Only their directions count."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from hamtorch.maths.association import top_in_blocks
from hamtorch.maths.masks import as_factor, strongest
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.module import ExactModule
from hamtorch.sparse.connections import Connections, at_targets
from hamtorch.sparse.dispatch import can_call_kernel, is_traced
from hamtorch.sparse.picks import Picks
from hamtorch.sparse.products import sparse_linear, widened_sources
from hamtorch.sparse.winners import winners
from hamtorch.support.seeds import draw_normal

# These exceed the rounding errors in float32 of 1 − cosine, and of half a squared difference.
COSINE_ERROR, DIFFERENCE_ERROR = 1e-6, 1e-10
# Past this distance, the error of a cosine is a small share of it.
_NEAR = 0.01
# Keeps the length of a key of zeros, and its gradient, finite.
_MIN_SQUARED_LENGTH = 1e-12


class Keys(Protocol):
    """One key for each slot."""

    in_features: int

    @property
    def table(self) -> Tensor:
        """The parameter that holds the keys."""

    def __call__(self, queries: Tensor, slots: Tensor | None = None) -> Tensor:
        """The cosines of unit `queries` (rows, in) to all keys, or to their `slots` (rows, top).

        The graph holds copies, so keys can be assigned before its backward pass.
        """

    def nearest(self, queries: Tensor, scale: Tensor, bias: Tensor, top: int) -> Tensor:
        """For each query, the `top` slots by cosine × scale + bias, in no order."""

    def distances(self, queries: Tensor, slots: Tensor, cosines: Tensor) -> Tensor:
        """1 − the `cosines` of those `slots`, as exactly as these keys allow, and above 0."""

    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Draw random keys."""

    def fan_ins(self) -> Tensor:
        """The number of inputs that each key reads, (slots,)."""

    def rows(self, slots: Tensor) -> Tensor:
        """The keys of `slots` (count,), as dense rows (count, in) of any length."""

    def prune_mask(self, slots: Tensor, rows: Tensor) -> Tensor:
        """The mask of the entries of `rows` (count, in) that `slots` would hold."""

    def assign(self, slots: Tensor, rows: Tensor) -> None:
        """Give distinct `slots` the directions of `rows`, in place. No parameter changes shape."""

    def expand_to_table(self, per_slot: Tensor) -> Tensor:
        """Give each entry of `table` the value of its slot, or broadcast to that."""


class DenseKeys(ExactModule):
    """`Keys` as the rows of a matrix."""

    def __init__(
        self, in_features: int, slots: int, sparse: bool, device: torch.device | str | None
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.sparse = sparse
        self.weight = nn.Parameter(torch.empty(slots, in_features, device=device))

    @property
    def table(self) -> Tensor:
        return self.weight

    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        draw_normal(self.weight, _weight_size(*self.weight.shape), generator)

    def forward(self, queries: Tensor, slots: Tensor | None = None) -> Tensor:
        if slots is None:
            keys = snapshot(self.weight).to(queries.dtype)
            return (queries @ keys.T).mul_(_inverse_lengths(keys))
        picks = Picks(self.weight, slots, self.sparse, lambda keys: _unit(keys.to(queries.dtype)))
        return picks.dot(queries)

    def distances(self, queries: Tensor, slots: Tensor, cosines: Tensor) -> Tensor:
        # Near keys' cosines round to 1, so those give only the gradient.
        rounded = 1 - cosines.detach()
        if can_call_kernel(rounded):
            rows, ranks = (rounded < _NEAR).nonzero(as_tuple=True)
            near = self._exact_distances(queries[rows], slots[rows, ranks])
            exact = rounded.index_put((rows, ranks), near)
        else:
            exact = self._exact_distances(queries.unsqueeze(1), slots)
        return exact + DIFFERENCE_ERROR + (cosines.detach() - cosines)

    def nearest(self, queries: Tensor, scale: Tensor, bias: Tensor, top: int) -> Tensor:
        keys = self.weight.detach().to(queries.dtype)
        scale = scale * _inverse_lengths(keys)

        def score(block: Tensor) -> Tensor:
            return (block @ keys.T).mul_(scale).add_(bias)

        return top_in_blocks(score, queries, len(keys), top)

    def fan_ins(self) -> Tensor:
        return torch.full((len(self.weight),), self.in_features, device=self.weight.device)

    def rows(self, slots: Tensor) -> Tensor:
        return self.weight.detach()[slots]

    def prune_mask(self, slots: Tensor, rows: Tensor) -> Tensor:
        return torch.ones_like(rows, dtype=torch.bool)

    def assign(self, slots: Tensor, rows: Tensor) -> None:
        length = _weight_size(*self.weight.shape) * self.in_features**0.5
        self.weight[slots] = (functional.normalize(rows) * length).to(self.weight.dtype)

    def expand_to_table(self, per_slot: Tensor) -> Tensor:
        return per_slot.unsqueeze(1)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, slots={len(self.weight)}"

    def _exact_distances(self, queries: Tensor, slots: Tensor) -> Tensor:
        keys = _unit(functional.embedding(slots, self.weight.detach()).to(queries.dtype))
        return (keys - queries.detach()).square().sum(-1) / 2

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        self.reset_parameters()


class CompactKeys(CompactLayer):
    """`Keys` as a compact layer whose neurons have weights of unit length."""

    # An `nn.Linear` could not take its place.
    dense_form = None  # type: ignore[assignment]

    def __init__(
        self,
        in_features: int,
        slots: int,
        fan_in: int,
        device: torch.device | str | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(
            in_features,
            slots,
            fan_in=fan_in,
            trainable=True,
            bias=False,
            device=device,
            generator=generator,
        )

    @property
    def table(self) -> Tensor:
        return self.weights

    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        draw_normal(self.weights, _weight_size(self.out_features, self.in_features), generator)

    def forward(self, queries: Tensor, slots: Tensor | None = None) -> Tensor:
        if slots is None or is_traced() or queries.is_meta:
            cosines = self._all_cosines(queries)
            return cosines if slots is None else cosines.gather(1, slots)
        positions, is_real = self._positions(slots)
        weights = _take(snapshot(self.weights), positions).to(queries.dtype)
        weights = weights * as_factor(is_real, queries.dtype)
        sources = _take(widened_sources(self.sources), positions).long()
        inputs = queries.gather(1, sources.flatten(1)).view_as(weights)
        return (inputs * weights).sum(-1) * _inverse_lengths(weights)

    def distances(self, queries: Tensor, slots: Tensor, cosines: Tensor) -> Tensor:
        return (1 - cosines).clamp_min(0) + COSINE_ERROR

    def nearest(self, queries: Tensor, scale: Tensor, bias: Tensor, top: int) -> Tensor:
        weights = self.weights.detach().to(queries.dtype)
        scale = scale * self._unit_scale(weights)
        return winners(queries, top, self.offsets, self.sources, weights, scale, bias)

    def connection_list(self) -> Connections:
        connections = super().connection_list()
        return connections._replace(scale=self._unit_scale(connections.weights))

    def rows(self, slots: Tensor) -> Tensor:
        return self.feature_connections().of_neurons(slots).dense(self.in_features)[0]

    def prune_mask(self, slots: Tensor, rows: Tensor) -> Tensor:
        fan_ins, mask = self.fan_ins()[slots], torch.ones_like(rows, dtype=torch.bool)
        for fan_in in fan_ins.unique().tolist():
            has_fan_in = fan_ins == fan_in
            mask[has_fan_in] = strongest(
                rows[has_fan_in], mask[has_fan_in], fan_in, slots[has_fan_in]
            )
        return mask

    def assign(self, slots: Tensor, rows: Tensor) -> None:
        mask = self.prune_mask(slots, rows)
        padded_positions, is_real = self._positions(slots)
        positions = padded_positions[is_real]
        lengths = _weight_size(self.out_features, self.in_features) * mask.sum(1, True).sqrt()
        weights = functional.normalize(rows * mask) * lengths
        self.weights[positions] = weights[mask].to(self.weights.dtype)
        self.sources[positions] = mask.nonzero()[:, 1].int()

    def expand_to_table(self, per_slot: Tensor) -> Tensor:
        return at_targets(self.feature_connections(), per_slot)

    def _all_cosines(self, queries: Tensor) -> Tensor:
        weights, sources = snapshot(self.weights).to(queries.dtype), snapshot(self.sources)
        return sparse_linear(queries, self.offsets, sources, weights, self._unit_scale(weights))

    def _unit_scale(self, weights: Tensor) -> Tensor:
        """1 / the length of each neuron's `weights`, with gradients."""
        ones, sources = weights.new_ones(1), torch.zeros_like(self.sources)
        squares = sparse_linear(ones, self.offsets, sources, weights.square())
        return squares.clamp_min(_MIN_SQUARED_LENGTH).rsqrt()

    def _positions(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Where the weights of `slots` (*) are, as padded rows (*, most), and which are real."""
        starts = _take(self.offsets, slots)
        fan_ins = _take(self.offsets[1:], slots) - starts
        ranks = torch.arange(int(fan_ins.max()) if slots.numel() else 0, device=slots.device)
        is_real = ranks < fan_ins.unsqueeze(-1)
        return (starts.unsqueeze(-1) + ranks).clamp_max_(self.connections - 1), is_real

    def _field_of(self, connections: Connections, input: Tensor, *slots: Tensor) -> Tensor:
        field = super()._field_of(connections, input)
        return field.gather(1, *slots) if slots else field

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        self.reset_parameters()


def snapshot(tensor: Tensor) -> Tensor:
    """What autograd should save of `tensor`: a copy, so that a write can precede `backward`."""
    return tensor.clone() if torch.is_grad_enabled() and not is_traced() else tensor


def _take(vector: Tensor, indices: Tensor) -> Tensor:
    """`vector[indices]`, several times as fast, and with a deterministic gradient on the CPU."""
    return vector.gather(0, indices.flatten()).view_as(indices)


def _unit(keys: Tensor) -> Tensor:
    return keys * _inverse_lengths(keys).unsqueeze(-1)


def _inverse_lengths(keys: Tensor) -> Tensor:
    return torch.linalg.vector_norm(keys, dim=-1).clamp_min(_MIN_SQUARED_LENGTH**0.5).reciprocal()


def _weight_size(slots: int, in_features: int) -> float:
    """The typical weight, at which a default step of Adam turns a key by 2% of their spacing."""
    spacing = slots ** (-1 / (in_features - 1))
    return 0.05 / spacing

"""One budget of connections, and its shares among a model's layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from hamtorch.maths.masks import kth_largest, strongest
from hamtorch.models.names import check_names
from hamtorch.support.checks import check_integer, check_number

# Enough bisections to settle the shares' common factor to the last bit of a float64.
_BISECTIONS = 100


class Quota(NamedTuple):
    """The connections that one layer keeps, and whether each neuron keeps as many as the others."""

    connections: int
    per_neuron: bool = False

    def mask(self, weight: Tensor) -> Tensor:
        """The entries of `weight` (out, in) that stay, by their magnitude."""
        rows = weight if self.per_neuron else weight.reshape(1, -1)
        everywhere = torch.ones_like(rows, dtype=torch.bool)
        return strongest(rows, everywhere, self.connections // len(rows)).view(weight.shape)


@dataclass(frozen=True)
class Budget:
    """What `sparsify` or a `Rewirer` was asked to keep."""

    density: float | None = None
    connections: int | None = None
    fan_in: int | Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if self.density is not None and self.connections is not None:
            raise ValueError("give only one of density and connections")
        if self.density is not None:
            check_number("density", self.density, 0, 1)
        if self.connections is not None:
            check_integer("connections", self.connections, 1)
        for fan_in in self.fan_in.values() if isinstance(self.fan_in, Mapping) else [self.fan_in]:
            if fan_in is not None:
                check_integer("fan_in", fan_in, 1)

    def total(self, possible: int, layers: int) -> int | None:
        """The connections of so many `layers` together, out of those `possible`, if that is set."""
        total = self.connections if self.density is None else round(self.density * possible)
        if total is not None and total < layers:
            raise ValueError(
                f"this budget is {total} of {possible:,} connections, but each of the {layers} "
                "layers needs one at least"
            )
        return None if total is None else min(int(total), possible)

    def fan_ins(self, names: Collection[str], what: str) -> dict[str, int]:
        """The fan-in of each layer that has one. `what` says what `names` are, for an error."""
        if isinstance(self.fan_in, Mapping):
            check_names("fan_in", self.fan_in, names, what)
            return {name: int(self.fan_in[name]) for name in names if name in self.fan_in}
        return {} if self.fan_in is None else dict.fromkeys(names, int(self.fan_in))


def shares_by_importance(
    total: int, weights: Sequence[Tensor], importances: Sequence[Tensor]
) -> list[int]:
    """Split `total` among layers with these `weights` (out, in), by their neurons' `importances`.

    A neuron's importance is spread over its connections by their squares, and the best connections
    of all layers are counted. Half of each share still goes by size, so that no layer is starved
    on the word of a few examples.
    """
    sizes = [weight.numel() for weight in weights]
    by_size = shares_by_size(total, sizes, sizes)
    if not all(importance.any() and importance.isfinite().all() for importance in importances):
        return by_size
    scores = [
        (normalize(weight.to(importance)).square_() * importance.unsqueeze(1)).flatten().cpu()
        for weight, importance in zip(weights, importances, strict=True)
    ]
    cutoff = kth_largest(torch.cat(scores), total)
    counts = [int((layer_scores >= cutoff).sum()) for layer_scores in scores]
    return _proportional_shares(total, np.add(by_size, counts), sizes)


def shares_by_size(total: int, sizes: Sequence[int], caps: Sequence[int]) -> list[int]:
    """Split `total` among layers of so many possible connections, each from 1 up to its cap.

    Shares follow the square roots of the sizes, so that small layers stay denser. SET's rule of
    out + in agrees on square layers, but would give most of a CNN's budget to a wide head.
    """
    return _proportional_shares(total, np.sqrt(sizes), caps)


def _proportional_shares(total: int, claims: np.ndarray, caps: Sequence[int]) -> list[int]:
    limits = np.asarray(caps)
    low, high = 0.0, float((limits / claims).max())
    for _ in range(_BISECTIONS):
        level = (low + high) / 2
        if np.clip(level * claims, 1, limits).sum() < total:
            low = level
        else:
            high = level
    exact = np.clip(high * claims, 1, limits)
    shares = exact.astype(int)
    # What rounding down leaves goes to the largest remainders.
    shares[np.argsort(shares - exact, kind="stable")[: total - shares.sum()]] += 1
    return shares.tolist()

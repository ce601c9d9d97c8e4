"""`summary`: what each layer of a model holds."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from hamtorch.models.conversion import obstacles
from hamtorch.models.names import unwrapped
from hamtorch.nn.layer import Layer
from hamtorch.support.tables import format_table


class LayerSummary(NamedTuple):
    """One row of a `Summary`."""

    name: str
    kind: str
    connections: int
    possible: int
    bytes: int
    state: str


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers, which print as a table. Iterating gives them."""

    layers: tuple[LayerSummary, ...]
    connections: int
    possible: int
    bytes: int

    def __iter__(self) -> Iterator[LayerSummary]:
        return iter(self.layers)

    def __repr__(self) -> str:
        total = LayerSummary("total", "", self.connections, self.possible, self.bytes, "")
        rows = [
            [
                row.name,
                row.kind,
                f"{row.connections:,}",
                f"{row.connections / max(1, row.possible):.1%}",
                f"{row.bytes:,}",
                row.state,
            ]
            for row in (*self.layers, total)
        ]
        return format_table(["layer", "kind", "connections", "kept", "bytes", "state"], rows)


def summary(model: nn.Module) -> Summary:
    """List each layer of a model: ours, and any other that holds a matrix of weights.

    Args:
        model: Any module.

    Returns:
        A value that prints as a table. Its `layers` have a `name`, `kind`, `connections`,
        `possible` connections, `bytes` in memory and `state`, which says why a layer must stay
        dense if it must. Its own `connections`, `possible` and `bytes` are the whole model's, in
        which tied weights count once.

    Example:
        >>> import hamtorch as ham
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 100, 3))
        >>> ham.summary(ham.sparsify(model, density=0.1))
        layer           kind  connections    kept  bytes           state
        0             Conv2d           72  100.0%    320  dense: grouped
        1      CompactConv2d          720   10.0%  7,665          sparse
        total                         792   10.9%  7,985
    """
    model = unwrapped(model)
    reasons = obstacles(model)
    rows, matrices, ours = [], {}, []
    for name, module in model.named_modules():
        if isinstance(module, parametrize.ParametrizationList):
            continue
        # A parametrized layer keeps its weights in such a list.
        recurse = parametrize.is_parametrized(module)
        kind, size = type(module).__name__, _bytes(module, recurse)
        if isinstance(module, Layer):
            possible = module.possible_inputs * module.out_features * (module.networks or 1)
            rows.append(
                LayerSummary(name, kind, module.connections, possible, size, module._summary_state)
            )
            ours.append(rows[-1])
        elif own := {id(tensor): tensor.numel() for tensor in _matrices(module, recurse)}:
            reason = reasons.get(name, "not convertible")
            state = f"dense: {reason}" if reason else "dense"
            rows.append(LayerSummary(name, kind, sum(own.values()), sum(own.values()), size, state))
            matrices.update(own)
    dense = sum(matrices.values())
    return Summary(
        tuple(rows),
        dense + sum(row.connections for row in ours),
        dense + sum(row.possible for row in ours),
        _bytes(model, recurse=True),
    )


def _matrices(module: nn.Module, recurse: bool) -> list[Tensor]:
    return [tensor for tensor in _with_values(module.parameters(recurse)) if tensor.ndim > 1]


def _bytes(module: nn.Module, recurse: bool) -> int:
    tensors = itertools.chain(module.parameters(recurse), module.buffers(recurse))
    return sum(tensor.numel() * tensor.element_size() for tensor in _with_values(tensors))


def _with_values(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))

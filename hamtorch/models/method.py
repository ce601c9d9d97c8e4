"""What a way of making layers sparse provides, and what it is given."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hamtorch.models.budget import Quota
from hamtorch.models.conversion import as_matrix, blank_compact
from hamtorch.nn.rounding import WeightRounding
from hamtorch.sparse.connections import Connections, at_targets, integer_codes


class Site:
    """A dense layer, and the compact one that is to replace it.

    Args:
        name: The layer's name in the model.
        dense: The layer.
        bits: Those to which the compact layer rounds its weights, or None.
        shared_scale: Whether all its neurons then have one scale. Otherwise each has the one that
            suits its own weights.

    Attributes:
        weight: The dense weight, (out, in).
        bias: The dense bias, or None.
        sensitivity: How far each neuron moves the model's output, against the others, (out,).
        importance: The squared error of the model's output if each were constant, (out,); zero if
            that is not known.
        is_filled: Whether `compact` has its connections.
    """

    def __init__(self, name: str, dense: Any, bits: int | None, shared_scale: bool) -> None:
        self.name = name
        self._bits, self._shared_scale = bits, shared_scale
        self.dense = dense
        self.weight = as_matrix(dense, dense.weight)
        self.bias: Tensor | None = dense.bias
        if self.weight.is_meta:
            raise ValueError(f"the layer {name!r} is on the meta device; initialise it first")
        if not all(parameter.isfinite().all() for parameter in dense.parameters()):
            raise ValueError(f"the layer {name!r} has weights that are NaN or infinite")
        self.compact = blank_compact(dense)
        self.sensitivity = self.weight.new_ones(len(self.weight), dtype=self.dtype)
        self.importance = torch.zeros_like(self.sensitivity)
        self.is_filled = False

    @property
    def dtype(self) -> torch.dtype:
        """That of its statistics."""
        return torch.promote_types(self.weight.dtype, torch.float32)

    def fill(self, connections: Connections) -> None:
        """Give the compact layer its connections."""
        if self._bits is not None:
            connections, relative_step = _with_one_step(connections, self._bits, self._shared_scale)
            self.compact.rounding = WeightRounding(self._bits, relative_step, self.weight.device)
        self.compact.set_connections(connections)
        self.is_filled = True


def _with_one_step(
    connections: Connections, bits: int, shared_scale: bool
) -> tuple[Connections, float]:
    """The same field, from weights that one step suits; and that step over their mean size."""
    values = connections.values()
    if not values.any():
        return connections, 1.0
    _, steps = integer_codes(connections, values, bits, shared_scale=shared_scale)
    in_steps = values / at_targets(connections, steps)
    relative_step = 1 / in_steps.abs().mean()
    # The weights stay as large as they were, and so does the best learning rate.
    step = relative_step * connections.weights.abs().mean()
    return connections._replace(weights=in_steps * step, scale=steps / step), float(relative_step)


class Examples(NamedTuple):
    """Inputs (rows, in) of a layer's neurons, and the outputs (rows, out) that they should give."""

    inputs: Tensor
    targets: Tensor


class Method(Protocol):
    """A way of choosing connections and their weights.

    Attributes:
        keeps_function: Whether it needs the dense model's outputs as targets, and sensitivities.
    """

    keeps_function: bool

    def without_data(self, site: Site, quota: Quota) -> Connections:
        """The connections of one layer."""

    def from_examples(self, site: Site, quota: Quota, examples: Examples) -> Connections:
        """The same, from what the layers before it give, now that they are sparse."""

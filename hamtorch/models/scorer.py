"""What a `Rewirer` needs to know of a layer: how good its connections are, and which to try."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from hamtorch.nn.layer import Layer
from hamtorch.sparse.connections import Connections, at_sources, block_diagonal
from hamtorch.sparse.wiring import Wiring


class Scorer(ABC):
    """A `Rewirer`'s view of one layer. An ensemble is one block-diagonal network.

    Args:
        layer: The layer.
        wiring: What it must keep to.

    Attributes:
        allowed: The wiring's, on the layer's device.
        regrows_past_budget: Whether new connections are added to a full budget, and compete for it
            in the next round. Otherwise they take the places of the weakest at once.
    """

    regrows_past_budget = False

    def __init__(self, layer: Layer, wiring: Wiring) -> None:
        self.layer = layer
        self.wiring = wiring
        self.allowed = None if wiring.allowed is None else wiring.allowed.to(layer.centre.device)

    @abstractmethod
    def connections(self) -> Connections:
        """The present connections."""

    @abstractmethod
    def strength(self, connections: Connections) -> Tensor:
        """How much each of some present connections would be missed."""

    @abstractmethod
    def candidates(self, wanted: int, generator: torch.Generator) -> Connections:
        """Connections of which `wanted` may be added. A positive weight says how useful one is."""

    @abstractmethod
    def rewire(self, connections: Connections) -> None:
        """Give the layer these connections."""

    @property
    def has_gradients(self) -> bool:
        """Whether the last step said anything about candidates."""
        return True

    def replacements(self, count: int, generator: torch.Generator) -> Connections | None:
        """Connections to take the places of forbidden ones, in a layer that had `count`.

        The largest weights are chosen. None leaves the places empty.
        """
        return None

    def prepare(self, connections: int, generator: torch.Generator) -> None:  # noqa: B027
        """Get ready for a step that ends in a round, which leaves so many `connections`."""

    def close(self) -> None:  # noqa: B027
        """Let go of the layer, as there will be no more rounds."""

    def keep_signs(self) -> None:
        """Set the weights of a forbidden sign to zero, from where they can grow back.

        The bias, if there is one, keeps the field at the layer's `centre` as it was.
        """
        if self.wiring.signs is None:
            return
        layer = self.layer
        connections = layer.feature_connections()
        weights = connections.weights
        if not weights.is_floating_point():
            # Frozen codes cannot grow back, so the first round drops such connections.
            return
        excess = weights.where(self.wiring.opposes(connections, weights), 0)
        storage, entries = self._weight_entries()
        storage.view(-1)[entries] -= excess
        bias = getattr(layer, "bias", None)
        if isinstance(bias, nn.Parameter):
            joined = block_diagonal(connections, layer.networks or 1, layer.centre.shape[-1])
            lost_sums = connections.row_sums(excess * at_sources(joined, layer.centre.flatten()))
            bias.add_((connections.scale * lost_sums).view_as(bias))

    def permitted(self, connections: Connections) -> Connections:
        """Those of `connections` that the layer may have."""
        layer, size = self.layer, self.layer.centre.shape[-1]
        has_no_loops = layer.possible_inputs < size
        if self.allowed is None and not has_no_loops:
            return connections
        neurons, sources = connections.targets() % layer.out_features, connections.sources % size
        is_permitted = (neurons != sources) | (not has_no_loops)
        if self.allowed is not None:
            is_permitted &= self.allowed[neurons, sources]
            if self.wiring.symmetric:
                is_permitted &= self.allowed[sources, neurons]
        return connections.select(is_permitted)

    def _weight_entries(self) -> tuple[Tensor, Tensor | slice]:
        """The tensor that holds the weights, and the index of the connections' flat entries."""
        storage, positions = self.layer.weight_storage()
        return storage, slice(None) if positions is None else positions

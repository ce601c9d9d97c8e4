"""What `WiringPictures` measures and draws of each kind of layer."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hamtorch.models.conversion import as_matrix, dense_form
from hamtorch.nn.layer import Layer
from hamtorch.nn.memory_layer import MemoryLayer
from hamtorch.sparse.connections import Connections

_PICTURED_NEURONS = 64
# A slot counts as used if it has this share of the mean usage.
_USED_SHARE = 0.1


class Watcher(ABC):
    """What has happened to one layer since the last point.

    Attributes:
        picture_tag: The tag under which every such layer is pictured, if it is.
    """

    picture_tag: str | None = None

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def note_gradient(self) -> None:  # noqa: B027
        """See the gradients of a step."""

    @abstractmethod
    def measures(self) -> dict[str, float]:
        """The values of this point, by their tags."""

    def distributions(self) -> dict[str, Tensor]:
        """The values of any histograms, by their tags."""
        return {}

    @abstractmethod
    def first_weights(self) -> Tensor:
        """Those of the neurons that are pictured, (neurons, in)."""


def watcher_of(module: Any) -> Watcher | None:
    """A new watcher, if `module` is a layer of a kind that has one."""
    if isinstance(module, MemoryLayer):
        return _SlotWatcher(module)
    if isinstance(module, Layer):
        return _SparseWatcher(module)
    return _DenseWatcher(module) if dense_form(module) and not is_lazy(module.weight) else None


class _SlotWatcher(Watcher):
    picture_tag = "keys"

    def measures(self) -> dict[str, float]:
        usage = self.layer.usage
        return {"slots_used": float((usage > _USED_SHARE * usage.mean()).float().mean())}

    def distributions(self) -> dict[str, Tensor]:
        return {"slot_usage": self.layer.usage}

    def first_weights(self) -> Tensor:
        count, device = min(_PICTURED_NEURONS, self.layer.slots), self.layer.usage.device
        slots = torch.arange(count, device=device)
        # A head's last input is the constant.
        return torch.cat([keys.rows(slots)[:, :-1] for keys in self.layer.keys], 1)


class _NeuronWatcher(Watcher):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._is_alive: Tensor | None = None

    def note_gradient(self) -> None:
        has_gradient = self._has_gradient()
        if has_gradient is not None:
            self._is_alive = (
                has_gradient if self._is_alive is None else self._is_alive | has_gradient
            )

    def measures(self) -> dict[str, float]:
        fan_ins = self._fan_ins()
        is_alive = fan_ins > 0 if self._is_alive is None else self._is_alive
        self._is_alive = None
        return {
            "connections": int(fan_ins.sum()),
            "turnover": self._turnover(),
            "dead_neurons": int((~is_alive).sum()),
        }

    @abstractmethod
    def _fan_ins(self) -> Tensor: ...

    @abstractmethod
    def _has_gradient(self) -> Tensor | None:
        """For each neuron, whether a weight has one now; None if the layer has no gradient."""

    def _turnover(self) -> float:
        return 0.0


class _DenseWatcher(_NeuronWatcher):
    def first_weights(self) -> Tensor:
        return as_matrix(self.layer, self.layer.weight)[:_PICTURED_NEURONS]

    def _fan_ins(self) -> Tensor:
        neurons, size = as_matrix(self.layer, self.layer.weight).shape
        return torch.full((neurons,), size)

    def _has_gradient(self) -> Tensor | None:
        gradient = self.layer.weight.grad if self.layer.weight.is_leaf else None
        return None if gradient is None else as_matrix(self.layer, gradient).any(1)


class _SparseWatcher(_NeuronWatcher):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._previous: Connections | None = None

    def first_weights(self) -> Tensor:
        centre = self.layer.centre
        neurons = torch.arange(
            min(_PICTURED_NEURONS, self.layer.out_features), device=centre.device
        )
        return self.layer.feature_connections().of_neurons(neurons).dense(centre.shape[-1])[0]

    def _fan_ins(self) -> Tensor:
        return self.layer.fan_ins().flatten()

    def _has_gradient(self) -> Tensor | None:
        if not self.layer._can_be_rewired:
            return None
        weight, positions = self.layer.weight_storage()
        if weight.grad is None:
            return None
        gradient = weight.grad if positions is None else weight.grad.take(positions)
        return self.layer.feature_connections().row_sums(gradient.abs()) > 0

    def _turnover(self) -> float:
        present = Connections(*(tensor.clone() for tensor in self.layer.feature_connections()))
        previous, self._previous = self._previous or present, present
        is_new = previous.find(present.targets(), present.sources) < 0
        return int(is_new.sum()) / max(1, len(is_new))

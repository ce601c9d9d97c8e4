"""The limits that hardware puts on a network's connections."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.coercion import as_tensor
from hamtorch.sparse.connections import Connections
from hamtorch.support.checks import check_integer, check_number


@dataclass(frozen=True, eq=False)
class Wiring:
    """What may connect to what, for `store(..., wiring=)` and `Rewirer(..., wiring=)`.

    Args:
        fan_out: The most neurons that one position may feed.
        symmetric: Whether w_ij must equal w_ji, so that asynchronous recall never gains energy.
        allowed: Boolean (out, in), over flat positions. Neuron i may read position j only where
            `allowed[i, j]`.
        weight_noise: The deviation of the error in each weight, as a share of its neuron's
            largest weight. Training draws such errors afresh at every step.
        signs: For each flat position, 1 if no weight from it may be negative (excitatory), -1 if
            none may be positive (inhibitory), or 0 if they are free. This is Dale's law.

    Example:
        >>> import hamtorch as ham
        >>> ham.Wiring(fan_out=64, symmetric=True).settings()
        {'fan_out': 64, 'symmetric': True}
    """

    fan_out: int | None = None
    symmetric: bool = False
    allowed: Any = None
    weight_noise: float = 0.0
    signs: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.symmetric, bool | np.bool_):
            raise ValueError(f"symmetric must be True or False, got {self.symmetric!r}")
        values = {
            "fan_out": None if self.fan_out is None else check_integer("fan_out", self.fan_out, 1),
            "symmetric": bool(self.symmetric),
            "allowed": None if self.allowed is None else _as_mask(self.allowed),
            "weight_noise": check_number("weight_noise", self.weight_noise, 0, 1),
            "signs": None if self.signs is None else _as_signs(self.signs),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Wiring):
            return NotImplemented
        limits, other_limits = self.settings(), other.settings()
        return limits.keys() == other_limits.keys() and all(
            np.array_equal(limit, other_limits[name]) for name, limit in limits.items()
        )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Read the wiring that a memory was stored with.

        Args:
            settings: The memory's `settings`.

        Returns:
            Its wiring, which has no limits if it was given none.
        """
        return cls(**{field.name: settings.get(field.name, field.default) for field in fields(cls)})

    @property
    def needs_network_training(self) -> bool:
        """Whether only training the whole network can honour this wiring."""
        return bool(self.settings().keys() - {"allowed"})

    def settings(self) -> dict[str, Any]:
        """The limits that are set, as a memory keeps them."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if torch.is_tensor(value) or value}

    def breaches(self, connections: Connections, inputs: int) -> list[str]:
        """Check a network against this wiring.

        Args:
            connections: Such as `memory.layer.connection_list()`.
            inputs: The number of inputs that they read from.

        Returns:
            The names of the limits that they break.
        """
        connections = connections.to("cpu")
        targets, sources = connections.targets(), connections.sources.long()
        broken = []
        if self.fan_out is not None and sources.bincount(minlength=inputs).max() > self.fan_out:
            broken.append("fan_out")
        if self.allowed is not None and not self.allowed[targets, sources].all():
            broken.append("allowed")
        if self.symmetric and not connections.is_symmetric():
            broken.append("symmetric")
        if self.opposes(connections, connections.weights).any():
            broken.append("signs")
        return broken

    def opposes(self, connections: Connections, weights: Tensor) -> Tensor:
        """Find the weights whose sign this wiring forbids.

        Args:
            connections: Those of one network or of an ensemble.
            weights: One for each connection, or one for all.

        Returns:
            Boolean, (connections,).
        """
        if self.signs is None:
            return torch.zeros_like(connections.sources, dtype=torch.bool)
        signs, directions = self.signs.to(connections.sources.device), weights.sign()
        opposes = signs[connections.sources % len(signs)] * directions < 0
        if self.symmetric:
            # The same weight also runs the other way.
            opposes |= signs[connections.targets() % len(signs)] * directions < 0
        return opposes

    def check_fits(self, outputs: int, inputs: int) -> None:
        """Check this wiring against the size of a network.

        Args:
            outputs: Its neurons.
            inputs: The positions that they read from.

        Raises:
            ValueError: If `allowed` or `signs` is of another size.
        """
        if self.allowed is not None and self.allowed.shape != (outputs, inputs):
            raise ValueError(
                f"allowed= must have shape (out, in), which is {(outputs, inputs)} here, "
                f"got {tuple(self.allowed.shape)}"
            )
        if self.signs is not None and len(self.signs) != inputs:
            raise ValueError(
                f"signs= must have one for each of the {inputs:,} inputs, got {len(self.signs):,}"
            )


def _as_signs(signs: Any) -> Tensor:
    values = as_tensor(signs, "signs")
    if values.ndim != 1:
        raise ValueError(f"signs must be flat, one for each input, got shape {tuple(values.shape)}")
    if values.dtype == torch.bool or not torch.equal(values, values.sign()) or not len(values):
        raise ValueError("signs must hold only 1 (excitatory), -1 (inhibitory) and 0 (free)")
    return values.detach().to("cpu", torch.int8, copy=True)


def _as_mask(allowed: Any) -> Tensor:
    mask = as_tensor(allowed, "allowed")
    if mask.ndim != 2:
        raise ValueError(f"allowed must have shape (out, in), got {tuple(mask.shape)}")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("allowed must hold only True and False, or 1 and 0")
    return mask.to("cpu", torch.bool, copy=True).contiguous()

"""What `store` was asked for, and how a memory keeps that in its `settings`."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from hamtorch.maths.metrics import check_metric
from hamtorch.nn.base import Memory
from hamtorch.patterns.damage import DEFAULT_NOISE, OWN, Damage, flip_count, name_of, parse
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import check_bits
from hamtorch.sparse.wiring import Wiring
from hamtorch.support.checks import check_integer, check_number


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    """The limits on a memory, and the damage that it is to recall from. None is no limit.

    Attributes:
        fan_in: The most inputs of a neuron.
        connections: The most connections in the whole memory.
        bits: The most bits of a weight.
        wiring: Further limits on what may connect.
        noise: The share of positions that probes are expected to have wrong.
        damage: A function `(patterns, generator) -> probes`, to expect in place of `noise`.
        metric: The measure by which the nearest pattern is to win.

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.store([[1, 1, -1], [-1, 1, 1]], hidden=True, fan_in=2, noise=0.1)
        >>> options = ham.StoreOptions.of(memory)
        >>> options.fan_in, options.noise, options.bits
        (2, 0.1, None)
    """

    fan_in: int | None = None
    connections: int | None = None
    bits: int | None = None
    wiring: Wiring = field(default_factory=Wiring)
    noise: float = DEFAULT_NOISE
    damage: Damage | None = None
    metric: str | None = None

    def __post_init__(self) -> None:
        if check_number("noise", self.noise) >= 0.5:
            raise ValueError(f"noise must be a share below 0.5, got {self.noise!r}")
        if not isinstance(self.wiring, Wiring):
            raise ValueError(f"wiring must be a hamtorch.Wiring, got {type(self.wiring).__name__}")
        if self.metric is not None:
            check_metric(self.metric)
        if self.bits is not None:
            check_bits(self.bits)
        # NumPy's numbers become Python's, which JSON can hold.
        object.__setattr__(self, "noise", float(self.noise))
        for name in ("fan_in", "connections", "bits"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_integer(name, getattr(self, name), 1))

    @classmethod
    def of(cls, memory: Memory) -> Self:
        """The options that a memory was stored with.

        Args:
            memory: Any memory.

        Returns:
            What its `settings` hold; the defaults, if `store` did not build it.
        """
        settings = memory.settings
        damage = None
        if "damage" in settings:
            damage = _unsaved_damage if settings["damage"] == OWN else parse(settings["damage"])
        noise = settings.get("noise", cls.noise)
        return replace(
            cls.limits_of(memory), noise=noise, damage=damage, metric=settings.get("metric")
        )

    @classmethod
    def limits_of(cls, memory: Memory) -> Self:
        """`of`, but with the default noise, and no damage or metric."""
        settings = memory.settings
        return cls(
            fan_in=settings.get("fan_in"),
            connections=settings.get("connections"),
            bits=settings.get("bits"),
            wiring=Wiring.from_settings(settings),
        )

    def to_settings(self) -> dict[str, Any]:
        """The entries of `memory.settings` from which `of` gives these options back."""
        settings = {
            "fan_in": self.fan_in,
            "connections": self.connections,
            "bits": self.bits,
            **self.wiring.settings(),
            "noise": self.noise,
            "damage": None if self.damage is None else name_of(self.damage),
            "metric": self.metric,
        }
        return {name: value for name, value in settings.items() if value is not None}

    @classmethod
    def setting_names(cls) -> set[str]:
        """Every key that `to_settings` can write."""
        return {option.name for option in (*fields(cls), *fields(Wiring))} - {"wiring"}

    def updated(self, **options: Any) -> Self:
        """These options, with those that are not None replaced. A new `noise` ends the damage."""
        changes = {name: value for name, value in options.items() if value is not None}
        if "noise" in changes:
            changes.setdefault("damage", None)
        return replace(self, **changes)

    def without_limits(self) -> Self:
        """Only the noise and the damage, which mean the same for every kind of memory."""
        return type(self)(noise=self.noise, damage=self.damage)

    def flips(self, size: int) -> int:
        """The positions to change in a test probe of this `size`; 0 if `damage` makes the probe."""
        return flip_count(self.noise, size) if self.damage is None else 0

    def equal_fan_in(self, outputs: int, inputs: int) -> int:
        """The most inputs that the limits allow each of `outputs` neurons, if all get as many."""
        bounds = [inputs, self.fan_in or inputs]
        if self.connections is not None:
            bounds.append(self.connections // outputs)
        if self.wiring.fan_out is not None:
            bounds.append(self.wiring.fan_out * inputs // outputs)
        return min(bounds)

    def breaches(self, network: Connections, inputs: int) -> list[str]:
        """The names of the limits that `network`, over this many `inputs`, breaks."""
        broken = []
        if self.fan_in is not None and network.counts.max() > self.fan_in:
            broken.append("fan_in")
        if self.connections is not None and len(network.sources) > self.connections:
            broken.append("connections")
        return broken + self.wiring.breaches(network, inputs)


def _unsaved_damage(patterns: Tensor, generator: torch.Generator | None) -> Tensor:
    """Takes the place of a user's own function, which no memory can keep."""
    raise ValueError(
        "start was trained for a damage of your own, which a memory cannot keep; give "
        "damage= again, or noise= to train for that instead"
    )

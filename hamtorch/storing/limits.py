"""Everything that limits a memory's connections: its budget, its bits and its wiring."""

from dataclasses import dataclass, field
from typing import Any, Self

from hamtorch.nn.memory import AssociativeMemory
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range
from hamtorch.storing.request import Request
from hamtorch.storing.wiring import Wiring


@dataclass(frozen=True)
class Limits:
    """The arguments of `store` that bound the network. None is no limit."""

    fan_in: int | None = None
    connections: int | None = None
    bits: int | None = None
    wiring: Wiring = field(default_factory=Wiring)

    @classmethod
    def of(cls, request: Request) -> Self:
        """The checked limits of `request`. Those that it leaves out come from its `start`."""
        old = _limits_of(request.start) if isinstance(request.start, AssociativeMemory) else cls()
        limits = cls(
            request.fan_in or old.fan_in,
            request.connections or old.connections,
            old.bits if request.bits is None else request.bits,
            request.wiring or old.wiring,
        )
        if limits.bits is not None:
            code_range(limits.bits)
        size, wiring = request.patterns[0].numel(), limits.wiring
        shape = size if request.targets is None else request.targets[0].numel(), size
        if wiring.allowed is not None and wiring.allowed.shape != shape:
            raise ValueError(
                f"allowed= must have shape (out, in), which is {shape} for these patterns, "
                f"got {tuple(wiring.allowed.shape)}"
            )
        if wiring.symmetric and request.targets is not None:
            raise ValueError("symmetric=True needs patterns that recall themselves, not targets=")
        return limits

    @property
    def couple_neurons(self) -> bool:
        """Whether neurons that train apart from one another cannot honour the wiring."""
        return bool(self.wiring.symmetric or self.wiring.fan_out or self.wiring.weight_noise)

    def equal_share(self, outputs: int, inputs: int) -> int:
        """The inputs of each of `outputs` neurons, if all get as many."""
        totals = self.connections, self.wiring.fan_out and self.wiring.fan_out * inputs
        return min(self.fan_in or inputs, inputs, *(each // outputs for each in totals if each))

    def settings(self, size: int) -> dict[str, Any]:
        """What a memory of `size` inputs keeps of these, for `inspect` and a warm start."""
        budget = {} if self.connections is None else {"connections": self.connections}
        return {"fan_in": self.fan_in or size, **budget, **self.wiring.settings()}

    def breaches(self, connections: Connections, inputs: int) -> list[str]:
        """The names of the limits that `connections`, over this many `inputs`, break."""
        used = {"fan_in": int(connections.counts.max()), "connections": len(connections.sources)}
        over = [name for name, count in used.items() if count > (getattr(self, name) or count)]
        return over + self.wiring.breaches(connections, inputs)

    def to_loosen(self, network: Connections, inputs: int, failing: list[int]) -> list[str]:
        """Advice on the limits that bind the `failing` neurons of `network`, likeliest first."""
        most, wiring = int(network.counts[failing].max()), self.wiring
        advice = []
        if self.connections is not None:
            advice.append(f"raise connections= above {self.connections:,}")
        if self.fan_in is not None and self.fan_in < inputs - 1:
            advice.insert(len(advice) * (most < self.fan_in), f"raise fan_in above {self.fan_in}")
        if wiring.fan_out is not None and wiring.fan_out < len(network.counts) - 1:
            advice.append(f"raise fan_out above {wiring.fan_out}")
        if wiring.allowed is not None:
            advice.append("permit more connections in allowed=")
        if wiring.symmetric:
            advice.append("leave out symmetric=True")
        advice = advice or ["store fewer patterns"]
        if self.bits is not None:
            advice.append("use more bits" if self.bits < 8 else "leave out bits")
        return advice


def _limits_of(start: AssociativeMemory) -> Limits:
    """The limits that `start` was stored under, or the fan-in that it was pruned to since."""
    settings, bits = start.settings, start.layer.bits
    fan_in, wiring = settings.get("fan_in"), Wiring.from_settings(settings)
    counts, rows = start.layer.fan_ins(), start.pattern_rows()
    # `prune(fan_in=)` leaves equal counts. Those that training leaves say nothing of the budget.
    equal = len(counts[counts > 0].unique()) == 1 and bits is None and settings.keys() <= {"fan_in"}
    if (fan_in is None or equal) and 0 < counts.max() < (rows != rows[0]).any(0).sum() - 1:
        fan_in = int(counts.max())
    return Limits(fan_in, settings.get("connections"), bits, wiring)

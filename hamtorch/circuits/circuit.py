"""A memory as plain numbers, which is all that a format sees of it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.matching import Coding
from hamtorch.nn.base import Memory
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import survives
from hamtorch.sparse.connections import Connections


@dataclass(frozen=True, eq=False, kw_only=True)
class Circuit:
    """What every circuit has. Its tensors are on the CPU.

    Attributes:
        shape: The shape of a probe.
        output_shape: The shape of a state.
        levels: The values that a position of a probe can take; None if any.
        rounds_probes: Whether probes first move to the nearest level.
        feeds_back: Whether a state is a probe too. Not so for keys and values.
        iterates: Whether recall repeats the step until the state stops changing.
        probe_dtype: float32, or float64 if only that holds the patterns.
        state_dtype: The same for the states; but integer targets keep their own.
    """

    shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    levels: Levels | None
    rounds_probes: bool
    feeds_back: bool
    iterates: bool
    probe_dtype: torch.dtype
    state_dtype: torch.dtype

    @property
    def size(self) -> int:
        """The number of positions in a probe."""
        return math.prod(self.shape)

    @property
    def output_size(self) -> int:
        """The number of positions in a state."""
        return math.prod(self.output_shape)

    @property
    def output_levels(self) -> Tensor:
        """The ascending values that a position of a state can take."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Network(Circuit):
    """Neurons that give outputs[the number of their edges below the sum of weight × input].

    Attributes:
        links: The connections. Their scales and biases are already in `edges` and `cuts`.
        bits: The bits of a weight, or None if the weights are floating-point.
        pairs: For a quadratic layer, the two positions whose product is each input, (2, inputs).
        outputs: The neurons' levels, in float64.
        edges: (neurons, len(outputs) - 1), in float64.
        grain: A power of two of which every sum over levels is a multiple.
        reach: The most grains that such a sum can hold; infinite if probes have no levels.
        cuts: The most grains in a sum that does not pass each edge, or None if float64 cannot
            count them. They come from the memory's own arithmetic, so ties fall as they do there.
    """

    links: Connections
    bits: int | None
    pairs: Tensor | None
    outputs: Tensor
    edges: Tensor
    grain: float
    reach: float
    cuts: Tensor | None

    @property
    def output_levels(self) -> Tensor:
        return self.outputs

    def check_linear(self, job: str) -> None:
        """Raise if the neurons read products of positions."""
        if self.pairs is not None:
            raise ValueError(f"{job} has no form for a quadratic layer; export it to ONNX")


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Circuit):
    """Hidden neurons, of which the winner gives its row of `readout`. See `maths/matching.py`.

    Attributes:
        sources: The positions that each neuron reads, (neurons, fan_in).
        codes: The code that it expects at each.
        coding: How values become codes.
        shortlist: How many of the best neurons are compared with the probe at every position.
        keys: What they are compared by, (neurons, size).
        readout: (neurons, output_size).
    """

    sources: Tensor
    codes: Tensor
    coding: Coding
    shortlist: int
    keys: Tensor
    readout: Tensor

    @property
    def output_levels(self) -> Tensor:
        if self.feeds_back and self.levels is not None:
            return self.levels.values
        return self.readout.unique()

    def mismatches(self) -> Connections:
        """For two levels: weights of ±1 whose sum over codes, plus the bias, is each score."""
        codes = self.codes.long()
        return Connections.from_rows(
            1 - 2 * codes, codes >= 0, bias=codes.sum(1), columns=self.sources
        )

    def check_two_levels(self, job: str) -> None:
        """Raise unless the winner is simply the neuron with the fewest mismatches."""
        if self.coding.top != 1:
            found = "continuous values" if self.levels is None else f"{len(self.levels)} levels"
            raise ValueError(
                f"{job} takes a hidden memory of two levels, and this one has {found}; store it "
                "with levels=2, or export it to ONNX"
            )
        if self.shortlist != 1:
            raise ValueError(f"{job} needs memory.shortlist to be 1, got {self.shortlist}")


def grain_of(values: Tensor) -> float:
    """The largest power of two, up to 1, of which each of `values` is a multiple."""
    if torch.equal(values, values.round()):
        return 1.0
    mantissas, exponents = torch.frexp(values[values != 0].double())
    digits = (mantissas * 2**53).long()
    return float(torch.ldexp((digits & -digits).double(), exponents.double() - 53).min())


def ports_of(memory: Memory, outputs: Tensor) -> dict[str, Any]:
    """The fields that every circuit has, but for `iterates`."""
    levels, targets = memory.levels, memory.targets
    keeps_dtype = targets is not None and not targets.is_floating_point()
    return {
        "shape": memory.shape,
        "output_shape": memory.output_shape,
        "levels": None if levels is None else levels.to("cpu"),
        "rounds_probes": memory.rounds_probes and levels is not None,
        "feeds_back": targets is None and memory.output_shape == memory.shape,
        "probe_dtype": _float_holding(memory.patterns if levels is None else levels.values),
        "state_dtype": targets.dtype
        if targets is not None and keeps_dtype
        else _float_holding(outputs),
    }


def _float_holding(values: Tensor) -> torch.dtype:
    return torch.float32 if survives(values, torch.float32) else torch.float64

"""A memory or a network as plain numbers, which is all that a format sees of it."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.spiking import SpikingLayer
from hamtorch.nn.base import Memory
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import survives
from hamtorch.sparse.connections import Connections

# The columns of a CSV file, by their headings.
Table = dict[str, Tensor]


class UnsupportedFormatError(ValueError):
    """A kind of memory has no form in a format."""


class OnnxStep(NamedTuple):
    """The values that one step adds to an ONNX graph.

    Attributes:
        state: The next state, (batch, output size), in the circuit's `state_dtype`.
        pattern: The index of the pattern that the step found, (batch,); None if it finds none.
        doubtful: Whether each probe fails to single that pattern out, (batch,); or None.
    """

    state: str
    pattern: str | None = None
    doubtful: str | None = None


class OnnxNames(NamedTuple):
    """What an ONNX file calls its input, and the first two values of an `OnnxStep`."""

    probes: str = "probes"
    state: str = "state"
    pattern: str = "pattern"


class HardwareCost(NamedTuple):
    """What a circuit takes on a chip.

    Attributes:
        fan_ins: Each neuron's number of connections, (neurons,).
        positions_read: Each position of the probe, once for each connection that reads it.
        symmetric: Whether w_ij = w_ji; None where that has no meaning.
        weight_bits: The bits of one weight.
        accumulator_bits: The bits of the widest unsigned sum; None if sums are not integers.
        bits_by_part: What a table of the connections holds, part by part.
    """

    fan_ins: Tensor
    positions_read: Tensor
    symmetric: bool | None
    weight_bits: int
    accumulator_bits: int | None
    bits_by_part: dict[str, int]


@dataclass(frozen=True, eq=False, kw_only=True)
class Circuit:
    """The base class of circuits. Its tensors are on the CPU.

    A kind of memory subclasses it, takes these fields from `ports_of`, and overrides the method
    for each format that it has a form in. The others raise `UnsupportedFormatError`.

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

    onnx_names: ClassVar[OnnxNames] = OnnxNames()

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
        """The ascending values that a position of a state can take; by default, a probe's."""
        if self.levels is None or not self.feeds_back:
            raise UnsupportedFormatError(f"a {type(self).__name__} lists no levels for its states")
        return self.levels.values

    @property
    def chip_note(self) -> str | None:
        """What Verilog, NIR and CSV leave out of the memory's recall, as a sentence or two."""
        return None

    def csv_tables(self) -> dict[str, Table]:
        """The tables of `export_csv`, by the stems of their files' names."""
        raise self._unsupported("CSV")

    def nir_layers(self) -> list[SpikingLayer]:
        """One step as a chain of spiking layers, in which a spike is the upper of two levels."""
        raise self._unsupported("NIR")

    def onnx_step(self, graph: Graph, rows: str) -> OnnxStep:
        """Add one step to `graph`, on the value `rows`: (batch, size), in `probe_dtype`."""
        raise self._unsupported("ONNX")

    def verilog_step(self) -> list[str]:
        """One step as lines of Verilog, which read the wire `now` and drive the wire `next`.

        Both hold the index of each position's level, among `levels` and `output_levels`.
        """
        raise self._unsupported("Verilog")

    def hardware_cost(self) -> HardwareCost:
        """The sizes that `hamtorch inspect` gives."""
        raise self._unsupported("hardware")

    def _unsupported(self, form: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(
            f"this kind of memory has no {form} form: its {type(self).__name__} defines none"
        )


def ports_of(memory: Memory, outputs: Tensor) -> dict[str, Any]:
    """The fields of `Circuit` but for `iterates`, for a `memory` whose states hold `outputs`."""
    levels = memory.levels
    targets = memory.targets
    if targets is None or targets.is_floating_point():
        state_dtype = _narrowest_float(outputs)
    else:
        state_dtype = targets.dtype
    return {
        "shape": memory.shape,
        "output_shape": memory.output_shape,
        "levels": None if levels is None else levels.to("cpu"),
        "rounds_probes": memory.rounds_probes and levels is not None,
        "feeds_back": targets is None and memory.output_shape == memory.shape,
        "probe_dtype": _narrowest_float(memory.patterns if levels is None else levels.values),
        "state_dtype": state_dtype,
    }


def connection_table(connections: Connections) -> Table:
    """A row for each connection."""
    sources, weights = connections.sources, connections.weights
    return {"source": sources, "target": connections.targets(), "weight": weights}


def _narrowest_float(values: Tensor) -> torch.dtype:
    return torch.float32 if survives(values, torch.float32) else torch.float64

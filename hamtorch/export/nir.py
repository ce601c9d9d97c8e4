"""Two-level neurons as spiking ones, in the Neuromorphic Intermediate Representation."""

from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hamtorch.circuits.spiking import SpikingLayer
from hamtorch.export.folding import circuit_of
from hamtorch.export.writing import optional_package
from hamtorch.support.checks import check_choice, check_number
from hamtorch.support.files import StrPath, bytes_of, check_writable, write_files

# Importers want one threshold for all neurons, so each neuron's own goes into its bias. Integer
# sums clear it by 0.5, and so still do if a reset has subtracted it.
_THRESHOLD = 0.25
# A time constant of this share of the step leaves e⁻³² of the voltage, which float32 cannot see.
_FAST_DECAY = 1 / 32


class _Target(NamedTuple):
    """How a simulator steps its neurons, which NIR leaves open.

    Attributes:
        dt: Its default time step.
        tau: The time constant, in steps, at which a neuron keeps nothing of one step in the next:
            1 under forward Euler, and next to nothing under exponential Euler.
        delays: Whether a spike arrives one step later.
        counts: Whether a neuron spikes once for each multiple of its threshold.
        subtracts: Whether a reset may subtract the threshold, so that sums must stay clear of it.
    """

    dt: float
    tau: float = 1
    delays: bool = False
    counts: bool = False
    subtracts: bool = False


_TARGETS = {
    "snntorch": _Target(1e-4),
    "norse": _Target(1e-3),
    "sinabs": _Target(1, _FAST_DECAY, counts=True, subtracts=True),
    "delayed": _Target(1e-3, _FAST_DECAY, delays=True, subtracts=True),
}


def export_nir(
    memory: nn.Module,
    path: StrPath,
    *,
    target: str = "snntorch",
    dt: float | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a two-level memory or network as a NIR graph of `Affine` and `LIF` nodes.

    A spike is the upper level. Give a memory its probe's spikes in the first time step and none
    later; the output of time step t is then the state after t synchronous steps. A network takes an
    input in every time step, and gives the model's outputs. Needs the package `nir`.

    A hidden memory's graph holds its pruned search, `recall(widen=False)`, with no fuller search
    and no metric. The graph's metadata says so, under "note".

    Args:
        memory: Of two levels, and not quadratic; or a network of two levels, as for
            `export_verilog`.
        path: The file to write.
        target: The simulator, as a graph is right only in the one that it was made for: "snntorch",
            "norse", "sinabs", or "delayed". That is one with exponential Euler steps, in which
            each layer takes a time step, as in SpiNNaker2's equations.
        dt: The simulator's time step in seconds, if it is not the target's default.
        overwrite: Whether to replace a file that exists.

    Returns:
        The path of the file.

    Raises:
        ValueError: If it has no form in NIR, or its dense matrices would be too large.
        FileExistsError: If the file exists, and `overwrite` is False.
        ModuleNotFoundError: If `nir` is not installed.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> import nir
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, -1]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     graph = nir.read(ham.export_nir(memory, f"{folder}/memory.nir"))
        >>> sorted(graph.nodes)
        ['affine0', 'input', 'lif0', 'output']
    """
    nir = optional_package("nir")
    check_choice("target", target, tuple(_TARGETS))
    stepping = _TARGETS[target]
    if dt is not None:
        stepping = stepping._replace(dt=check_number("dt", dt, strict=True))
    path = check_writable(path, overwrite=overwrite)
    circuit = circuit_of(memory)
    layers = circuit.nir_layers()
    if stepping.subtracts:
        layers = [layer.with_whole_weights() if layer.spikes else layer for layer in layers]

    graph = _Graph(nir, stepping, circuit.size)
    last = "input"
    for index, layer in enumerate(layers):
        if circuit.feeds_back and stepping.delays and layer is layers[-1]:
            last = graph.add_waiting_layer(str(index), layer, last)
        else:
            last = graph.add_layer(str(index), layer, last)
    graph.add("output", nir.Output(np.array([len(layers[-1].threshold)])), last)
    if circuit.feeds_back:
        # The probe enters through the same weights as the state, so they are held only once.
        graph.edges.append((last, "affine0"))
    notes = {} if circuit.chip_note is None else {"note": circuit.chip_note}
    metadata = {"target": target, "dt": stepping.dt, **notes}
    contents = nir.NIRGraph(graph.nodes, graph.edges, metadata=metadata)
    write_files({path: bytes_of(lambda file: nir.write(file, contents))})
    return path


class _Graph:
    """The nodes and edges of a graph for one target. Each `add` gives the name of its last node."""

    def __init__(self, nir: ModuleType, target: _Target, size: int) -> None:
        self._nir, self._target, self._size = nir, target, size
        self.nodes = {"input": nir.Input(np.array([size]))}
        self.edges: list[tuple[str, str]] = []

    def add(self, name: str, node: Any, source: str) -> str:
        self.nodes[name] = node
        self.edges.append((source, name))
        return name

    def add_layer(self, suffix: str, layer: SpikingLayer, source: str) -> str:
        weight, threshold, spikes = layer
        if not spikes:
            return self._add_affine(f"affine{suffix}", weight, -threshold, source)
        if not self._target.counts:
            return self._add_neurons(suffix, weight, _THRESHOLD - threshold, source)
        # Of two neurons, that whose input is higher by a threshold spikes just once more.
        bias = torch.cat([_THRESHOLD - threshold, -threshold])
        pairs = self._add_neurons(suffix, weight.repeat(2, 1), bias, source)
        eye = torch.eye(len(threshold), device="cpu")
        return self._add_affine(f"pair{suffix}", torch.cat([eye, -eye], 1), 0 * eye[0], pairs)

    def add_waiting_layer(self, suffix: str, layer: SpikingLayer, source: str) -> str:
        """A layer that is silent in the first step, when its bias alone would spoil the probe.

        The bias comes from a neuron that always spikes, and so is delayed as the probe is.
        """
        weight, threshold, _ = layer
        zeros = torch.zeros(1, self._size, device="cpu")
        clock = self._add_neurons("_clock", zeros, zeros.new_ones(1), "input")
        bias = self._add_affine("bias", (_THRESHOLD - threshold)[:, None], 0 * threshold, clock)
        neurons = self._add_neurons(suffix, weight, 0 * threshold, source)
        self.edges.append((bias, neurons))
        return neurons

    def _add_affine(self, name: str, weight: Tensor, bias: Tensor, source: str) -> str:
        return self.add(
            name, self._nir.Affine(weight.float().numpy(), bias.float().numpy()), source
        )

    def _add_neurons(self, suffix: str, weight: Tensor, bias: Tensor, source: str) -> str:
        ones = np.ones(len(bias), np.float32)
        tau = self._target.tau * self._target.dt * ones
        neurons = self._nir.LIF(
            tau=tau, r=ones, v_leak=0 * ones, v_threshold=_THRESHOLD * ones, v_reset=0 * ones
        )
        currents = self._add_affine(f"affine{suffix}", weight, bias, source)
        return self.add(f"lif{suffix}", neurons, currents)

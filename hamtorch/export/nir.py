"""A two-level memory as spiking neurons, in the Neuromorphic Intermediate Representation."""

import itertools
from pathlib import Path

import numpy as np

from hamtorch.export.folding import circuit_of
from hamtorch.export.writing import optional_package
from hamtorch.nn.base import Memory
from hamtorch.support.checks import check_number
from hamtorch.support.files import StrPath, bytes_of, check_writable, write_files

# Importers want one threshold for all neurons, so each neuron's own goes into its bias.
_THRESHOLD = 0.5


def export_nir(memory: Memory, path: StrPath, *, dt: float = 1e-4, overwrite: bool = False) -> Path:
    """Write a two-level memory as a recurrent NIR graph of `Affine` and `LIF` nodes.

    A spike is the upper level. Give the probe's spikes in the first time step and none later; the
    output of time step t is then the state after t synchronous steps. Needs the package `nir`.

    A hidden memory's graph holds its pruned search, `recall(widen=False)`, with no fuller search
    and no metric. The graph's metadata says so, under "note".

    Args:
        memory: Of two levels, and not quadratic.
        path: The file to write.
        dt: The simulator's time step in seconds; snnTorch always takes 1e-4. It is every neuron's
            time constant, so that nothing is left of one step's voltage in the next.
        overwrite: Whether to replace a file that exists.

    Returns:
        The path of the file.

    Raises:
        ValueError: If the memory has no form in NIR, or its dense matrices would be too large.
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
    dt = check_number("dt", dt, strict=True)
    path = check_writable(path, overwrite=overwrite)
    circuit = circuit_of(memory)
    layers = circuit.nir_layers()

    nodes = {"input": nir.Input(np.array([circuit.size]))}
    for index, (weight, threshold) in enumerate(layers):
        bias = _THRESHOLD - threshold
        ones = np.ones(len(threshold), np.float32)
        nodes[f"affine{index}"] = nir.Affine(weight.float().numpy(), bias.float().numpy())
        nodes[f"lif{index}"] = nir.LIF(
            tau=dt * ones, r=ones, v_leak=0 * ones, v_threshold=_THRESHOLD * ones, v_reset=0 * ones
        )
    nodes["output"] = nir.Output(np.array([len(layers[-1].threshold)]))
    edges = list(itertools.pairwise(nodes))
    if circuit.feeds_back:
        # The probe enters through the same weights as the state, so they are held only once.
        edges.append((f"lif{len(layers) - 1}", "affine0"))
    notes = {} if circuit.chip_note is None else {"note": circuit.chip_note}
    graph = nir.NIRGraph(nodes, edges, metadata={"dt": dt, **notes})
    write_files({path: bytes_of(lambda file: nir.write(file, graph))})
    return path

"""A two-level memory as spiking neurons, in the Neuromorphic Intermediate Representation."""

import itertools
import math
from functools import singledispatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, Lookup, Network
from hamtorch.export.folding import circuit_of
from hamtorch.export.writing import optional_package
from hamtorch.nn.base import Memory
from hamtorch.sparse.connections import Connections
from hamtorch.support.checks import check_number
from hamtorch.support.files import StrPath, bytes_of, check_writable, write_files

# NIR's matrices are dense. This many float32 weights take 1 GB.
_MOST_WEIGHTS = 2**28
# Importers want one threshold for all neurons, so each neuron's own goes into its bias.
_THRESHOLD = 0.5


class _Spiking(NamedTuple):
    """Neurons that spike where weight @ spikes > edge."""

    weight: Tensor
    edge: Tensor


def export_nir(memory: Memory, path: StrPath, *, dt: float = 1e-4, overwrite: bool = False) -> Path:
    """Write a two-level `memory` as a recurrent NIR graph of `Affine` and `LIF` nodes.

    A spike is the upper level. Give the probe's spikes in the first time step and none later; the
    output of time step t is then the state after t synchronous steps. Needs the package `nir`.

    Args:
        memory: Of two levels, and not quadratic.
        path: The file to write.
        dt: The simulator's time step in seconds; snnTorch always takes 1e-4. It is every neuron's
            time constant, so that nothing is left of one step's voltage in the next.
        overwrite: Whether to replace a file that exists.
    """
    nir, dt = optional_package("nir"), check_number("dt", dt, strict=True)
    path, circuit = check_writable(path, overwrite=overwrite), circuit_of(memory)
    nodes = {"input": nir.Input(np.array([circuit.size]))}
    for place, (weight, edge) in enumerate(_layers(circuit)):
        ones, bias = np.ones(len(edge), np.float32), _THRESHOLD - edge
        nodes[f"affine{place}"] = nir.Affine(weight.float().numpy(), bias.float().numpy())
        nodes[f"lif{place}"] = nir.LIF(dt * ones, ones, 0 * ones, _THRESHOLD * ones, 0 * ones)
    # The probe enters through the same weights as the state, so they are held only once.
    loop = [(f"lif{place}", "affine0")] if circuit.feeds_back else []
    nodes["output"] = nir.Output(np.array([len(edge)]))
    graph = nir.NIRGraph(nodes, [*itertools.pairwise(nodes), *loop], metadata={"dt": dt})
    write_files({path: bytes_of(lambda file: nir.write(file, graph))})
    return path


@singledispatch
def _layers(circuit: Circuit) -> list[_Spiking]:
    raise NotImplementedError


@_layers.register
def _network_layers(network: Network) -> list[_Spiking]:
    network.check_linear("NIR")
    levels, links = network.levels, network.links
    if levels is None or len(levels) != 2 or len(network.outputs) != 2:
        found = "continuous keys" if levels is None else f"{max(len(levels), len(network.outputs))}"
        raise ValueError(
            f"a spike carries two levels, and this memory has {found}; for NIR, store it with "
            "levels=2"
        )
    _check_size(network.size * network.output_size, "export it to ONNX or Verilog")
    low, high = levels.values.tolist()
    edges = network.edges if network.cuts is None else (network.cuts + 0.5) * network.grain
    weights = links.weights.double()
    edge = (edges[:, 0] - low * links.row_sums(weights)) / (high - low)
    if torch.equal(weights, weights.round()):
        # Halfway between whole sums, neither rounding nor the importer's rule for ties matters.
        edge = edge.floor() + 0.5
    return [_Spiking(_matrix(links, network.size), edge)]


@_layers.register
def _lookup_layers(lookup: Lookup) -> list[_Spiking]:
    """One neuron judges each pair of patterns, and a pattern wins if it beats all the others."""
    lookup.check_two_levels("NIR")
    count, links = len(lookup.readout), lookup.mismatches()
    duels = math.comb(count, 2)
    _check_size(duels * (lookup.size + count), "store fewer patterns, or export it to Verilog")
    weight, bias = _matrix(links, lookup.size), links.bias
    first, second = torch.triu_indices(count, count, 1, device="cpu")
    # A duel spikes if its second pattern has fewer mismatches, so a tie goes to the first.
    layers = [_Spiking(weight[first] - weight[second], bias[second] - bias[first] + 0.5)]
    votes, each = weight.new_zeros(count, duels), torch.arange(duels, device="cpu")
    votes[first, each], votes[second, each] = -1, 1
    layers.append(_Spiking(votes, torch.arange(count, device="cpu") - 0.5))
    if count == 1:
        layers = [_Spiking(0 * weight, weight.new_full((1,), -0.5))]
    if len(levels := lookup.output_levels) == 2:
        upper = (lookup.readout == levels[1]).T.contiguous()
        layers.append(_Spiking(upper, weight.new_full((len(upper),), 0.5)))
    return layers


def _matrix(links: Connections, size: int) -> Tensor:
    matrix = torch.zeros(len(links.counts), size, dtype=torch.float32, device="cpu")
    places = links.targets(), links.sources.long()
    return matrix.index_put_(places, links.weights.float(), accumulate=True)


def _check_size(weights: int, advice: str) -> None:
    if weights > _MOST_WEIGHTS:
        raise ValueError(
            f"NIR holds dense matrices, and this memory needs {weights:,} weights there, past the "
            f"limit of {_MOST_WEIGHTS:,}; {advice}"
        )

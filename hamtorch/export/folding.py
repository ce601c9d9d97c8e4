"""Turns a memory into a circuit. Only here are the kinds of memory told apart."""

import math
from typing import Any

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, Lookup, Network
from hamtorch.maths.matching import Coding
from hamtorch.nn.base import Memory
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.patterns.precision import survives
from hamtorch.sparse.connections import Connections

_FLOAT64_WHOLE = 2**52


@torch.no_grad()
def circuit_of(memory: Memory) -> Circuit:
    """The circuit that recalls as `memory` does, with biases and scales folded into thresholds."""
    if not isinstance(memory, AssociativeMemory | HiddenMemory):
        raise ValueError(
            f"export takes an AssociativeMemory or a HiddenMemory, got {type(memory).__name__}"
        )
    memory.check_plain("export")
    return _lookup(memory) if isinstance(memory, HiddenMemory) else _network(memory)


def grain_of(values: Tensor) -> float:
    """The largest power of two, up to 1, of which each of `values` is a multiple."""
    if torch.equal(values, values.round()):
        return 1.0
    mantissas, exponents = torch.frexp(values[values != 0].double())
    digits = (mantissas * 2**53).long()
    return float(torch.ldexp((digits & -digits).double(), exponents.double() - 53).min())


def _lookup(memory: HiddenMemory) -> Lookup:
    low, gain, top = memory.coding
    readout = memory.outputs.cpu().reshape(memory.count, -1)
    return Lookup(
        **_ports(memory, readout),
        iterates=False,
        sources=memory.sources.cpu().long(),
        codes=memory.codes.cpu(),
        coding=Coding(low.cpu().double(), gain.cpu().double(), top),
        shortlist=memory.shortlist,
        keys=memory.patterns.cpu().flatten(1),
        readout=readout,
    )


def _network(memory: AssociativeMemory) -> Network:
    layer, stairs = memory.layer, memory.threshold.stairs.to("cpu").to(torch.float64)
    ports = _ports(memory, stairs.values)
    if isinstance(layer, QuadraticLayer):
        links, pairs = _pair_connections(layer)
    else:
        links, pairs = layer.connection_list().to("cpu"), None
    links.check(memory.size if pairs is None else pairs.shape[1])
    scale, bias = links.scale.double(), links.bias.double()

    grain, reach, cuts = grain_of(links.weights), math.inf, None
    if (levels := ports["levels"]) is not None:
        values = levels.values.double()
        largest = float(values.abs().max() / grain_of(values)) ** layer.order
        weights, grain = links.weights.double() / grain, grain * grain_of(values) ** layer.order
        reach = largest * float(links.row_sums(weights.abs()).max())
        if reach < _FLOAT64_WHOLE:
            in_grains = links._replace(weights=weights, scale=scale * grain)
            cuts = in_grains.cuts(stairs.thresholds, largest)
    return Network(
        **ports,
        iterates=ports["feeds_back"],
        links=links,
        bits=layer.bits,
        pairs=pairs,
        outputs=stairs.values,
        edges=(stairs.thresholds - bias[:, None]) / scale[:, None],
        grain=grain,
        reach=reach,
        cuts=cuts,
    )


def _pair_connections(layer: QuadraticLayer) -> tuple[Connections, Tensor]:
    """Connections from the pairs in use, with weights that stand for both orders of a pair."""
    links = Connections.from_rows(2 * layer.masked_weight, layer.mask, layer.bias).to("cpu")
    used, sources = links.sources.long().unique(return_inverse=True)
    pairs = torch.triu_indices(layer.in_features, layer.in_features, 1, device="cpu")
    return links._replace(sources=sources), pairs[:, used]


def _ports(memory: Memory, outputs: Tensor) -> dict[str, Any]:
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

"""An associative memory as a circuit."""

import math

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Network, grain_of, ports_of
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.sparse.connections import Connections

_FLOAT64_WHOLE = 2**52


def to_circuit(memory: AssociativeMemory) -> Network:
    layer, stairs = memory.layer, memory.threshold.stairs.to("cpu").to(torch.float64)
    ports = ports_of(memory, stairs.values)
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

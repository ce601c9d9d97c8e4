"""An associative memory as a circuit of threshold neurons."""

import math

import torch
from torch import Tensor

from hamtorch.circuits.circuit import ports_of
from hamtorch.circuits.threshold import FLOAT64_HALVES, ThresholdCircuit, common_unit
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.sparse.connections import Connections


def to_circuit(memory: AssociativeMemory) -> ThresholdCircuit:
    """The circuit of `memory`, with its scales and biases folded into thresholds."""
    layer = memory.layer
    output_levels = memory.threshold.stairs.to("cpu").to(torch.float64)
    ports = ports_of(memory, output_levels.values)
    pairs = None
    if isinstance(layer, QuadraticLayer):
        links, pairs = _pair_connections(layer)
    else:
        links = layer.connection_list().to("cpu")
    links.check(memory.size if pairs is None else pairs.shape[1])
    scale = links.scale.double()
    bias = links.bias.double()

    weight_unit = common_unit(links.weights)
    unit = weight_unit
    max_units = math.inf
    cuts = None
    if ports["levels"] is not None:
        values = ports["levels"].values.double()
        value_unit = common_unit(values)
        unit = weight_unit * value_unit**layer.order
        max_input = float(values.abs().max() / value_unit) ** layer.order
        integer_weights = links.weights.double() / weight_unit
        max_units = max_input * float(links.row_sums(integer_weights.abs()).max())
        if max_units < FLOAT64_HALVES:
            integer_links = links._replace(weights=integer_weights, scale=scale * unit)
            cuts = integer_links.cuts(output_levels.thresholds, max_input)
    return ThresholdCircuit(
        **ports,
        iterates=ports["feeds_back"],
        links=links,
        bits=layer.bits,
        pairs=pairs,
        outputs=output_levels.values,
        edges=(output_levels.thresholds - bias[:, None]) / scale[:, None],
        unit=unit,
        max_units=max_units,
        cuts=cuts,
    )


def _pair_connections(layer: QuadraticLayer) -> tuple[Connections, Tensor]:
    """Connections from the pairs in use, with weights that stand for both orders of a pair."""
    links = layer.feature_connections().to("cpu")
    used, sources = links.sources.long().unique(return_inverse=True)
    pairs = torch.triu_indices(layer.in_features, layer.in_features, 1, device="cpu")
    return links._replace(sources=sources, weights=2 * links.weights), pairs[:, used]

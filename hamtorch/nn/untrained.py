"""The layer and threshold of a memory that has only its prior."""

from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.priors import Prior
from hamtorch.maths.staircase import matched
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.levels import MAX_LEVELS, Levels
from hamtorch.patterns.precision import holding_dtype


def untrained_parts(
    patterns: Tensor, levels: Values | None, prior: str | Prior, bias: bool, **pruning: Any
) -> tuple[HebbianLayer, MultilevelThreshold]:
    """What `AssociativeMemory.from_patterns` builds."""
    found = Levels.of(patterns, levels)
    most = MAX_LEVELS if found.is_integer else max(2, min(256, patterns.numel() // 2))
    if levels is None and len(found) > most:
        raise ValueError(
            f"the patterns look continuous, with {len(found):,} distinct values; store(patterns) "
            "keeps those exactly, and quantize(patterns, 4) gives them levels"
        )
    states = found.balance(patterns.flatten(1))
    layer = HebbianLayer.from_patterns(
        states.to(holding_dtype(states, patterns.dtype)),
        prior=prior,
        bias=bias or found.middle != 0,
        **pruning,
    )
    with torch.no_grad():
        edges = matched(found.balanced(), layer(states), states).thresholds
        sums = layer.weight.sum(-1, dtype=states.dtype)
        own_bias = 0 * sums if layer.bias is None else layer.bias.to(states)
        stairs, offset, centre = found.unbalance(edges, own_bias, sums, layer.centre)
    if layer.bias is not None:
        weight = layer.weight.to(holding_dtype(offset, layer.weight.dtype))
        layer = HebbianLayer.from_weight(weight, mask=layer.mask, bias=offset, centre=centre)
    edges = stairs.thresholds.to(holding_dtype(stairs.thresholds, layer.weight.dtype))
    return layer, MultilevelThreshold(found.values, edges)

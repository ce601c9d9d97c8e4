"""Whether a network under training recalls its probes."""

from typing import Any

import torch
from torch import Tensor

from hamtorch.maths import measures
from hamtorch.maths.dynamics import settle, settle_networks
from hamtorch.nn.layer import Layer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels

# The default of `recall`.
_MAX_STEPS = 50
# Selecting networks copies their weights, so finished ones are carried along until only this
# share of the selection is still running.
_RESELECT_BELOW = 0.7


@torch.no_grad()
def recalled(
    layer: Layer, threshold: MultilevelThreshold, probes: Tensor, targets: Tensor, iterate: bool
) -> dict[str, Tensor]:
    """Whether each probe counts under each measure, as booleans (count,) or (networks, count)."""
    levels = threshold.stairs
    dtype = torch.promote_types(layer.centre.dtype, levels.values.dtype)
    probes = probes.to(layer.centre.device, dtype)
    targets = targets.to(layer.centre.device, dtype)
    with torch.autocast(probes.device.type, enabled=False):
        field = layer(probes)
        # The soft output is that of the same network on ±1.
        scaled = Levels(levels.values, levels.thresholds / levels.unit).to(field)
        hits = {
            "one_step": measures.exact(threshold(field), targets),
            "tolerance": measures.tolerance(field / levels.unit, targets, scaled),
        }
        if iterate:
            end, at_rest = _settled(layer, threshold, probes)
            hits["settled"] = measures.exact(end, targets) & at_rest
    return hits


def _settled(layer: Any, threshold: MultilevelThreshold, probes: Tensor) -> tuple[Tensor, Tensor]:
    """Where each probe ends, and whether it is at rest there."""
    if layer.networks is None:
        end = settle(lambda states, _: threshold(layer(states)).to(states), probes, _MAX_STEPS)
        return end.state, torch.as_tensor(end.converged, device=probes.device)
    sublayer = layer
    selected = torch.arange(layer.networks, device="cpu")

    def update(states: Tensor, running: Tensor) -> Tensor:
        nonlocal sublayer, selected
        if len(running) == layer.networks:
            sublayer, selected = layer, running
        elif len(running) <= _RESELECT_BELOW * len(selected):
            sublayer, selected = layer.select(running), running
        if len(running) == len(selected):
            return threshold(sublayer(states)).to(states)
        indices = torch.searchsorted(selected, running).to(states.device)
        padded = states.new_zeros(len(selected), *states.shape[1:]).index_copy_(0, indices, states)
        return threshold(sublayer(padded).index_select(0, indices)).to(states)

    return settle_networks(update, probes, _MAX_STEPS)

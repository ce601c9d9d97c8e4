"""Whether a network under training recalls its probes."""

from typing import Any

import torch
from torch import Tensor

from hamtorch.maths import measures
from hamtorch.maths.dynamics import settle, settle_networks
from hamtorch.nn.layer import Layer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels

_MAX_STEPS = 50


@torch.no_grad()
def recalled(
    layer: Layer, threshold: MultilevelThreshold, probes: Tensor, targets: Tensor, iterate: bool
) -> dict[str, Tensor]:
    """Whether each probe counts under each measure, as booleans (count,) or (networks, count)."""
    stairs = threshold.stairs
    dtype = torch.promote_types(layer.centre.dtype, stairs.values.dtype)
    probes, targets = (rows.to(layer.centre.device, dtype) for rows in (probes, targets))
    with torch.autocast(probes.device.type, enabled=False):
        field = layer(probes)
        # The soft output is that of the same network on ±1.
        scaled = Levels(stairs.values, stairs.thresholds / stairs.unit).to(field)
        hits = {
            "one_step": measures.exact(threshold(field), targets),
            "tolerance": measures.tolerance(field / stairs.unit, targets, scaled),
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
    some, held = layer, torch.arange(layer.networks, device="cpu")

    def update(states: Tensor, networks: Tensor) -> Tensor:
        nonlocal some, held
        # Selecting copies the weights, so finished networks are carried along for a while.
        if len(networks) == layer.networks:
            some, held = layer, networks
        elif len(networks) <= 0.7 * len(held):
            some, held = layer.select(networks), networks
        if len(networks) == len(held):
            return threshold(some(states)).to(states)
        places = torch.searchsorted(held, networks).to(states.device)
        padded = states.new_zeros(len(held), *states.shape[1:]).index_copy_(0, places, states)
        return threshold(some(padded).index_select(0, places)).to(states)

    return settle_networks(update, probes, _MAX_STEPS)

"""Fits the neurons and the rules to data in its own values, such as 0 and 255."""

import torch
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.patterns.levels import Levels, midpoints

# Training data with more values than 8-bit pixels have is taken to be continuous.
_MAX_DATA_LEVELS = 256
# A prior's fields follow the targets, with a correlation towards 1. Those of a random start say
# nothing, with one near 0. This is halfway.
_MIN_PRIOR_CORRELATION = 0.5


def holds_only(rows: Tensor, levels: Levels) -> bool:
    """Whether every value of `rows` is one of `levels`."""
    values = levels.values.to(rows.device)
    return bool(torch.isin(rows.to(values.dtype), values).all())


def input_levels(probes: Tensor, neurons: Levels) -> Levels:
    """The values that `probes` take. For continuous ones, two with their mean and deviation."""
    if holds_only(probes, neurons):
        return neurons.to(probes.device)
    levels = Levels.of(probes)
    if len(levels) <= _MAX_DATA_LEVELS:
        return levels
    deviation, mean = torch.std_mean(probes.to(levels.values))
    return Levels.listed(torch.stack([mean - deviation, mean + deviation]))


@torch.no_grad()
def shrink_to_hebbian_units(layer: Layer, probes: Tensor, targets: Tensor) -> None:
    """Scale down a prior made from values such as 0 and 255, which no step of a rule could move."""
    levels = Levels.of(targets)
    if len(levels) == 2 and layer.is_plain:
        typical = layer(probes.to(layer.centre)).abs().mean(dtype=torch.float32) / levels.unit
        for parameter in layer.parameters():
            parameter.div_((typical / layer.in_features).clamp_min(1))


@torch.no_grad()
def neurons_for(layer: Layer, probes: Tensor, targets: Tensor) -> Levels:
    """The levels of `targets`, with thresholds that suit the fields which `layer` starts with."""
    levels = Levels.of(targets).to(layer.centre.device)
    if len(levels) > _MAX_DATA_LEVELS:
        raise ValueError(
            f"the targets take {len(levels):,} values, too many to be levels; round them with "
            "quantize, or give threshold="
        )
    fields = layer(probes.to(layer.centre)).flatten().to(levels.values)
    flat_targets = targets.flatten().to(fields)
    gain = fields.std() / flat_targets.std()
    gain = torch.where(gain.isfinite() & (gain > 0), gain, 1)
    if torch.corrcoef(torch.stack([fields, flat_targets]))[0, 1] > _MIN_PRIOR_CORRELATION:
        thresholds = fields.mean() + gain * (midpoints(levels.values) - flat_targets.mean())
    else:
        thresholds = gain * (midpoints(levels.values) - levels.middle)
    return Levels(levels.values, thresholds)

"""Keeping a layer's centre and spread those of the keys that are written to it, until it trains."""

import math

import torch
from torch import Tensor

from hamtorch.nn.slots import Slots
from hamtorch.patterns.precision import field_dtype

# The typical length of a standardised input, beside the 1 that is appended to it.
_INPUT_LENGTH = 2
# Stored keys are rewritten once the centre or the spread is off by this share of the keys' extent.
_MAX_DRIFT = 0.25
# A check reads every key, so it waits until the examples have grown by this factor, or one of them
# is so many spreads away.
_GROWTH, _FAR = 1.1, 10
# So narrow that a slot is further than any other from every query.
_DORMANT_LOG_RADIUS = -30


def standardize(layer: Slots, keys: Tensor) -> None:
    """Fit the centre and spread to `keys` (count, in) and those that `layer` holds, if it can."""
    if layer._is_trained:
        return
    slots = layer.is_written.nonzero()[:, 0]
    keys = keys.to(field_dtype(keys.device))
    if len(slots) == 0:
        _set(layer, *_centre_and_spread(keys, keys.new_ones(len(keys)), layer.heads))
        layer.log_radii.fill_(_DORMANT_LOG_RADIUS)
        return
    # A pruned key no longer says where its example was.
    is_pruned = any((head.fan_ins() < head.in_features).any() for head in layer.keys)
    if is_pruned or not _is_check_due(layer, keys):
        return
    held = layer._contents(slots, keys.dtype)
    standard = torch.cat([rows[:, :-1] / rows[:, -1:] for _, rows in layer._by_head(held.keys)], 1)
    places = standard * layer.spread + layer.centre
    counts = torch.cat([held.usage, keys.new_ones(len(keys))])
    centre, spread = _centre_and_spread(torch.cat([places, keys]), counts, layer.heads)
    shift = (centre - layer.centre).norm() / (_INPUT_LENGTH * layer.heads**0.5)
    # Copies of one key differ by the rounding of the one that is held.
    are_distinct = spread > layer._resolution * shift
    if are_distinct and torch.maximum(shift, (spread - layer.spread).abs()) > _MAX_DRIFT * spread:
        _set(layer, centre, spread)
        layer._assign(slots, held._replace(keys=torch.cat(layer._queries(places), 1)))


def _is_check_due(layer: Slots, keys: Tensor) -> bool:
    count = max(1, float(layer.usage.sum()))
    has_grown = int(math.log(count + len(keys), _GROWTH)) > int(math.log(count, _GROWTH))
    return has_grown or bool((keys - layer.centre).abs().max() > _FAR * layer.spread)


def _centre_and_spread(keys: Tensor, counts: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    shares = counts / counts.sum()
    # One distinct key gives only a scale.
    centre = shares @ keys if (keys != keys[0]).any() else torch.zeros_like(keys[0])
    length = (shares @ (keys - centre).square().sum(1) / heads).sqrt()
    return centre, (length / _INPUT_LENGTH).where(length > 0, 1)


def _set(layer: Slots, centre: Tensor, spread: Tensor) -> None:
    layer.centre.copy_(centre)
    layer.spread.copy_(spread)

"""Flat probes and targets from whatever a `DataLoader` gives."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.patterns.coercion import as_tensor

# The part of a loader that is read ahead, to find its levels and to measure recall on.
_SAMPLE_VALUES = 2**22


class Pairs(NamedTuple):
    """Examples, with a leading `networks` dimension for an ensemble.

    Attributes:
        probes: (count, in).
        targets: (count, out).
        shape: The shape that one probe came in.
        autoassociative: Whether the targets are the probes, or those without their damage.
    """

    probes: Tensor
    targets: Tensor
    shape: tuple[int, ...]
    autoassociative: bool


def pairs_in(batch: Any, layer: Layer) -> Pairs:
    """The examples in `batch`: patterns, (patterns,) or (probes, targets), checked for `layer`."""
    parts = batch if isinstance(batch, tuple | list) else [batch]
    if len(parts) not in (1, 2) or not all(isinstance(part, Tensor | np.ndarray) for part in parts):
        types = ", ".join(type(part).__name__ for part in parts)
        raise ValueError(f"a batch must be a tensor of patterns or (probes, targets), got {types}")
    shaped_probes = as_tensor(parts[0], "probes")
    shaped_targets = as_tensor(parts[-1], "targets")
    probes = _flat(shaped_probes, layer, layer.in_features, "probes")
    targets = _flat(shaped_targets, layer, layer.out_features, "targets")
    if probes.shape[:-1] != targets.shape[:-1]:
        raise ValueError(f"a batch has {probes.shape[-2]} probes, but {targets.shape[-2]} targets")
    shape = tuple(shaped_probes.shape[probes.ndim - 1 :])
    return Pairs(probes, targets, shape, len(parts) == 1 or layer.autoassociative)


def sample_of(batches: Iterable[Any], layer: Layer) -> Pairs | None:
    """The examples in `batches`, or the first four million values of them; None if it is empty."""
    sample = []
    values = 0
    for batch in batches:
        sample.append(pairs_in(batch, layer))
        values += sample[-1].probes.numel()
        if values >= _SAMPLE_VALUES:
            break
    if not sample:
        return None
    return sample[0]._replace(
        probes=torch.cat([pairs.probes for pairs in sample], -2),
        targets=torch.cat([pairs.targets for pairs in sample], -2),
    )


def all_gather_pairs(pairs: Pairs) -> Pairs:
    """Every process's examples, in the order from which a `DistributedSampler` dealt them.

    The rules are not sums over examples: one is sequential, and another follows the worst pattern.
    So the processes share their batches, where DDP would share gradients.
    """
    parts: list[Any] = [None] * dist.get_world_size()
    local = pairs.probes.to("cpu", copy=True), pairs.targets.to("cpu", copy=True)
    dist.all_gather_object(parts, local)
    all_probes, all_targets = zip(*parts, strict=True)
    local_indices = torch.cat([torch.arange(rows.shape[-2], device="cpu") for rows in all_probes])
    order = local_indices.argsort(stable=True)
    device = pairs.probes.device
    return pairs._replace(
        probes=torch.cat(all_probes, -2)[..., order, :].to(device),
        targets=torch.cat(all_targets, -2)[..., order, :].to(device),
    )


def unique_pairs(pairs: Pairs) -> Pairs:
    """`pairs` without repeats, which come when processes read the same examples."""
    probes, targets = pairs.probes, pairs.targets
    both = torch.cat([probes, targets], -1).unique(dim=-2)
    inputs, outputs = both.split([probes.shape[-1], targets.shape[-1]], -1)
    return pairs._replace(probes=inputs.to(probes.dtype), targets=outputs.to(targets.dtype))


def _flat(rows: Tensor, layer: Layer, size: int, name: str) -> Tensor:
    ensemble = () if layer.networks is None else (layer.networks,)
    leading = len(ensemble) + 1
    fits = rows.ndim >= leading and math.prod(rows.shape[leading:]) == size
    if not fits or rows.shape[: leading - 1] != ensemble:
        expected = ", ".join(map(str, (*ensemble, "count", size)))
        are_labels = name == "targets" and rows.ndim == leading
        advice = "; leave class labels out, or make them one-hot" if are_labels else ""
        raise ValueError(
            f"this layer needs {name} of shape ({expected}), or images of as many values, got "
            f"{tuple(rows.shape)}{advice}"
        )
    return rows.reshape(*rows.shape[:leading], size)

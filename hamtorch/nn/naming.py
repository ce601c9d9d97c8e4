"""Which stored pattern a recall reached, and how far its probe was from that."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.matching import FULL_ERROR
from hamtorch.patterns.levels import Levels

_BATCH_VALUES = 2**22


def fingerprints(indices: Tensor) -> Tensor:
    """64 bits for each row of level `indices`: their sum, each times a fixed odd number.

    Files keep these, so the numbers must never change. They are the outputs of SplitMix64.
    """
    factors = np.arange(1, indices.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        factors = (factors ^ factors >> np.uint64(shift)) * np.uint64(factor)
    sums = np.einsum("rn,n->r", indices.cpu().numpy(), (factors | np.uint64(1)).view(np.int64))
    return torch.from_numpy(sums).to(indices.device)


def first_match(wanted: Tensor, held: Tensor) -> Tensor:
    """For each of `wanted` (rows,), the first place where `held` (count,) has it; else -1."""
    if len(held) == 0:
        return torch.full_like(wanted, -1)
    ranked, places = held.sort(stable=True)
    at = torch.searchsorted(ranked, wanted).clamp_max(len(held) - 1)
    return places[at].where(ranked[at] == wanted, -1)


def distances(probes: Tensor, patterns: Tensor, known: Tensor | None, span: float) -> Tensor:
    """The mean capped error (*,) over the known positions of rows whose values cover `span`."""
    errors = (probes.float() - patterns.float()).abs_().div_(FULL_ERROR * span).clamp_max_(1)
    if known is None:
        return errors.mean(-1)
    return errors.where(known, 0).sum(-1) / known.sum(-1).clamp_min(1)


def name_states(
    probes: Tensor, known: Tensor | None, states: Tensor, levels: Levels, held: Tensor
) -> tuple[Tensor, Tensor]:
    """The pattern and distance for `states` (rows, size), given the patterns' fingerprints."""
    nearest = levels.nearest(states)
    on_levels = (nearest.to(states.dtype) == states).all(1)
    indices = levels.indices(nearest.where(on_levels.unsqueeze(1), levels.values[0]), "states")
    pattern = first_match(fingerprints(indices), held).where(on_levels, -1)
    span = float(levels.values[-1]) - float(levels.values[0])
    return pattern, distances(probes, states, known, span)


def name_values(
    probes: Tensor, known: Tensor | None, values: Tensor, keys: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The nearest of the `keys` whose target is each row of `values`, and its distance."""
    span = float(keys.max()) - float(keys.min()) or 1
    kinds = torch.cat([targets, values]).unique(dim=0, return_inverse=True)[1]
    pattern = torch.full_like(kinds[len(keys) :], -1)
    far = torch.ones_like(pattern, dtype=torch.float32)
    for kind in kinds[len(keys) :].unique():
        own = (kinds[: len(keys)] == kind).nonzero()[:, 0]
        rows = (kinds[len(keys) :] == kind).nonzero()[:, 0]
        for some in rows.split(max(1, _BATCH_VALUES // keys[own].numel())) if len(own) else ():
            mask = None if known is None else known[some, None]
            far[some], nearest = distances(probes[some, None], keys[own], mask, span).min(1)
            pattern[some] = own[nearest]
    return pattern, far

"""Picks the engine that runs a layer and its threshold soonest."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from hamtorch.nn.layer import Layer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import float32_is_ieee
from hamtorch.sparse.dispatch import runs_compiled
from hamtorch.sparse.engines import DenseEngine, Engine, TorchEngine
from hamtorch.sparse.snapshots import cached

# Loading the kernels takes as long as many small jobs, so the first few do without them.
_SMALL_WEIGHTS, _PATIENCE = 2**12, 10
_small_jobs = itertools.count()
# Up to this many connections in a step, torch's calls cost more than the kernels' sums.
_FEW_SUMS = 2**18
# From this many probes on, sums of bytes repay listing a dense matrix of small whole weights.
_WORTH_LISTING = 256


@torch.no_grad()
def reference_engine(layer: Layer, threshold: MultilevelThreshold) -> TorchEngine:
    """The engine for any layer, threshold and device."""
    levels = threshold.stairs.to(layer.centre.device)
    neutral = layer.centre if layer.order == 1 else layer.centre.new_zeros(())
    fire = None if threshold.is_plain else threshold
    return TorchEngine(layer.field_function(), levels, neutral, layer.weight_norms, fire)


def fast_engine(
    layer: Layer, threshold: MultilevelThreshold, probes: Tensor, one_by_one: bool = False
) -> Engine | None:
    """A quicker engine that gives the same states for `probes`, if there is one.

    `one_by_one` says that neurons will update in turn, or at random.
    """
    if not (runs_compiled(probes) and layer.is_plain and threshold.is_plain):
        return None
    tensors = layer.field_tensors()
    if not tensors or not tensors[0].is_cpu or type(tensors[0]) not in (Tensor, nn.Parameter):
        return None
    weights = layer.in_features * layer.out_features
    if (
        weights <= _SMALL_WEIGHTS
        and probes.numel() <= _SMALL_WEIGHTS
        and next(_small_jobs) < _PATIENCE
    ):
        return None
    tensors += threshold.levels, threshold.unsorted_thresholds
    if not tensors[-1].is_cpu:
        return None

    def first_look() -> dict[str, Any]:
        finite = all(each.isfinite().all() for each in tensors if each.is_floating_point())
        return {"finite": finite, "connections": layer.connections}

    engines = cached(layer, "engines", tensors, first_look)
    if not engines["finite"]:
        return None
    rows = probes.numel() // layer.in_features
    sums = rows * engines["connections"]
    if rows >= _WORTH_LISTING and "bytes" not in engines:
        engines["bytes"] = threshold.stairs.is_integer and torch.equal(
            tensors[0], tensors[0].char()
        )
    in_bytes = rows >= _WORTH_LISTING and engines["bytes"]
    if not one_by_one and sums > _FEW_SUMS and float32_is_ieee(probes.device) and not in_bytes:
        if "dense" not in engines:
            engines["dense"] = _dense_engine(layer, threshold)
        if engines["dense"] is not None:
            return engines["dense"]
    if "compiled" not in engines:
        from hamtorch.sparse.compiled import CompiledEngine

        listed = layer.connection_list()
        listed.check(layer.in_features)
        engines["compiled"] = CompiledEngine(listed, _copy(threshold), layer.centre.clone())
    return engines["compiled"]


def _dense_engine(layer: Layer, threshold: MultilevelThreshold) -> Engine | None:
    if (matrix := layer.matrix()) is None:
        return None
    levels = _copy(threshold)
    if torch.float64 in (matrix[0].dtype, levels.values.dtype):
        return TorchEngine.of_matrix(*matrix, levels, layer.centre.clone())
    return DenseEngine(matrix[0].float(), matrix[1].float(), levels, layer.centre.clone())


def _copy(threshold: MultilevelThreshold) -> Levels:
    stairs = threshold.stairs
    return Levels(stairs.values.clone(), stairs.thresholds.detach().clone())

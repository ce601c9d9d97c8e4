"""Which engine runs a layer and its threshold. The choice depends on the call alone."""

from typing import Any

import torch
from torch import Tensor, nn

from hamtorch import sparse
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.dispatch import can_call_kernel
from hamtorch.sparse.engines import Engine, MaskedWeights, SparseWeights, TorchEngine
from hamtorch.sparse.steps import is_too_small_for_kernels


def own_tensor(module: nn.Module, name: str) -> Any:
    """`getattr(module, name)`, which for a buffer takes long enough to show in a quick recall."""
    buffer = module._buffers.get(name)
    return getattr(module, name) if buffer is None else buffer


def kernel_weights(
    layer: Layer, threshold: MultilevelThreshold
) -> SparseWeights | MaskedWeights | None:
    """The layer's own tensors, if kernels know their layout and may stand in for both modules."""
    if not (layer.is_plain and threshold.is_plain):
        return None
    if isinstance(layer, CompactLayer):
        return SparseWeights(*[own_tensor(layer, name) for name in SparseWeights._fields])
    if isinstance(layer, HebbianLayer):
        return MaskedWeights(*[own_tensor(layer, name) for name in MaskedWeights._fields])
    return None


def choose_engine(
    layer: Layer,
    threshold: MultilevelThreshold,
    levels: Levels,
    probes: Tensor,
    *,
    plain_steps: bool = True,
) -> Engine:
    """The engine that recalls `probes` soonest.

    Args:
        layer: The connections.
        threshold: The neurons.
        levels: Their levels, on the layer's device.
        probes: Shape (rows, in).
        plain_steps: Whether steps are synchronous, and at no temperature. Torch needs many calls
            for any others, so those take the kernels however small the layer is.
    """
    shape = layer.out_features, layer.in_features
    if probes.shape[1] != layer.in_features:
        raise ValueError(f"the layer takes {shape[1]} inputs, but a probe has {probes.shape[1]}")
    is_small = plain_steps and is_too_small_for_kernels(shape, probes)
    weights = None if is_small else kernel_weights(layer, threshold)
    if weights is not None and can_call_kernel(probes, *weights, levels.values, levels.thresholds):
        centre = own_tensor(layer, "centre")
        rows = probes.shape[0]
        engine = sparse.cpu_engines.cpu_engine(weights, shape, levels, centre, rows, plain_steps)
        if engine is not None:
            return engine
    return reference_engine(layer, threshold, levels)


@torch.no_grad()
def reference_engine(layer: Layer, threshold: MultilevelThreshold, levels: Levels) -> TorchEngine:
    """The engine for any layer, threshold and device. It calls a module that has hooks."""
    neutral = layer.centre if layer.order == 1 else layer.centre.new_zeros(())
    activation = None if threshold.is_plain else threshold
    return TorchEngine(layer.field_function(), levels, neutral, layer.weight_norms, activation)

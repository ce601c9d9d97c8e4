"""One step of a memory, threshold(layer(probes)), as an operator for each layout of weights.

`torch.compile` and `torch.export` keep `torch.ops.hamtorch.sparse_memory_step` and
`torch.ops.hamtorch.masked_memory_step`, which run the same engines as an eager call does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hamtorch import sparse
from hamtorch.maths.fields import linear_field
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.dispatch import can_call_kernel, define_operator, runs_operator
from hamtorch.sparse.engines import MaskedWeights, SparseWeights
from hamtorch.sparse.masking import masked
from hamtorch.sparse.products import sparse_linear
from hamtorch.sparse.threshold import threshold_with_surrogate

# Plain torch ends a call within this limit long before numba could be loaded.
_MAX_SMALL_ELEMENTS = 2**12


def is_too_small_for_kernels(shape: tuple[int, int], probes: Tensor) -> bool:
    """Whether synchronous steps of `probes` on a layer of `shape` should do without the kernels."""
    return shape[0] * shape[1] <= _MAX_SMALL_ELEMENTS and probes.numel() <= _MAX_SMALL_ELEMENTS


def memory_step(
    rows: Tensor,
    layer: SparseWeights | MaskedWeights,
    neurons: int,
    levels: Levels,
    surrogate_scale: float | None,
) -> Tensor | None:
    """The step (rows, `neurons`) of `rows` (rows, in), or None where the modules should take it.

    In eager mode the result has no gradient.
    """
    if can_call_kernel(rows, *layer, levels.values, levels.thresholds):
        return _kernel_step(rows, layer, neurons, levels)
    tensors = rows, *layer, levels.values, levels.thresholds
    if not (torch.compiler.is_compiling() and runs_operator(*tensors)):
        return None
    if not all(tensor is None or tensor.is_cpu for tensor in tensors):
        return None
    operator = _sparse_step if isinstance(layer, SparseWeights) else _masked_step
    return operator(*tensors, surrogate_scale)


def threshold_finite_rows(
    threshold: Callable[[Tensor], Tensor], field: Tensor, probes: Tensor, dtype: torch.dtype
) -> Tensor:
    """`threshold(field)` in `dtype`, but all NaN for a probe that has a NaN or an infinity."""
    is_finite = probes.isfinite().all(-1, keepdim=True)
    return threshold(torch.where(is_finite, field, field.new_full((), torch.nan))).to(dtype)


def plain_sparse_step(
    probes: Tensor,
    offsets: Tensor,
    sources: Tensor,
    weights: Tensor,
    scale: Tensor,
    bias: Tensor,
    levels: Tensor,
    thresholds: Tensor,
    surrogate_scale: float | None,
) -> Tensor:
    """The definition of `torch.ops.hamtorch.sparse_memory_step`: (rows, in) gives (rows, out)."""
    states = probes.to(field_dtype(probes.device))
    field = sparse_linear(states, offsets, sources, weights, scale, bias)
    return _plain_threshold(field, probes, Levels(levels, thresholds), surrogate_scale)


def plain_masked_step(
    probes: Tensor,
    weight: Tensor,
    mask: Tensor,
    bias: Tensor | None,
    levels: Tensor,
    thresholds: Tensor,
    surrogate_scale: float | None,
) -> Tensor:
    """The definition of `torch.ops.hamtorch.masked_memory_step`: (rows, in) gives (rows, out)."""
    dtype = field_dtype(probes.device)
    wide_bias = None if bias is None else bias.to(dtype)
    with torch.autocast(probes.device.type, enabled=False):
        field = linear_field(probes.to(dtype), masked(weight, mask).to(dtype), wide_bias)
    return _plain_threshold(field, probes, Levels(levels, thresholds), surrogate_scale)


def _plain_threshold(field: Tensor, probes: Tensor, levels: Levels, scale: float | None) -> Tensor:
    def threshold(field: Tensor) -> Tensor:
        return threshold_with_surrogate(field, levels, scale)

    return threshold_finite_rows(threshold, field, probes, _output_dtype(probes, levels.values))


def _output_dtype(probes: Tensor, levels: Tensor) -> torch.dtype:
    return torch.promote_types(probes.dtype, levels.dtype)


def _kernel_step(
    rows: Tensor, layer: SparseWeights | MaskedWeights, neurons: int, levels: Levels
) -> Tensor | None:
    count, inputs = rows.shape
    if is_too_small_for_kernels((neurons, inputs), rows):
        return None
    engine = sparse.cpu_engines.cpu_engine(layer, (neurons, inputs), levels, None, count, True)
    return None if engine is None else engine.forward(rows, _output_dtype(rows, levels.values))


def _define_step(name: str, layer_schema: str, layout: Any, plain: Callable) -> Any:
    """Define the operator whose arguments are probes, a layer in this `layout`, and a threshold."""

    def count_neurons(layer: SparseWeights | MaskedWeights) -> int:
        return (layer.scale if isinstance(layer, SparseWeights) else layer.weight).shape[0]

    def fake(probes: Tensor, *arguments: Any) -> Tensor:
        *tensors, levels, _, _ = arguments
        if probes.ndim != 2:
            raise ValueError(f"probes must have shape (rows, in), got {tuple(probes.shape)}")
        shape = probes.shape[0], count_neurons(layout(*tensors))
        return probes.new_empty(shape, dtype=_output_dtype(probes, levels))

    def cpu(probes: Tensor, *arguments: Any) -> Tensor:
        *tensors, levels, thresholds, _ = arguments
        if probes.ndim != 2 or levels.ndim != 1 or thresholds.shape != (len(levels) - 1,):
            raise ValueError("probes must be rows, and levels a list with one threshold fewer")
        layer = layout(*tensors)
        output = _kernel_step(probes, layer, count_neurons(layer), Levels(levels, thresholds))
        if output is not None:
            return output
        with torch.no_grad():
            return plain(probes, *arguments).contiguous()

    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        *tensors, ctx.surrogate_scale = inputs
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The kernels keep no fields, so the definition works them out again.
        tensors, is_needed = ctx.saved_tensors, ctx.needs_input_grad
        needed = [tensor for tensor, needs in zip(tensors, is_needed, strict=False) if needs]
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            output = plain(*tensors, ctx.surrogate_scale)
        gradients = iter(torch.autograd.grad(output, needed, gradient, create_graph=create_graph))
        return tuple(next(gradients) if needs else None for needs in is_needed)

    threshold_schema = "Tensor levels, Tensor thresholds, float? surrogate_scale"
    return define_operator(
        f"{name}(Tensor probes, {layer_schema}, {threshold_schema}) -> Tensor",
        plain=plain,
        cpu=cpu,
        fake=fake,
        setup_context=setup_context,
        backward=backward,
    )


_sparse_step = _define_step(
    "sparse_memory_step",
    "Tensor offsets, Tensor sources, Tensor weights, Tensor scale, Tensor bias",
    SparseWeights,
    plain_sparse_step,
)
_masked_step = _define_step(
    "masked_memory_step",
    "Tensor weight, Tensor mask, Tensor? bias",
    MaskedWeights,
    plain_masked_step,
)

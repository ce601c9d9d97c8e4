"""The distances that `metric=` names, in the units of SciPy and scikit-learn.

Each takes floating-point `probes` and `patterns` (*, size) that broadcast, and `known`, which is
None or a mask that broadcasts with them. It gives (*,), from the known positions alone.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hamtorch.patterns.precision import FLOAT32_LIMIT, field_dtype

# The metrics that ignore a vector's length, under which x ties with 2x.
ANGULAR = ("cosine", "correlation")
# Angular distances d tie if sqrt(d) rounds to the same multiple of 1 / TIE_STEPS, about 1e-12. The
# root is a chord of the unit sphere, whose rounding error is near 1e-16 at every angle.
TIE_STEPS = 2.0**40
# A pattern at the mean excess gets exp(-3), or a twentieth, of the nearest one's attention.
_INVERSE_TEMPERATURE = 3


def euclidean(probes: Tensor, patterns: Tensor, known: Tensor | None) -> Tensor:
    """sqrt(Σ (x - y)²)."""
    gaps = _masked(probes - patterns, known)
    scale = _safe_scale(gaps)
    return (gaps * scale).square().sum(-1).sqrt() / scale[..., 0]


def manhattan(probes: Tensor, patterns: Tensor, known: Tensor | None) -> Tensor:
    """Σ |x - y|."""
    return _masked(probes - patterns, known).abs().sum(-1)


def cosine(probes: Tensor, patterns: Tensor, known: Tensor | None) -> Tensor:
    """1 - x·y / (|x| |y|). A zero vector is at 0 from another, and at 1 from all else.

    It is computed as |x / |x| - y / |y||² / 2, which keeps its digits at small angles.
    """
    probe_units, probe_is_zero = unit_vectors(_masked(probes, known))
    pattern_units, pattern_is_zero = unit_vectors(_masked(patterns, known))
    distances = (probe_units - pattern_units).square().sum(-1) / 2
    return distances.masked_fill(probe_is_zero ^ pattern_is_zero, 1)


def correlation(probes: Tensor, patterns: Tensor, known: Tensor | None) -> Tensor:
    """1 - Pearson's r: the `cosine` distance of x - mean(x) from y - mean(y)."""
    return cosine(centred(probes, known), centred(patterns, known), known)


def mismatch(probes: Tensor, patterns: Tensor, known: Tensor | None) -> Tensor:
    """The share of positions that differ, which SciPy calls the Hamming distance."""
    return _mean((probes != patterns).to(probes.dtype), known)[..., 0]


METRICS: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    "euclidean": euclidean,
    "manhattan": manhattan,
    "cosine": cosine,
    "correlation": correlation,
    "mismatch": mismatch,
}


def check_metric(name: object) -> str:
    """`name`, if it is one of `METRICS`."""
    if not isinstance(name, str) or name not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(map(repr, METRICS))}, got {name!r}")
    return name


def comparable(probes: Tensor, patterns: Tensor, metric: str) -> tuple[Tensor, Tensor]:
    """The values that `metric` compares. For "mismatch", 0.1 is the same in float32 and float64."""
    if metric != "mismatch":
        return probes, patterns
    if probes.dtype == torch.float64 and patterns.dtype == torch.float32:
        return probes.float(), patterns
    if probes.dtype == torch.float32 and patterns.dtype == torch.float64:
        return probes, patterns.where(patterns.abs() >= FLOAT32_LIMIT, patterns.float().double())
    return probes, patterns


def nearest(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int, block_size: int
) -> tuple[Tensor, Tensor]:
    """The indices of the `k` nearest patterns, best first, and their distances, by brute force.

    Ties go to the lower index. Under an `ANGULAR` metric the order is by round(sqrt(distance) ×
    TIE_STEPS), then by Euclidean distance, and then by index. Patterns are compared `block_size`
    at a time, which changes no result.

    Shape:
        `probes` and `known`: (rows, size). `patterns`: (count, size). Outputs: (rows, k).
    """
    dtype = field_dtype(probes.device)
    probes, patterns = comparable(probes, patterns, metric)
    probes = probes.to(dtype).unsqueeze(1)
    known = None if known is None else known.unsqueeze(1)
    best: list[Tensor] = []
    for start in range(0, int(patterns.shape[0]), block_size):
        block = patterns[start : start + block_size].to(dtype)
        distances = METRICS[metric](probes, block, known)
        indices = torch.arange(start, start + int(block.shape[0]), device=probes.device)
        columns = [indices.expand_as(distances), distances]
        if metric in ANGULAR:
            columns.append(euclidean(probes, block, known))
        if best:
            columns = [torch.cat(pair, 1) for pair in zip(best, columns, strict=True)]
        order = ranking(*columns[1:])[:, :k]
        best = [column.gather(1, order) for column in columns]
    return best[0], best[1]


def attention(probes: Tensor, patterns: Tensor, metric: str) -> Tensor:
    """A smooth stand-in for the choice of the nearest: a softmax over each probe's `patterns`.

    Its distances keep the metric's order, and have a gradient everywhere; Manhattan's stands in
    for "mismatch". They count in units of their mean excess over the least, whatever their scale.

    Shape:
        `probes`: (rows, size). `patterns`: (rows, length, size). Output: (rows, length).
    """
    dtype = torch.promote_types(torch.result_type(probes, patterns), torch.float32)
    pair = [probes.unsqueeze(1).to(dtype), patterns.to(dtype)]
    if metric == "correlation":
        pair = [values - values.mean(-1, keepdim=True) for values in pair]
    if metric in ANGULAR:
        pair = [torch.nn.functional.normalize(values, dim=-1) for values in pair]
    gaps = pair[0] - pair[1]
    distances = (gaps.abs() if metric in ("manhattan", "mismatch") else gaps.square()).sum(-1)
    excess = distances - distances.detach().amin(1, keepdim=True)
    unit = excess.detach().mean(1, keepdim=True)
    return (-_INVERSE_TEMPERATURE * excess / unit.masked_fill(unit == 0, 1)).softmax(1)


def ranking(distances: Tensor, tie_breaks: Tensor | None = None) -> Tensor:
    """The order of `distances` (rows, count); with `tie_breaks`, by the rule of `ANGULAR`."""
    if tie_breaks is None:
        return distances.sort(dim=1, stable=True).indices
    order = ranking(tie_breaks)
    steps = (distances.sqrt() * TIE_STEPS).round()
    return order.gather(1, ranking(steps.gather(1, order)))


def _masked(values: Tensor, known: Tensor | None) -> Tensor:
    return values if known is None else torch.where(known, values, 0)


def _mean(values: Tensor, known: Tensor | None) -> Tensor:
    if known is None:
        return values.mean(-1, keepdim=True)
    return _masked(values, known).sum(-1, keepdim=True) / known.sum(-1, keepdim=True).clamp_min(1)


def _safe_scale(values: Tensor) -> Tensor:
    """A power of two (*, 1) that keeps the squares of `values` from overflow and underflow."""
    _, max_exponent = math.frexp(torch.finfo(values.dtype).max)
    limit = 2.0 ** (max_exponent * 3 // 8)
    factor = 2.0 ** (max_exponent * 5 // 8)
    largest = values.abs().amax(-1, keepdim=True)
    scale = torch.ones_like(largest).masked_fill(largest > limit, 1 / factor)
    return scale.masked_fill(largest < 1 / limit, factor)


def unit_vectors(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values` at length 1, and whether they are all zero (*,), in which case they stay so."""
    values = values * _safe_scale(values)
    length = values.square().sum(-1, keepdim=True).sqrt()
    is_zero = length == 0
    return values / length.masked_fill(is_zero, 1), is_zero[..., 0]


def centred(values: Tensor, known: Tensor | None) -> Tensor:
    """A multiple of `values` less their mean. Its unknown positions hold anything."""
    values = _masked(values, known)
    values = values * _safe_scale(values)
    # A mean is rounded. Taking off one of the values first leaves a constant vector exactly zero.
    candidates = values if known is None else values.masked_fill(~known, -torch.inf)
    values = values - candidates.amax(-1, keepdim=True)
    return values - _mean(values, known)

"""Finds exactly the nearest patterns by a metric, as `torch.ops.hamtorch.lookup`."""

import torch
from torch import Tensor

from hamtorch.maths import metrics
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import define_operator, is_traced

# Temporaries hold about this many values.
_BLOCK_VALUES = 2**22
# A trace must serve every batch size, so it cuts its blocks for this one.
_TRACED_BATCH_SIZE = 16


def lookup(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int
) -> tuple[Tensor, Tensor]:
    """The int64 indices of the `k` nearest patterns, best first, and their float64 distances.

    `maths.metrics.nearest` gives the rule. Values may have any dtypes, and must be finite where
    `known`. The distances carry no gradient.

    Shape:
        `probes` and `known`: (rows, size). `patterns`: (count, size). Outputs: (rows, k).
    """
    return _lookup(probes.detach(), known, patterns.detach(), metrics.check_metric(metric), k)


def _plain_lookup(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int
) -> tuple[Tensor, Tensor]:
    rows = _TRACED_BATCH_SIZE if is_traced() else max(1, len(probes))
    block_size = max(1, _BLOCK_VALUES // (rows * int(patterns.shape[1])))
    return metrics.nearest(probes, known, patterns, metric, k, block_size)


def _lookup_cpu(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int
) -> tuple[Tensor, Tensor]:
    metrics.check_metric(metric)
    if probes.ndim != 2 or probes.shape[1] == 0:
        raise ValueError(f"probes must have shape (rows, size), got {tuple(probes.shape)}")
    size = probes.shape[1]
    if known is not None and (known.dtype != torch.bool or known.shape != probes.shape):
        raise ValueError("known must be boolean, and shaped as the probes")
    if patterns.ndim != 2 or patterns.shape[1] != size:
        raise ValueError(f"patterns must have shape (count, {size}), got {tuple(patterns.shape)}")
    if not 1 <= k <= patterns.shape[0]:
        raise ValueError(f"k must be from 1 to {len(patterns)}, got {k}")

    rows = probes.shape[0]
    if rows == 0:
        return _lookup_fake(probes, known, patterns, metric, k)
    probes, patterns = metrics.comparable(probes, patterns, metric)
    # For each probe, the kernel keeps its values, and k results of 4 fields on each thread.
    chunk_rows = max(1, _BLOCK_VALUES // (size + 4 * k * torch.get_num_threads()))
    if rows <= chunk_rows:
        return kernels.lookup.lookup(probes, known, patterns, metric, k)
    indices, distances = _lookup_fake(probes, known, patterns, metric, k)
    for start in range(0, rows, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        mask = None if known is None else known[chunk]
        results = kernels.lookup.lookup(probes[chunk], mask, patterns, metric, k)
        indices[chunk], distances[chunk] = results
    return indices, distances


def _lookup_fake(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int
) -> tuple[Tensor, Tensor]:
    indices = probes.new_empty((probes.shape[0], k), dtype=torch.long)
    return indices, torch.empty_like(indices, dtype=torch.float64)


_lookup = define_operator(
    "lookup(Tensor probes, Tensor? known, Tensor patterns, str metric, int k) -> (Tensor, Tensor)",
    plain=_plain_lookup,
    cpu=_lookup_cpu,
    fake=_lookup_fake,
)

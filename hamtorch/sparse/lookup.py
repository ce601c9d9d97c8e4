"""Finds exactly the nearest patterns by a metric, as `torch.ops.hamtorch.lookup`."""

import torch
from torch import Tensor

from hamtorch.maths import metrics
from hamtorch.maths.matching import BLOCK_VALUES
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import batch_size, check_k, check_rows, define_operator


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
    block_size = max(1, BLOCK_VALUES // (batch_size(probes) * int(patterns.shape[1])))
    return metrics.nearest(probes, known, patterns, metric, k, block_size)


def _lookup_cpu(
    probes: Tensor, known: Tensor | None, patterns: Tensor, metric: str, k: int
) -> tuple[Tensor, Tensor]:
    metrics.check_metric(metric)
    check_rows(probes, known, patterns)
    check_k(k, patterns)

    rows, size = probes.shape
    if rows == 0:
        return _lookup_fake(probes, known, patterns, metric, k)
    probes, patterns = metrics.comparable(probes, patterns, metric)
    # For each probe, the kernel keeps its values, and k results of 4 fields on each thread.
    chunk_rows = max(1, BLOCK_VALUES // (size + 4 * k * torch.get_num_threads()))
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

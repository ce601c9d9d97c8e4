"""The full searches of `maths/widening.py` and `maths/records.py`, as operators."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths import records, widening
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import as_array, batch_size, check_k, check_rows, define_operator
from hamtorch.sparse.doubt import check_codes


def plain_rank(
    codes: Tensor, known: Tensor | None, patterns: Tensor, rivals: Tensor, top: int, k: int
) -> tuple[Tensor, Tensor]:
    """The nominees for each probe, and their description lengths. Both are (rows, m + 2 × k).

    The `rivals` (rows, m) come first, and then `k` from each lookup. A pattern may come twice.
    `codes` (rows, size) are those of the probes, and `patterns` (count, size) are codes too.
    """
    mask = widening.detail(codes, known)
    found = widening.nominate(widening.filled(codes, known), mask, patterns, k, batch_size(codes))
    nominees = torch.cat([rivals, found], 1)
    return nominees, widening.description_lengths(codes, known, mask, patterns, nominees, top)


def _rank_cpu(
    codes: Tensor, known: Tensor | None, patterns: Tensor, rivals: Tensor, top: int, k: int
) -> tuple[Tensor, Tensor]:
    check_codes(codes, known, patterns, rivals)
    check_k(k, patterns)
    if top not in (1, 255):
        raise ValueError(f"top must be 1 or 255, got {top}")
    if codes.shape[1] <= records.MAX_RECORD_SIZE:
        raise ValueError(f"codes must have more than {records.MAX_RECORD_SIZE} positions")
    arrays = as_array(codes), None if known is None else as_array(known)
    mask = widening.detail(*arrays)
    stored = as_array(patterns)
    found = kernels.widening.nominate(as_array(widening.filled(codes, known)), mask, stored, top, k)
    nominees = np.hstack([rivals.numpy(), found])
    lengths = kernels.widening.description_lengths(*arrays, mask, stored, nominees, top)
    return torch.from_numpy(nominees), torch.from_numpy(lengths)


def _rank_fake(
    codes: Tensor, known: Tensor | None, patterns: Tensor, rivals: Tensor, top: int, k: int
) -> tuple[Tensor, Tensor]:
    nominees = rivals.new_empty((rivals.shape[0], rivals.shape[1] + 2 * k))
    return nominees, torch.empty_like(nominees, dtype=torch.float64)


rank = define_operator(
    "rank(Tensor codes, Tensor? known, Tensor patterns, Tensor rivals, int top, int k) "
    "-> (Tensor, Tensor)",
    plain=plain_rank,
    cpu=_rank_cpu,
    fake=_rank_fake,
)


def plain_nominate_records(
    probes: Tensor, known: Tensor | None, patterns: Tensor, fields: Tensor, k: int
) -> Tensor:
    """`maths.records.nominate`."""
    return records.nominate(probes, known, patterns, fields, k, batch_size(probes))


def _nominate_records_cpu(
    probes: Tensor, known: Tensor | None, patterns: Tensor, fields: Tensor, k: int
) -> Tensor:
    check_rows(probes, known, patterns)
    check_k(k, patterns)
    shape = (len(records.Fields._fields), probes.shape[1])
    if fields.dtype != torch.float64 or fields.shape != shape:
        raise ValueError(f"fields must be float64, of shape {shape}")
    return kernels.records.nominate(probes, known, patterns, fields, k)


def _nominate_records_fake(
    probes: Tensor, known: Tensor | None, patterns: Tensor, fields: Tensor, k: int
) -> Tensor:
    return probes.new_empty((probes.shape[0], 2 * k), dtype=torch.long)


nominate_records = define_operator(
    "nominate_records(Tensor probes, Tensor? known, Tensor patterns, Tensor fields, int k) "
    "-> Tensor",
    plain=plain_nominate_records,
    cpu=_nominate_records_cpu,
    fake=_nominate_records_fake,
)

"""The full searches of `maths/widening.py` and `maths/records.py`, as operators."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths import records, widening
from hamtorch.maths.matching import Coding
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import as_array, batch_size, check_k, check_rows, define_operator
from hamtorch.sparse.doubt import check_groups, check_rivals
from hamtorch.sparse.matching import check_coded


def plain_rank(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    codes: Tensor,
    groups: Tensor,
    rivals: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    k: int,
    nominate: Callable = widening.nominate,
) -> tuple[Tensor, ...]:
    """The nominees for each probe and their description lengths; and what was compared.

    The `rivals` (rows, m) come first, and then `k` from each lookup, so the first two results are
    (rows, m + 2 × k). A pattern may come twice. The other three are (rows, size): the probes'
    codes, the positions that are `in_range`, and the `detail`. `codes` are those of the `patterns`.
    """
    coding = Coding(low, gain, top)
    probe_codes = coding.encode(probes)
    seen = widening.in_range(probes, known, coding)
    mask = widening.detail(probe_codes, seen, known is not None)
    filled = widening.filled(probe_codes, seen)
    nominees = torch.cat([rivals, nominate(filled, mask, codes, groups, k, batch_size(probes))], 1)
    lengths = widening.description_lengths(probe_codes, seen, mask, codes, nominees, top)
    lengths = lengths + widening.copy_lengths(probes, probe_codes, mask, patterns, nominees, top)
    return nominees, lengths, probe_codes, seen, mask.clone()


def _rank_cpu(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    codes: Tensor,
    groups: Tensor,
    rivals: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    k: int,
) -> tuple[Tensor, ...]:
    coding = Coding(low, gain, top)
    check_coded(probes, known, patterns, codes, coding)
    check_rivals(rivals, probes)
    check_groups(groups, patterns)
    check_k(k, patterns)
    rows, size = probes.shape

    padded_codes, _ = kernels.matching.encode(probes, coding)
    probe_codes = filled = padded_codes[:rows, :size].copy()
    seen = np.ones((rows, size), bool)
    if known is not None or len(gain) > 1:
        in_range = widening.in_range(probes, known, coding).contiguous()
        seen = in_range.numpy()
        if not seen.all():
            filled = widening.filled(torch.from_numpy(probe_codes), in_range).numpy()
    mask = widening.detail(probe_codes, seen.copy(), known is not None)
    stored = as_array(codes)
    found = kernels.widening.nominate(filled, mask, stored, as_array(groups), top, k)
    nominees = np.hstack([rivals.numpy(), found])
    lengths = kernels.widening.description_lengths(probe_codes, seen, mask, stored, nominees, top)
    if top > 1:
        lengths += kernels.widening.copy_lengths(probes, probe_codes, mask, patterns, nominees)
    return tuple(map(torch.from_numpy, (nominees, lengths, probe_codes, seen, mask)))


def _rank_fake(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    codes: Tensor,
    groups: Tensor,
    rivals: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
    k: int,
) -> tuple[Tensor, ...]:
    nominees = rivals.new_empty((rivals.shape[0], rivals.shape[1] + 2 * k))
    lengths = torch.empty_like(nominees, dtype=torch.float64)
    views = (
        probes.new_empty(probes.shape, dtype=dtype)
        for dtype in (torch.uint8, torch.bool, torch.bool)
    )
    return nominees, lengths, *views


rank = define_operator(
    "rank(Tensor probes, Tensor? known, Tensor patterns, Tensor codes, Tensor groups, "
    "Tensor rivals, Tensor low, Tensor gain, int top, int k) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    plain=plain_rank,
    cpu=_rank_cpu,
    fake=_rank_fake,
)


def plain_nominate_records(
    probes: Tensor, known: Tensor | None, patterns: Tensor, groups: Tensor, fields: Tensor, k: int
) -> Tensor:
    """`maths.records.nominate`."""
    return records.nominate(probes, known, patterns, groups, fields, k, batch_size(probes))


def _nominate_records_cpu(
    probes: Tensor, known: Tensor | None, patterns: Tensor, groups: Tensor, fields: Tensor, k: int
) -> Tensor:
    check_rows(probes, known, patterns)
    check_groups(groups, patterns)
    check_k(k, patterns)
    shape = (len(records.Fields._fields), probes.shape[1])
    if fields.dtype != torch.float64 or fields.shape != shape:
        raise ValueError(f"fields must be float64, of shape {shape}")
    return kernels.records.nominate(probes, known, patterns, as_array(groups), fields, k)


def _nominate_records_fake(
    probes: Tensor, known: Tensor | None, patterns: Tensor, groups: Tensor, fields: Tensor, k: int
) -> Tensor:
    return probes.new_empty((probes.shape[0], 2 * k), dtype=torch.long)


nominate_records = define_operator(
    "nominate_records(Tensor probes, Tensor? known, Tensor patterns, Tensor groups, "
    "Tensor fields, int k) -> Tensor",
    plain=plain_nominate_records,
    cpu=_nominate_records_cpu,
    fake=_nominate_records_fake,
)

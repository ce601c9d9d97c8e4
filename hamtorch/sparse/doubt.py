"""Which answers not to trust, by the support of `maths/doubt.py`."""

import torch
from torch import Tensor

from hamtorch.maths import doubt
from hamtorch.maths.matching import BLOCK_VALUES, CODE_DTYPES
from hamtorch.maths.ranges import coding_of
from hamtorch.maths.row_index import RowIndex
from hamtorch.maths.widening import NOMINEES, detail
from hamtorch.patterns.levels import Levels
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import check_rows, define_operator

# Fewer values than this take plain torch about a millisecond, which does not repay loading numba.
_MIN_KERNEL_VALUES = 2**14


def is_supported(
    codes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    answer: Tensor,
    rivals: Tensor,
    competes: Tensor,
    *,
    plain: bool = False,
) -> Tensor:
    """Whether each answer is clear of its rivals, or one measure vouches for it on the `detail`.

    Args:
        codes: Those of the probes, (rows, size).
        known: Which positions count, (rows, size), or None for all.
        patterns: The codes of the patterns, (count, size).
        answer: Each probe's pattern, (rows,).
        rivals: Other patterns that are near the probe, (rows, length).
        competes: Which of those would give another output, (rows, length).
        plain: Whether to do without the kernel.

    Returns:
        Booleans, (rows,).
    """
    support = doubt.support if plain else _support
    overall = in_detail = support(codes, known, patterns, answer, rivals)
    if known is None:
        in_detail = support(codes, detail(codes, None), patterns, answer, rivals)
    ignored = ~competes.unsqueeze(2)
    is_clear = ((overall >= doubt.CLEAR_SUPPORT) | ignored).flatten(1).all(1)
    return is_clear | ((in_detail >= doubt.SOLE_SUPPORT) | ignored).all(1).any(1)


def doubtful(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    outputs: Tensor,
    reached: Tensor,
    distance: Tensor,
    levels: Levels | None,
) -> Tensor:
    """Whether each probe is far from its answer or does not support it, however that was found.

    The rivals are the nearest patterns by Euclidean distance.

    Args:
        probes: Shape (rows, size).
        known: Which of their positions count, (rows, size), or None for all.
        patterns: The stored patterns or keys, (count, size). With none, only distance counts.
        outputs: What each of those recalls, (count, ...). Patterns of one output are no rivals.
        reached: The index of each probe's pattern, or -1, (rows,).
        distance: How far each probe was from its answer, from 0 to 1, (rows,).
        levels: The values that a position can take, or None for any.

    Returns:
        Booleans (rows,), on the device of `distance`.
    """
    too_far = doubt.is_far(distance, levels is not None and len(levels) == 2)
    if len(patterns) < 2:
        return too_far
    to_judge = ~too_far & (reached >= 0)
    if known is None:
        # A complete probe that equals its pattern needs no comparison with rivals.
        to_judge &= distance > 0
    probes, patterns, reached, marks = (
        tensor.cpu() for tensor in (probes, patterns, reached, too_far)
    )
    coding = coding_of(patterns, levels)
    pattern_codes = coding.encode(patterns)
    values = pattern_codes.float()
    squares = values.square()
    groups = RowIndex(outputs.reshape(len(outputs), -1)).groups
    is_small = probes.numel() < _MIN_KERNEL_VALUES

    # Batches this small stay in the cache.
    batch_size = max(1, BLOCK_VALUES // 16 // max(patterns.shape))
    for rows in to_judge.cpu().nonzero()[:, 0].split(batch_size):
        seen = None if known is None else known.cpu()[rows]
        codes = coding.encode(probes[rows].nan_to_num())
        weights = values.new_ones(1, values.shape[1]) if seen is None else seen.float()
        # Squared distances, less the probe's own squared norm.
        with torch.autocast("cpu", enabled=False):
            distances = weights @ squares.T - 2 * (codes * weights) @ values.T
        distances.masked_fill_(groups[reached[rows], None] == groups, torch.inf)
        distances, rivals = distances.topk(min(NOMINEES, len(patterns)), largest=False)
        marks[rows] = ~is_supported(
            codes, seen, pattern_codes, reached[rows], rivals, distances.isfinite(), plain=is_small
        )
    return marks.to(distance.device)


def check_codes(codes: Tensor, known: Tensor | None, patterns: Tensor, indices: Tensor) -> None:
    """Refuse what a kernel on codes cannot take. `indices` has a row for each probe."""
    check_rows(codes, known, patterns)
    if codes.dtype != torch.uint8 or patterns.dtype not in CODE_DTYPES:
        raise ValueError("codes must be uint8, and patterns uint8 or bool")
    if indices.dtype != torch.long or indices.ndim != 2 or len(indices) != len(codes):
        raise ValueError(f"rivals must be int64, of shape ({len(codes)}, length)")


def _support_cpu(
    codes: Tensor, mask: Tensor | None, patterns: Tensor, answer: Tensor, rivals: Tensor
) -> Tensor:
    check_codes(codes, mask, patterns, rivals)
    if answer.dtype != torch.long or answer.shape != rivals.shape[:1]:
        raise ValueError(f"answer must be int64, of shape ({len(codes)},)")
    return kernels.widening.support(codes, mask, patterns, answer, rivals)


def _support_fake(
    codes: Tensor, mask: Tensor | None, patterns: Tensor, answer: Tensor, rivals: Tensor
) -> Tensor:
    return codes.new_empty((*rivals.shape, 2), dtype=torch.float64)


_support = define_operator(
    "support(Tensor codes, Tensor? mask, Tensor patterns, Tensor answer, Tensor rivals) -> Tensor",
    plain=doubt.support,
    cpu=_support_cpu,
    fake=_support_fake,
)

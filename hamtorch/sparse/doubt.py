"""Which answers not to trust, by the support of `maths/doubt.py`."""

from typing import Any

import torch
from torch import Tensor

from hamtorch.maths import doubt
from hamtorch.maths.matching import BLOCK_VALUES, CODE_DTYPES
from hamtorch.maths.ranges import coding_of
from hamtorch.maths.row_index import RowIndex
from hamtorch.maths.widening import NOMINEES, detail, in_range
from hamtorch.patterns.levels import Levels
from hamtorch.sparse import kernels
from hamtorch.sparse.dispatch import as_array, check_rows, define_operator

# Fewer values than this take plain torch about a millisecond, which does not repay loading numba.
_MIN_KERNEL_VALUES = 2**14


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
    else:
        known = known.cpu()
    if not to_judge.any():
        return too_far
    probes, patterns, reached, marks = (
        tensor.cpu() for tensor in (probes, patterns, reached, too_far)
    )
    coding = coding_of(patterns, levels)
    pattern_codes = coding.encode(patterns)
    values = pattern_codes.float()
    squares = values.square()
    groups = RowIndex(outputs.reshape(len(outputs), -1)).groups
    judge = plain_is_supported if probes.numel() < _MIN_KERNEL_VALUES else is_supported

    # Batches this small stay in the cache.
    batch_size = max(1, BLOCK_VALUES // 16 // max(patterns.shape))
    for rows in to_judge.cpu().nonzero()[:, 0].split(batch_size):
        finite = probes[rows].nan_to_num()
        codes = coding.encode(finite)
        seen = in_range(finite, None if known is None else known[rows], coding)
        weights = seen.float()
        # Squared distances, less the probe's own squared norm.
        with torch.autocast("cpu", enabled=False):
            distances = weights @ squares.T - 2 * (codes * weights) @ values.T
        distances.masked_fill_(groups[reached[rows], None] == groups, torch.inf)
        rivals = distances.topk(min(NOMINEES, len(patterns)), largest=False).indices
        mask = detail(codes, seen, known is not None)
        marks[rows] = ~judge(
            codes, seen, mask, pattern_codes, reached[rows], rivals, groups, ~marks[rows]
        )
    return marks.to(distance.device)


def check_rivals(rivals: Tensor, probes: Tensor) -> None:
    """Refuse `rivals` that are not a row of indices for each probe."""
    if rivals.dtype != torch.long or rivals.ndim != 2 or len(rivals) != len(probes):
        raise ValueError(f"rivals must be int64, of shape ({len(probes)}, length)")


def check_groups(groups: Tensor, patterns: Tensor) -> None:
    """Refuse `groups` that are not a number for each pattern."""
    if groups.dtype != torch.long or groups.shape != patterns.shape[:1]:
        raise ValueError(f"groups must be int64, of shape ({len(patterns)},)")


def plain_is_supported(
    codes: Tensor,
    seen: Tensor,
    mask: Tensor,
    patterns: Tensor,
    answer: Tensor,
    rivals: Tensor,
    groups: Tensor,
    if_unopposed: Tensor,
) -> Tensor:
    """`maths.doubt.is_supported`."""
    return doubt.is_supported(
        codes, seen, mask, patterns, answer, rivals, groups, if_unopposed, doubt.support
    )


def _is_supported_cpu(
    codes: Tensor,
    seen: Tensor,
    mask: Tensor,
    patterns: Tensor,
    answer: Tensor,
    rivals: Tensor,
    groups: Tensor,
    if_unopposed: Tensor,
) -> Tensor:
    check_rows(codes, seen, patterns)
    check_rows(codes, mask, patterns)
    check_rivals(rivals, codes)
    if codes.dtype != torch.uint8 or patterns.dtype not in CODE_DTYPES:
        raise ValueError("codes must be uint8, and patterns uint8 or bool")
    if answer.dtype != torch.long or answer.shape != rivals.shape[:1]:
        raise ValueError(f"answer must be int64, of shape ({len(codes)},)")
    check_groups(groups, patterns)
    if if_unopposed.dtype != torch.bool or if_unopposed.shape != answer.shape:
        raise ValueError("if_unopposed must be boolean, and shaped as the answer")
    tensors = codes, seen, mask, patterns, answer, rivals, groups, if_unopposed
    arrays: Any = map(as_array, tensors)
    return torch.from_numpy(doubt.is_supported(*arrays, support=kernels.widening.support))  # type: ignore[misc]


def _is_supported_fake(codes: Tensor, *_: object) -> Tensor:
    return codes.new_empty(codes.shape[0], dtype=torch.bool)


is_supported = define_operator(
    "is_supported(Tensor codes, Tensor seen, Tensor mask, Tensor patterns, Tensor answer, "
    "Tensor rivals, Tensor groups, Tensor if_unopposed) -> Tensor",
    plain=plain_is_supported,
    cpu=_is_supported_cpu,
    fake=_is_supported_fake,
)

"""Integer levels for continuous data, and what rounding merges."""

from collections.abc import Sequence

from torch import Tensor

from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.patterns.levels import MAX_LEVELS
from hamtorch.patterns.precision import field_dtype
from hamtorch.support.checks import check_integer


def quantize(values: Values, levels: int, *, like: Values | None = None) -> Tensor:
    """Round continuous data to integers from 0 to `levels` - 1, evenly over its range.

    Probes need the grid of the patterns, not their own: pass the patterns as `like`, or let
    `store(data, levels=8)` keep the grid.

    Args:
        values: The data.
        levels: The number of levels, from 2 to 4,096.
        like: Data whose lowest and highest values set the range; by default `values`. Values
            outside that range are clamped.

    Returns:
        The level index of each value, as int64.

    Shape:
        Input and output: (count, ...).

    Example:
        >>> import hamtorch as ham
        >>> ham.quantize([[0.0, 0.3, 0.6, 1.0]], 3).tolist()
        [[0, 1, 1, 2]]
        >>> ham.quantize([[0.3, 0.6, 1.4]], 3, like=[[0.0, 1.0]]).tolist()
        [[1, 1, 2]]
    """
    top = check_integer("levels", levels, 2, MAX_LEVELS) - 1
    data = as_patterns(values, "values")
    data = data.to(field_dtype(data.device))
    low, high = (data if like is None else as_patterns(like, "like").to(data)).aminmax()
    fractions = (data - low) / (high - low).where(high > low, 1)
    return (fractions * top).round().clamp(0, top).long()


def first_merged(origins: Sequence[object], groups: Sequence[int]) -> tuple[int, int] | None:
    """The indices of the first two patterns that a change has made one, if there are any.

    Args:
        origins: For each pattern, a value that is equal only for those that were alike before.
        groups: For each pattern, a number that is equal only for those that are alike now.
    """
    first: dict[int, int] = {}
    for index, group in enumerate(groups):
        twin = first.setdefault(group, index)
        if origins[twin] != origins[index]:
            return twin, index
    return None

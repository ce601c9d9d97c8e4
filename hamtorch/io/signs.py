"""What the values of a table or a matrix betray: labels, totals, or patterns that are not rows."""

import math

import numpy as np

from hamtorch.io.options import AmbiguityError

# Columns that share so few distinct values are of one kind; measurements would take many more.
_FEW_LEVELS = 32
# A judgement from this many values takes milliseconds, however large the table is.
_SAMPLE_VALUES = 2**17


def sampling_step(count: int, width: int) -> int:
    """The step between enough evenly spread rows to judge a table's values by."""
    return count // max(200, _SAMPLE_VALUES // width) + 1


def adds_up(values: np.ndarray, others: np.ndarray) -> bool:
    """Whether `values` (n,) is the total or mean of `others` (n, k), and not by chance."""
    if min(others.shape) < 3 or len(np.unique(values)) < 3:
        return False
    totals = others.sum(1, np.float64)
    slack = min(0.006, np.ptp(values) / 50)
    return any(
        np.allclose(values, candidate, 1e-5, slack)
        for candidate in (totals, totals / others.shape[1])
    )


def off_the_levels(end_values: np.ndarray, inner: np.ndarray) -> bool:
    """Whether a column has integers beside the few levels that the `inner` ones keep to."""
    end_values = end_values[np.isfinite(end_values)]
    levels, uses = np.unique(inner[np.isfinite(inner)], return_counts=True)
    few = 1 < len(levels) <= _FEW_LEVELS and uses.min() >= 4
    return bool(
        few
        and (end_values == end_values.round()).all()
        and np.isin(end_values, levels).sum() < 0.95 * len(end_values)
    )


def like_labels(end_values: np.ndarray, inner: np.ndarray, width: int) -> bool:
    """Whether an end of `width` columns has integers that the `inner` ones would not."""
    end_values, rest = end_values[np.isfinite(end_values)], inner[np.isfinite(inner)]
    if (
        len(end_values) < 3
        or rest.size < 16
        or (end_values != end_values.round()).any()
        or np.ptp(end_values) == 0
    ):
        return False
    levels = np.unique(rest)
    # Class numbers cover a narrow range, and often make one column more than a square picture.
    pictured = width > 15 and _is_picture(width - 1)
    digits = end_values.min() >= -1 and end_values.max() <= 10
    if pictured and digits and width > 100:
        return True
    if np.unique(end_values, return_counts=True)[1].max() > 0.7 * len(end_values):
        return False
    if pictured and digits and len(end_values) > 3 and _in_order(end_values):
        return True
    if not _on_one_scale(inner):
        # Among measurements, one more scale is no surprise.
        like_classes = end_values.min() in (-1, 0, 1) and end_values.max() < 100
        return bool(like_classes) or _in_order(end_values)
    if np.mean((end_values < levels[0]) | (end_values > levels[-1])) > 0.5:
        return True
    fractional = np.mean(levels != levels.round()) > 0.9 or np.mean(rest != rest.round()) > 0.7
    if len(levels) > _FEW_LEVELS and fractional:
        return True
    digits = end_values.min() >= 0 and end_values.max() <= 10 < min(len(levels), levels[-1])
    if pictured and digits and width > 50:
        return True
    chance = np.mean((rest >= end_values.min()) & (rest <= end_values.max())) ** len(end_values)
    return bool(width > 15 and chance < (1e-3 if pictured else 1e-5 * digits))


def end_column_error(called: dict[int, str]) -> AmbiguityError:
    """The question about one end column or both, by their indices."""
    choices = " or ".join(f"label_column={column + 1}" for column in called)
    return AmbiguityError(
        f"{' or '.join(called.values())} is unlike the others, so it could hold labels or totals",
        f'give {choices} if it does, or label_column="none" if it is part of the patterns',
    )


def refuse_odd_end_columns(table: np.ndarray) -> None:
    """An array has no headings, so only its values can show that `np.c_` joined labels to it."""
    count, width = table.shape
    if width < 4:
        return
    sample = np.asarray(table[:: sampling_step(count, width)], np.float64)
    inner, odd = sample[:, 1:-1], {}
    for column in (0, width - 1):
        end_values, others = sample[:, column], np.delete(sample, column, 1)
        if (
            off_the_levels(end_values, inner)
            or like_labels(end_values, inner, width)
            or adds_up(end_values, others)
        ):
            odd[column] = f"column {column + 1}"
    if odd:
        raise end_column_error(odd)


def refuse_transposed(table: np.ndarray, by_shape: bool, named: bool = False) -> None:
    """Ask if the patterns seem to run down the columns: as pictures, or also `by_shape` alone.

    A few columns of two levels are usual enough if they are `named`, as in a survey.
    """
    count, width = table.shape
    if width < 2 or count < max(16, 2 * width) or not np.isfinite(table[:4096]).all():
        return
    # A round count is likelier to be a number of samples than the size of a picture.
    square = count % 100 != 0 and _is_picture(count) and count > 2 * width
    short = count >= 3 * width and len(np.unique(table[:200])) == 2
    shaped = (
        by_shape
        and width <= 12
        and ((short and not named) or square)
        and _on_one_scale(table[:4096])
    )
    if shaped or _pictures_down(table):
        raise orientation_error(count, width, "look like one pattern a column")


def orientation_error(count: int, width: int, reason: str) -> AmbiguityError:
    """The question of which way the patterns run."""
    return AmbiguityError(
        f"its {count:,} rows of {width:,} {reason}",
        f"give shape={count} if each column is a pattern, or shape={width} if each row is",
    )


def _is_picture(size: int) -> bool:
    return any(math.sqrt(size / depth) % 1 == 0 for depth in (1, 3))


def _in_order(values: np.ndarray) -> bool:
    """Whether `values` are sorted, or count round and round, as class numbers often do."""
    steps, kinds = np.diff(values), len(np.unique(values))
    cyclic = len(values) >= 2 * kinds and (values[kinds:] == values[:-kinds]).all()
    return bool(cyclic or (steps >= 0).all() or (steps <= 0).all())


def _on_one_scale(table: np.ndarray) -> bool:
    """Whether the columns could be values of one kind, rather than different measurements."""
    table = np.nan_to_num(table.astype(np.float64))
    if len(table) < 3 or len(np.unique(table[:200])) <= min(_FEW_LEVELS, table.size // 4):
        return True
    typical = np.median(table.std(0))
    return bool(typical == 0 or table.mean(0).std() < 2 * typical)


def _pictures_down(table: np.ndarray) -> bool:
    """Whether each row resembles the next, and again the one a picture's width further on."""
    count = len(table)
    sides = [side for side in range(5, 4 * math.isqrt(count)) if count % side == 0]
    sides = [side for side in sides if side * side * 4 >= count and 5 * side <= count]
    part = table[: 2**16, :16].astype(np.float64)
    part = part - part.mean(0)
    # The errors of so few values would pass for likeness.
    if part.size < 128 or not (energy := np.vdot(part, part)):
        return False

    def likeness(lag: int) -> float:
        return float(np.vdot(part[lag:], part[:-lag]) / energy)

    return likeness(1) > 0.2 and any(
        likeness(side) > max(0.4, likeness(side // 2) + 0.2, likeness(side - 1)) for side in sides
    )

"""pandas' numbering: a first row or column of exactly 0, 1, 2, written as integers."""

import numpy as np

from hamtorch.io.cells import Table, counts_from, is_number
from hamtorch.io.options import Options, ReadError

# A row that chance would give less often than this is not taken for data.
_NEGLIGIBLE = 1e-5


def has_numbered_header(body: Table, kept: list[int], values: np.ndarray, options: Options) -> bool:
    """Whether the first row of `values` numbers the columns. Asks if it could be a pattern."""
    if options.rows is not None or body.notation or not _starts_with_count(values):
        return False
    cells = body.cells(0)
    if not counts_from(0, [cells[column] for column in kept]):
        return False
    if options.count is not None:
        return len(values) > options.count
    if _are_integers(body.cells(1), kept) and _could_be_data(values):
        first, second = body.line_numbers[:2]
        raise ReadError(
            f"line {first} counts from 0, so it could be a header or a pattern",
            f'give rows="{second}:" to leave it out, or rows="{first}:" to keep it',
        )
    return True


def has_row_numbers(
    body: Table, kept: list[int], values: np.ndarray, options: Options, is_headed: bool
) -> bool:
    """Whether the first column of `values` numbers the rows. Asks if it could be values."""
    column, width = kept[0], len(kept)
    if options.label_column is not None or body.notation or width in options.widths:
        return False
    if not (_starts_with_count(values.T) and counts_from(0, body.columns([column])[column])):
        return False
    if width - 1 in options.widths:
        return True
    could_be_data = _are_integers(body.cells(0), kept) and _could_be_data(values.T)
    # pandas gives its numbers no heading, so a heading speaks for data too.
    if could_be_data and is_headed:
        return False
    if could_be_data or is_headed:
        raise ReadError(
            f"column {column + 1} counts from 0, so it could be row numbers or values",
            f'give label_column={column + 1} to leave it out, or label_column="none" to keep it',
        )
    return True


def _are_integers(cells: list[str], kept: list[int]) -> bool:
    """Whether the numbers of a row are written as 1, and not as 1.0 or True."""
    return all(cells[at].lstrip("-").isdecimal() for at in kept if is_number(cells[at]))


def _counts(values: np.ndarray) -> bool:
    return bool((np.diff(values.ravel()) == 1).all())


def _starts_with_count(values: np.ndarray) -> bool:
    """Whether the first row counts from 0, and the rest do not simply count on."""
    if min(values.shape) < 2 or values[0, 0] != 0 or not _counts(values[0]):
        return False
    return not (_counts(values) or (values.shape[1] > 2 and _counts(values[:, 1:])))


def _could_be_data(values: np.ndarray) -> bool:
    """Whether a first row of 0, 1, 2 would be no surprise among the other rows of integers."""
    others, length = np.nan_to_num(values[1:].astype(np.float64)), values.shape[1]
    low, high = others.min(), others.max()
    if (others % 1).any():
        return False
    if len(others) > 1:
        # The others have a pattern of their own, which it breaks; or one that it starts.
        if (low == high and others.size > 4) or _counts(others) or _counts(others.T):
            return False
        if (values[1:] >= values[:-1]).all():
            return True
    if length == 2 or _counts(others[0]) or (low, high) == (0, length - 1):
        return True
    # The chance that draws from one range of integers give this row, and the others their range.
    span = max(high, length - 1) - min(low, 0) + 1
    return bool(span**-length * ((high - low + 1) / span) ** others.size > _NEGLIGIBLE)

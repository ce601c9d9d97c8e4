"""Searching the whole numbers when each test is costly."""

from bisect import bisect_left
from collections.abc import Callable


def first_that(holds: Callable[[int], bool], low: int, high: int, stride: int) -> int | None:
    """The least number from `low` to `high` that `holds`, if all later ones do; None if none does.

    It strides out from `low` before bisecting, because tests cost more for larger numbers.
    """
    while low <= high:
        top = min(low + stride, high)
        if holds(top):
            return low + bisect_left(range(low, top), True, key=holds)
        low, stride = top + 1, 2 * stride
    return None

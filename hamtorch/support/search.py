"""Searching the integers when each test is costly."""

from bisect import bisect_left
from collections.abc import Callable


def first_that(predicate: Callable[[int], bool], low: int, high: int, stride: int) -> int | None:
    """The least integer from `low` to `high` for which `predicate` is true, or None.

    Once true, it must stay true. This is a galloping search: it takes doubling strides from `low`
    before it bisects, because tests cost more for larger numbers.
    """
    while low <= high:
        top = min(low + stride, high)
        if predicate(top):
            return low + bisect_left(range(low, top), True, key=predicate)
        low = top + 1
        stride *= 2
    return None

"""Argument checks whose errors give the expected and the received value."""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real

from hamtorch.support.machine import memory_bytes


def quoted(value: object) -> str:
    """`value` for a message: an array by its type and shape, and anything long cut short."""
    if shape := tuple(getattr(value, "shape", ())):
        return f"{type(value).__name__} of shape {shape}"
    return reprlib.repr(value)


def check_integer(name: str, value: object, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise if it is not an integer in the closed range."""
    limit = math.inf if maximum is None else maximum
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if minimum <= number <= limit:
            return number
    expected = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    raise ValueError(f"{name} must be a whole number {expected}, got {quoted(value)}")


def check_number(
    name: str, value: object, minimum: float = 0, maximum: float = math.inf, *, strict: bool = False
) -> float:
    """Return `value` as a float, or raise if it is not finite and in range.

    With `strict`, the two ends are out of range.
    """
    if isinstance(value, Real) and math.isfinite(number := float(value)):
        inside = minimum < number < maximum if strict else minimum <= number <= maximum
        if inside:
            return number
    expected = f"above {minimum:g}" if strict else f"of at least {minimum:g}"
    if math.isfinite(maximum):
        expected += f" and {'below' if strict else 'at most'} {maximum:g}"
    raise ValueError(f"{name} must be a number {expected}, got {quoted(value)}")


def plain(number: float) -> float:
    """A NumPy scalar as Python's int or float."""
    return int(number) if isinstance(number, Integral) else float(number)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise if `value` is not one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_fits(description: str, needed_bytes: int, advice: str) -> None:
    """Refuse, before anything is allocated, a job that needs more memory than there is for it."""
    total = memory_bytes()
    if needed_bytes > total:
        raise ValueError(
            f"{description} needs about {needed_bytes / 1e9:,.1f} GB, past this machine's limit of "
            f"{total / 1e9:,.1f} GB; {advice}"
        )

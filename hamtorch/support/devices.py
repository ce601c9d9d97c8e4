"""Work that belongs on the CPU, whatever torch's default device is."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def on_cpu(function: Callable[P, T]) -> Callable[P, T]:
    """Make the CPU the default device during `function`, for work that NumPy or numba shares."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        # Within a device's block every call of torch is slower, so enter one only if needed.
        if torch.get_default_device().type == "cpu":
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return run

"""The operators in `torch.ops.hamtorch`. Importing this module registers all of them.

A process must do that before it loads an exported program that uses one.
"""

from collections.abc import Callable
from typing import Any

from hamtorch.sparse import (  # noqa: F401
    convolution,
    lookup,
    masking,
    products,
    search,
    steps,
    threshold,
    winners,
)
from hamtorch.sparse.dispatch import PLAIN_DEFINITIONS

__all__ = ["decompositions"]


def decompositions() -> dict[Any, Callable]:
    """Each operator's definition in torch's own operations.

    Returns:
        A table for `ExportedProgram.run_decompositions`. The program that results runs without
        hamtorch, and more slowly.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> layer = ham.HebbianLayer(30, 40).prune(fan_in=5).compact()
        >>> program = torch.export.export(layer, (torch.ones(8, 30),))
        >>> plain = program.run_decompositions(ham.ops.decompositions())
        >>> "ops.hamtorch" in str(program.graph), "ops.hamtorch" in str(plain.graph)
        (True, False)
    """
    return dict(PLAIN_DEFINITIONS)

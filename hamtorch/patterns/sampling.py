"""Random patterns."""

import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.levels import BINARY
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import drawing_device


def random_patterns(
    count: int,
    size: int,
    levels: Values = BINARY,
    *,
    networks: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw patterns whose positions take each of `levels` equally often.

    Args:
        count: The number of patterns.
        size: The positions in each.
        levels: The ascending values that a position can take.
        networks: Draw this many independent sets.
        generator: The source of randomness; torch's default if None.

    Returns:
        Floating-point patterns, on the generator's device.

    Shape:
        Output: (count, size), or (networks, count, size).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> seeded = torch.Generator().manual_seed(0)
        >>> patterns = ham.random_patterns(5, 100, levels=[0, 1, 2], generator=seeded)
        >>> patterns.shape, patterns.unique().tolist()
        (torch.Size([5, 100]), [0.0, 1.0, 2.0])
    """
    shape = [check_integer("count", count, 1), check_integer("size", size, 1)]
    if networks is not None:
        shape.insert(0, check_integer("networks", networks, 1))
    device = drawing_device(generator)
    values = as_ascending(levels, "levels", 2).to(device)
    return values[torch.randint(len(values), shape, generator=generator, device=device)]

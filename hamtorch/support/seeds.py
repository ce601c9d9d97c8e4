"""Independent random streams from one seed."""

import hashlib

import torch

from hamtorch.support.checks import check_integer


def seeded(seed: int, *stream: int | str) -> torch.Generator:
    """A CPU generator for the named stream of `seed`, such as `seeded(0, "noise", epoch)`.

    Nothing depends on what was drawn before, so a resumed or sharded run draws the same numbers.
    """
    name = "/".join(map(str, (check_integer("seed", seed), *stream)))
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))


def drawing_device(generator: torch.Generator | None) -> torch.device:
    """Where to draw random numbers, so that a seed gives the same ones for every target device."""
    return torch.device("cpu") if generator is None else generator.device


def draw_normal(tensor: torch.Tensor, deviation: float, generator: torch.Generator | None) -> None:
    """Fill `tensor` with normal draws, which are the same on every device and in every dtype."""
    if not tensor.is_meta:
        draws = torch.randn(tensor.shape, generator=generator, device=drawing_device(generator))
        tensor.detach().copy_(draws.mul_(deviation))

"""Random ±1 patterns as packed bits: (networks, count, words), of int32 on the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

from hamtorch.support.case import Case

_WORD_BITS = 32


def draw(case: Case, networks: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Patterns and their probes. The bits past `case.size` are zero."""
    words = math.ceil(case.size / _WORD_BITS)
    bit_generator = np.random.PCG64(generator.initial_seed())
    patterns = _random_words((networks, case.count, words), _WORD_BITS, bit_generator)
    last_word_bits = case.size % _WORD_BITS
    if last_word_bits:
        patterns[..., -1] &= (1 << last_word_bits) - 1
    if case.flips == 0:
        return patterns, patterns

    from hamtorch.sparse.kernels.hebbian import DRAW_BITS, flip_bits

    probes = patterns.clone()
    draws = _random_words((networks * case.count, case.flips), DRAW_BITS, bit_generator)
    flip_bits(draws.numel(), probes.view(-1, words).numpy(), draws.numpy(), case.size)
    return patterns, probes


def signs(packed: Tensor, size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The ±1 values (*, size) of `packed` (*, words), by a table of each byte's eight."""
    every_byte = torch.arange(256, device=device).unsqueeze(-1)
    bits = (every_byte >> torch.arange(8, device=device)) & 1
    table = (2 * bits - 1).to(dtype)
    used_bytes = packed.view(torch.uint8)[..., : math.ceil(size / 8)].to(device, torch.int32)
    values = table.index_select(0, used_bytes.flatten())
    return values.view(*packed.shape[:-1], -1)[..., :size].contiguous()


def _random_words(shape: tuple[int, ...], bits: int, bit_generator: np.random.PCG64) -> Tensor:
    # A bit generator's raw stream is the quickest, and the same in every version of NumPy.
    count = math.prod(shape)
    words = bit_generator.random_raw(math.ceil(count / 2)).view(np.uint32)[:count]
    words >>= _WORD_BITS - bits
    return torch.from_numpy(words.view(np.int32).reshape(shape))

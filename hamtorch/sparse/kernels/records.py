"""The loop that compares short rows. It gives what `maths/records.py` gives."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.records import EXACT_CHANCE, Fields
from hamtorch.sparse.dispatch import as_array
from hamtorch.sparse.kernels.best import insert_block, merge_parts, new_lists, own_lists
from hamtorch.sparse.kernels.threads import parallel_kernel, thread_range

# All probes pass over a block of this many patterns, which lie side by side in the fastest cache.
_BLOCK = 128


def nominate(
    probes: Tensor,
    known: Tensor | None,
    patterns: Tensor,
    groups: np.ndarray,
    fields: Tensor,
    k: int,
) -> Tensor:
    """`maths.records.nominate`."""
    rows = len(probes)
    seen = np.ones((1, probes.shape[1]), bool) if known is None else as_array(known)
    # Each probe has two lists, one for each explanation.
    scores, nominees = new_lists(2 * rows, k, np.float64)
    arrays = as_array(probes.double()), seen, as_array(patterns.double())
    _scan(
        rows * patterns.numel(), *arrays, *Fields(*as_array(fields))[:4], groups, scores, nominees
    )
    merge_parts(scores, nominees, groups)
    return torch.from_numpy(nominees[0].reshape(rows, 2 * k))


@parallel_kernel
def _scan(
    part: int,
    parts: int,
    probes: np.ndarray,
    known: np.ndarray,
    patterns: np.ndarray,
    inverse_widths: np.ndarray,
    slight_chances: np.ndarray,
    wrong_chances: np.ndarray,
    gains: np.ndarray,
    groups: np.ndarray,
    scores: np.ndarray,
    nominees: np.ndarray,
) -> None:
    """Fill this part's lists (2 × rows, k) with the best of its patterns, by each score in turn."""
    best_scores, best = own_lists(scores, nominees, part, parts)
    rows, size = probes.shape
    largest = np.finfo(np.float64).max
    columns = np.empty((size, _BLOCK))
    chances = np.empty(_BLOCK)
    squares = np.empty(_BLOCK)
    start, stop = thread_range(len(patterns), part, parts)
    for first in range(start, stop, _BLOCK):
        length = min(_BLOCK, stop - first)
        for slot in range(length):
            for field in range(size):
                columns[field, slot] = patterns[first + slot, field]

        for row in range(rows):
            chances[:] = 1
            squares[:] = 0
            for field in range(size):
                if not known[row % len(known), field]:
                    continue
                value = probes[row, field]
                inverse_width = inverse_widths[field]
                slight_chance = slight_chances[field]
                wrong_chance = wrong_chances[field]
                gain = gains[field]
                column = columns[field]
                for slot in range(length):
                    gap = value - column[slot]
                    error = gap * inverse_width
                    chance = slight_chance / (1 + error * error) + wrong_chance
                    chances[slot] *= chance + EXACT_CHANCE if gap == 0 else chance
                    squares[slot] += (gap * gain) * (gap * gain)

            for slot in range(length):
                chances[slot] = -chances[slot]
                squares[slot] = min(squares[slot], largest)
            insert_block(best_scores, best, groups, 2 * row, chances[:length], first)
            insert_block(best_scores, best, groups, 2 * row + 1, squares[:length], first)

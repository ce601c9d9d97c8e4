"""Lists of the few items of lowest score, which threads fill apart and which are then merged.

Ties go to the item that came first. A slot that is never filled holds item 0.
"""

import numpy as np
import torch

from hamtorch.sparse.kernels.threads import jit, jit_without_allocation

# In place of each item's group, for lists that may hold any items together.
NO_GROUPS = np.empty(0, np.int64)


def new_lists(rows: int, length: int, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """Empty scores and items (threads, rows, length), in which each thread keeps its own best."""
    scores: np.ndarray = np.empty((torch.get_num_threads(), rows, length), dtype)
    scores.fill(np.inf)
    return scores, np.zeros(scores.shape, np.int64)


@jit_without_allocation
def own_lists(
    scores: np.ndarray, items: np.ndarray, part: int, parts: int
) -> tuple[np.ndarray, np.ndarray]:
    """This part's share of `new_lists`."""
    if parts > len(scores):
        raise RuntimeError("torch's number of threads changed during a search")
    return scores[part], items[part]


@jit_without_allocation
def insert_sorted(
    scores: np.ndarray, items: np.ndarray, row: int, score: float, item: int
) -> float:
    """One step of insertion sort: put `item` in an ascending row, after those of equal score.

    The row's last item drops out. Returns the score that is then last.
    """
    last = scores.shape[1] - 1
    slot = last
    while slot > 0 and scores[row, slot - 1] > score:
        scores[row, slot] = scores[row, slot - 1]
        items[row, slot] = items[row, slot - 1]
        slot -= 1
    scores[row, slot] = score
    items[row, slot] = item
    return scores[row, last]


@jit_without_allocation
def _insert_best_of_group(
    scores: np.ndarray, items: np.ndarray, groups: np.ndarray, row: int, score: float, item: int
) -> None:
    """`insert_sorted`, in a row that holds only the best item of each group."""
    length = scores.shape[1] if len(groups) else 0
    for slot in range(length):
        if scores[row, slot] < np.inf and groups[items[row, slot]] == groups[item]:
            if score < scores[row, slot]:
                insert_sorted(scores[:, : slot + 1], items[:, : slot + 1], row, score, item)
            return
    insert_sorted(scores, items, row, score, item)


@jit_without_allocation
def insert_block(
    scores: np.ndarray,
    items: np.ndarray,
    groups: np.ndarray,
    row: int,
    block: np.ndarray,
    first: int,
) -> None:
    """Offer a row the items from `first` on, whose scores are in `block`."""
    # This vectorises, and most blocks have none.
    bound = scores[row, -1]
    better = 0
    for slot in range(len(block)):
        better += block[slot] < bound
    if better:
        for slot in range(len(block)):
            if block[slot] < scores[row, -1]:
                _insert_best_of_group(scores, items, groups, row, block[slot], first + slot)


@jit
def merge_parts(scores: np.ndarray, items: np.ndarray, groups: np.ndarray) -> None:
    """Merge each part's lists into the first part's. Later parts have later items."""
    parts, rows, length = scores.shape
    best_scores = scores[0]
    best_items = items[0]
    for part in range(1, parts):
        for row in range(rows):
            for slot in range(length):
                score = scores[part, row, slot]
                if score < best_scores[row, length - 1]:
                    item = items[part, row, slot]
                    _insert_best_of_group(best_scores, best_items, groups, row, score, item)

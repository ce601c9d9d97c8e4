"""Work that is kept for as long as the tensors it came from keep their values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

T = TypeVar("T")

# Kept outside their owners, so that copies and pickles of those carry none of it.
_kept: WeakKeyDictionary[Any, dict[str, "_Snapshot"]] = WeakKeyDictionary()


class _Snapshot:
    def __init__(self, tensors: Sequence[Tensor], result: Any) -> None:
        self.result, self._places = result, _places(tensors)
        # The views hold the memory, so no new tensor can take its address.
        self._views = [each.detach().view(-1).view(torch.uint8).numpy().data for each in tensors]
        self._copies = [bytearray(view) for view in self._views]

    def shows(self, tensors: Sequence[Tensor]) -> bool:
        return _places(tensors) == self._places and self._copies == self._views


def _places(tensors: Sequence[Tensor]) -> list[tuple]:
    return [(each.data_ptr(), each.dtype, each.nbytes, each.is_contiguous()) for each in tensors]


def cached(owner: Any, name: str, tensors: Sequence[Tensor], build: Callable[[], T]) -> T:
    """`build()`, or its last result for this `owner` and `name` if the CPU `tensors` are unchanged.

    Every byte is compared with a copy, because a tensor's version counter misses fused
    optimisers, edits through `.data` and inference mode. The result must not refer to `owner`.
    """
    known = _kept.get(owner) or _kept.setdefault(owner, {})
    if (snapshot := known.get(name)) is not None and snapshot.shows(tensors):
        return snapshot.result
    known.pop(name, None)
    result = build()
    if all(each.is_contiguous() for each in tensors):
        known[name] = _Snapshot(tensors, result)
    return result

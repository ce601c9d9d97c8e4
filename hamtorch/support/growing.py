"""Appending rows to a tensor in amortised constant time, as to a dynamic array.

A grown tensor is the start of a larger block, but its storage ends where it does. So copies,
pickles and files hold no spare room, and no tensor can see the part that is written next.
"""

import math
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

# The room is a quarter of the rows, so each row is copied about five times in all.
_GROWTH = 1.25
# The bytes that each storage may grow into, its own first. Only a block's latest has any to spare.
_blocks: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()


def appended(old: Tensor, new: Tensor) -> Tensor:
    """`torch.cat([old, new])`, which on the CPU may share the memory of `old`."""
    if not old.is_cpu:
        return torch.cat([old, new])
    shape = (len(old) + len(new), *old.shape[1:])
    total_bytes = old.nbytes + new.nbytes
    block = _block_of(old)
    if block is not None:
        _blocks[old.untyped_storage()] = block[: old.nbytes]
    has_room = block is not None and len(block) >= total_bytes
    if block is None or not has_room:
        block = old.new_empty(math.ceil(_GROWTH * total_bytes), dtype=torch.uint8)
    grown = torch.from_numpy(block.numpy()[:total_bytes]).view(old.dtype).view(shape).detach()
    if not has_room:
        grown[: len(old)] = old
    grown[len(old) :] = new
    _blocks[grown.untyped_storage()] = block
    return grown


def release(tensor: Tensor | None) -> Tensor | None:
    """`tensor`, or a copy if `appended` made it, so that writing to it reaches no earlier one."""
    return tensor if tensor is None or _block_of(tensor) is None else tensor.clone()


def _block_of(tensor: Tensor) -> Tensor | None:
    """The bytes that `tensor` may grow into, if it is all of a storage that `appended` made."""
    if type(tensor) is not Tensor or not tensor.is_contiguous():
        return None
    storage = tensor.untyped_storage()
    block = _blocks.get(storage)
    # `share_memory_` moves a storage.
    if block is None or block.data_ptr() != tensor.data_ptr() or tensor.nbytes != storage.nbytes():
        return None
    return block

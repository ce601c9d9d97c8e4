"""A hidden memory as the contents of a file."""

import math

import torch
from torch import Tensor, nn

from hamtorch.maths.matching import Coding
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.nn.record import Record, pack, unpack
from hamtorch.patterns.levels import Levels


def to_record(memory: HiddenMemory) -> Record:
    """Patterns of few levels are kept in few bits, and weights only if they were trained."""
    places = torch.uint16 if memory.size <= 2**16 else torch.int32
    tensors = {
        "sources": memory.sources.to(places),
        "low": memory.low,
        "gain": memory.gain,
        "levels": memory.level_values,
        **_packed(memory.patterns.cpu(), memory.levels),
    }
    if memory.targets is not None:
        tensors["targets"] = memory.targets
    if not torch.equal(memory.weight, memory.prior_weight):
        tensors["weight"] = memory.weight.detach()
    return Record({"shape": list(memory.shape), "shortlist": memory.shortlist}, tensors)


def from_record(record: Record) -> HiddenMemory:
    """The memory of a `to_record`. Nothing is allocated beyond 64 times what the file holds."""
    header, tensors = record
    shape, sources = tuple(header["shape"]), tensors["sources"].int()
    low, gain, size = tensors["low"].double(), tensors["gain"].double(), math.prod(shape)
    if sources.ndim != 2 or sources.numel() == 0 or sources.min() < 0 or int(sources.max()) >= size:
        raise ValueError(f"its sources are not rows of positions below {size}")
    if low.shape != gain.shape or low.shape not in ((1,), (size,)):
        raise ValueError("its ranges do not fit its shape")
    if not (low.isfinite().all() and gain.isfinite().all() and (gain > 0).all()):
        raise ValueError("its ranges are not finite and positive")
    patterns = _unpacked(tensors, len(sources) * size).view(len(sources), *shape)
    targets, weight = tensors.get("targets"), tensors.get("weight")
    if targets is not None and targets.shape[:1] != sources.shape[:1]:
        raise ValueError("its targets do not fit its patterns")
    levels = Levels.listed(tensors["levels"]) if len(tensors["levels"]) else None
    coding = Coding(low, gain, Coding.top_for(len(tensors["levels"]) == 2))
    memory = HiddenMemory.wired(
        patterns, sources, coding, targets=targets, levels=levels, shortlist=header["shortlist"]
    )
    if weight is not None:
        if weight.shape != sources.shape:
            raise ValueError("its weights do not fit its sources")
        memory.weight = nn.Parameter(weight)
    return memory


def _packed(patterns: Tensor, levels: Levels | None) -> dict[str, Tensor]:
    if levels is not None and len(levels) <= (16 if patterns.itemsize == 1 else 256):
        palette = levels.values.cpu().to(patterns.dtype)
        pieces = patterns.flatten().split(2**22)
        indices = torch.cat([levels.indices(each, "patterns").byte() for each in pieces])
        packed = {"palette": palette, "indices": pack(indices, (len(palette) - 1).bit_length())}
        # Compared as bytes, because -0.0 equals 0.0.
        back = _unpacked(packed, patterns.numel())
        if torch.equal(back.view(torch.uint8), patterns.flatten().view(torch.uint8)):
            return packed
    return {"patterns": patterns}


def _unpacked(tensors: dict[str, Tensor], count: int) -> Tensor:
    if "patterns" in tensors:
        return tensors["patterns"].flatten()
    palette = tensors["palette"]
    bits = max((len(palette) - 1).bit_length(), 1)
    return palette.index_select(0, unpack(tensors["indices"], bits, count))

"""A hidden memory as the contents of a file."""

import math

import torch
from torch import Tensor

from hamtorch.circuits.counters import index_bits
from hamtorch.maths.matching import Coding
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.nn.record import Record, pack, unpack
from hamtorch.patterns.levels import Levels

# Looking levels up makes int64 indices, so it gets this many values at a time.
_BLOCK_VALUES = 2**22


def to_record(memory: HiddenMemory) -> Record:
    """Patterns of few levels are kept in few bits, and weights only if they were trained."""
    source_dtype = torch.uint16 if memory.size <= 2**16 else torch.int32
    tensors = {
        "sources": memory.sources.to(source_dtype),
        "low": memory.low,
        "gain": memory.gain,
        "levels": memory.level_values,
        **_pack_patterns(memory.patterns.cpu(), memory.levels),
    }
    if memory.targets is not None:
        tensors["targets"] = memory.targets
    if not torch.equal(memory.weight, memory.prior_weight):
        tensors["weight"] = memory.weight.detach()
    header = {
        "shape": list(memory.shape),
        "shortlist": memory.shortlist,
        "metric": memory.metric,
        "widen": memory.widen,
    }
    return Record(header, tensors)


def from_record(record: Record) -> HiddenMemory:
    """The memory of a `to_record`. Nothing is allocated beyond 64 times what the file holds.

    Raises:
        ValueError: If its tensors do not fit one another.
    """
    header, tensors = record
    sources = tensors["sources"]
    if sources.dtype == torch.uint16:
        sources = sources.int()
    shape = (len(sources), *header["shape"])
    level_values = tensors["levels"]
    memory = HiddenMemory.from_sources(
        _unpack_patterns(tensors, math.prod(shape)).view(shape),
        sources,
        Coding(tensors["low"], tensors["gain"], Coding.top_for(len(level_values) == 2)),
        targets=tensors.get("targets"),
        levels=Levels.listed(level_values) if len(level_values) else None,
        shortlist=header["shortlist"],
        weight=tensors.get("weight"),
    )
    # Files of version 2 have neither, and get the defaults.
    memory.metric = header.get("metric")
    memory.widen = header.get("widen", True)
    return memory


def _pack_patterns(patterns: Tensor, levels: Levels | None) -> dict[str, Tensor]:
    """A palette and packed indices into it, if that is exact and at least halves the size."""
    most_levels = 16 if patterns.itemsize == 1 else 256
    if levels is None or len(levels) > most_levels:
        return {"patterns": patterns}
    values = patterns.flatten()
    palette = levels.values.cpu().to(patterns.dtype)
    blocks = [levels.indices(block, "patterns").byte() for block in values.split(_BLOCK_VALUES)]
    packed = {"palette": palette, "indices": pack(torch.cat(blocks), index_bits(len(palette)))}
    # Compared as bytes, because -0.0 equals 0.0.
    unpacked = _unpack_patterns(packed, len(values))
    is_exact = torch.equal(unpacked.view(torch.uint8), values.view(torch.uint8))
    return packed if is_exact else {"patterns": patterns}


def _unpack_patterns(tensors: dict[str, Tensor], value_count: int) -> Tensor:
    """The patterns of a `_pack_patterns`, flat."""
    if "patterns" in tensors:
        return tensors["patterns"].flatten()
    palette = tensors["palette"]
    indices = unpack(tensors["indices"], index_bits(len(palette)), value_count)
    return palette.index_select(0, indices)

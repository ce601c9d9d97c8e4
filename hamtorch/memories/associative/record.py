"""An `AssociativeMemory` as the contents of a file."""

import math

from hamtorch.maths.row_index import fingerprints
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.nn.memory import OPTIONAL_BUFFERS, AssociativeMemory
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.nn.record import Record, pack, unpack
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.precision import holding_dtype

_LAYERS: dict[str, type[Layer]] = {
    layer.kind: layer for layer in (HebbianLayer, QuadraticLayer, CompactLayer)
}


def to_record(memory: AssociativeMemory) -> Record:
    """The layer, the threshold, and the patterns or their fingerprints."""
    header, tensors = memory.layer.to_record()
    threshold = memory.threshold
    header.update(
        layer=memory.layer.kind,
        autoassociative=memory.layer.autoassociative,
        shape=list(memory.shape),
        threshold={"scale": threshold.scale, "learnable": threshold.learnable},
    )
    tensors.update(levels=threshold.levels, thresholds=threshold.thresholds)
    for name in OPTIONAL_BUFFERS:
        if (buffer := getattr(memory, name)) is not None:
            tensors[name] = buffer
    indices = memory.pattern_indices
    if len(indices) and memory.layer.saves_patterns:
        header["count"] = len(indices)
        tensors["patterns"] = pack(indices, _level_bits(threshold))
    elif len(indices):
        tensors["fingerprints"] = fingerprints(indices)
    return Record(header, tensors)


def from_record(record: Record) -> AssociativeMemory:
    """The memory of a `to_record`."""
    header, tensors = record
    shape = header["shape"]
    size = math.prod(shape)
    layer = _LAYERS[header["layer"]].from_record(record, size)
    # The thresholds are set afterwards: learnt ones may have met, which the constructor refuses.
    threshold = MultilevelThreshold(tensors["levels"], **header["threshold"])
    thresholds = tensors["thresholds"]
    if thresholds.shape != threshold.thresholds.shape or not thresholds.isfinite().all():
        raise ValueError("its thresholds do not fit its levels")
    threshold.unsorted_thresholds.data = thresholds.to(holding_dtype(thresholds, thresholds.dtype))
    patterns = tensors.get("keys")
    if count := header.get("count", 0):
        indices = unpack(tensors["patterns"], _level_bits(threshold), count * size)
        patterns = threshold.levels[indices].view(count, size)
    memory = AssociativeMemory(
        layer,
        threshold,
        shape=shape,
        patterns=patterns,
        targets=tensors.get("key_targets"),
        key_levels=tensors.get("key_levels"),
    )
    memory.fingerprints = tensors.get("fingerprints")
    memory._stored().check_buffers(threshold.levels)
    return memory


def _level_bits(threshold: MultilevelThreshold) -> int:
    return (len(threshold.levels) - 1).bit_length()

"""Memories with one hidden neuron for each pattern."""

from hamtorch.memories.hidden import circuit, record, storing
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.hidden import HiddenMemory

HIDDEN = MemoryKind(
    HiddenMemory,
    to_record=record.to_record,
    from_record=record.from_record,
    store=storing.store,
    verifies=True,
    stores_raw_patterns=True,
    to_circuit=circuit.to_circuit,
)

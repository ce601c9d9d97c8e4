"""Memories with one hidden neuron for each pattern."""

from hamtorch.memories.hidden import circuit, record
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.hidden import HiddenMemory

HIDDEN = MemoryKind(
    memory_class=HiddenMemory,
    to_record=record.to_record,
    from_record=record.from_record,
    to_circuit=circuit.to_circuit,
)

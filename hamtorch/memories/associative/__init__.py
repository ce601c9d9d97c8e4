"""Memories of visible neurons alone."""

from hamtorch.memories.associative import circuit, record
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.memory import AssociativeMemory

ASSOCIATIVE = MemoryKind(
    memory_class=AssociativeMemory,
    to_record=record.to_record,
    from_record=record.from_record,
    to_circuit=circuit.to_circuit,
)

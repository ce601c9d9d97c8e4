"""A hidden memory as a circuit."""

from hamtorch.circuits.circuit import Lookup, ports_of
from hamtorch.maths.matching import Coding
from hamtorch.nn.hidden import HiddenMemory


def to_circuit(memory: HiddenMemory) -> Lookup:
    low, gain, top = memory.coding
    readout = memory.outputs.cpu().reshape(memory.count, -1)
    return Lookup(
        **ports_of(memory, readout),
        iterates=False,
        sources=memory.sources.cpu().long(),
        codes=memory.codes.cpu(),
        coding=Coding(low.cpu().double(), gain.cpu().double(), top),
        shortlist=memory.shortlist,
        keys=memory.patterns.cpu().flatten(1),
        readout=readout,
    )

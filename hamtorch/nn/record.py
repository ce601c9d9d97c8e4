"""Memories and layers as plain data, which is what a file holds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range


class Record(NamedTuple):
    """A memory or a layer as plain data, which is what a file holds.

    Attributes:
        header: Values that JSON can hold, by name.
        tensors: Tensors, by name.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> record = ham.Record({"radius": 3}, {"patterns": torch.ones(2, 8)})
        >>> record.header["radius"], tuple(record.tensors["patterns"].shape)
        (3, (2, 8))
    """

    header: dict[str, Any]
    tensors: dict[str, Tensor]


def connections_record(connections: Connections, centre: Tensor, bits: int | None) -> Record:
    """The tensors that every layer saves. Few-bit weights are packed, counted from the lowest."""
    weights = connections.weights
    if bits == 1:
        weights = pack(weights > 0, bits)
    elif bits is not None:
        weights = pack(weights.short() - code_range(bits)[0], bits)
    tensors = {
        "counts": connections.counts.int(),
        "sources": connections.sources.cpu().to(
            torch.uint16 if len(centre) <= 2**16 else torch.int32
        ),
        "weights": weights,
        "centre": centre,
    }
    return Record({"bits": bits}, tensors)


def read_connections(record: Record, inputs: int) -> Connections:
    """The checked connections of a `connections_record`, whose weights read this many `inputs`."""
    tensors, bits = record.tensors, record.header["bits"]
    if tensors["centre"].shape != (inputs,):
        raise ValueError(
            f"its shape needs {inputs:,} inputs, but it has {len(tensors['centre']):,}"
        )
    counts = tensors["counts"].long()
    sources = tensors["sources"].int()
    weights = tensors["weights"]
    if bits is not None:
        spacing = 2 if bits == 1 else 1
        codes = code_range(bits)[0] + spacing * unpack(weights, bits, len(sources))
        weights = codes.to(torch.int8)
    scale = tensors.get("scale", torch.ones(len(counts), device=counts.device))
    bias = tensors.get("bias", torch.zeros(len(counts), device=counts.device))
    connections = Connections(counts, sources, weights, scale, bias)
    connections.check(inputs)
    return connections


def pack(values: Tensor, bits: int) -> Tensor:
    """Non-negative integers as a stream of `bits` bits each, lowest bit first."""
    numbers = values.cpu().numpy().astype("<u1" if bits <= 8 else "<u4").reshape(-1, 1)
    if bits == 8:
        return torch.from_numpy(numbers.ravel())
    stream = np.unpackbits(numbers.view(np.uint8), axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream, bitorder="little"))


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The `count` numbers of a `pack`, as int32."""
    if packed.dtype != torch.uint8 or packed.shape != ((count * bits + 7) // 8,):
        raise ValueError(f"{packed.numel():,} bytes do not hold {count:,} values of {bits} bits")
    if bits == 8:
        return packed.int()
    stream = np.unpackbits(packed.numpy(), count=count * bits, bitorder="little")
    powers = 1 << np.arange(bits, dtype=np.int32)
    return torch.from_numpy(np.einsum("vb,b->v", stream.reshape(count, bits), powers))

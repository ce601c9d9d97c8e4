"""Memories and layers as plain data, which is what a file holds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range


class Record(NamedTuple):
    """Values that JSON can hold, and tensors."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def of_connections(cls, listed: Connections, centre: Tensor, bits: int | None) -> "Record":
        """The tensors that every layer saves."""
        weights = listed.weights
        if bits is not None:
            weights = pack(
                weights > 0 if bits == 1 else weights.short() - code_range(bits)[0], bits
            )
        sources = listed.sources.cpu().to(torch.uint16 if len(centre) <= 2**16 else torch.int32)
        tensors = {"counts": listed.counts.int(), "sources": sources, "weights": weights}
        return cls({"bits": bits}, tensors | {"centre": centre})

    def connections(self, inputs: int) -> Connections:
        """The checked connections of a layer whose weights read this many `inputs`."""
        tensors, bits = self.tensors, self.header["bits"]
        if tensors["centre"].shape != (inputs,):
            raise ValueError(
                f"its shape needs {inputs:,} inputs, but it has {len(tensors['centre']):,}"
            )
        counts, sources, weights = (
            tensors["counts"].long(),
            tensors["sources"].int(),
            tensors["weights"],
        )
        if bits is not None:
            codes = (2 if bits == 1 else 1) * unpack(weights, bits, len(sources))
            weights = (code_range(bits)[0] + codes).to(torch.int8)
        ones = torch.ones(len(counts), device=counts.device)
        listed = Connections(
            counts, sources, weights, tensors.get("scale", ones), tensors.get("bias", 0 * ones)
        )
        listed.check(inputs)
        return listed


def pack(values: Tensor, bits: int) -> Tensor:
    """Non-negative whole numbers as a stream of `bits` bits each, lowest bit first."""
    numbers = values.cpu().numpy().astype("<u1" if bits <= 8 else "<u4").reshape(-1, 1)
    if bits == 8:
        return torch.from_numpy(numbers.ravel())
    stream = np.unpackbits(numbers.view(np.uint8), axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream, bitorder="little"))


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The `count` numbers of a `pack`, as int32."""
    if packed.dtype != torch.uint8 or packed.shape != (-(-count * bits // 8),):
        raise ValueError(f"{packed.numel():,} bytes do not hold {count:,} values of {bits} bits")
    if bits == 8:
        return packed.int()
    stream = np.unpackbits(packed.numpy(), count=count * bits, bitorder="little")
    powers = 1 << np.arange(bits, dtype=np.int32)
    return torch.from_numpy(np.einsum("vb,b->v", stream.reshape(count, bits), powers))

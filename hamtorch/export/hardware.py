"""What a hardware designer asks first."""

from functools import singledispatch
from typing import Any

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, Lookup, Network
from hamtorch.circuits.counters import counted, index_bits
from hamtorch.export.folding import circuit_of
from hamtorch.nn.base import Memory
from hamtorch.nn.hidden import readout_connections


def hardware_facts(memory: Memory) -> dict[str, Any]:
    """The fan-in and fan-out, symmetry, widths and total bits of `memory`, as JSON values.

    `accumulator_bits` is the widest unsigned sum that the Verilog needs, or None if the sums are
    not whole. `bits_by_part` is what a table of the connections takes, part by part.
    """
    facts = _facts(circuit_of(memory))
    return facts | {"total_bits": sum(facts["bits_by_part"].values())}


@singledispatch
def _facts(circuit: Circuit) -> dict[str, Any]:
    raise NotImplementedError


@_facts.register
def _network_facts(network: Network) -> dict[str, Any]:
    links, pairs, found = network.links, network.pairs, counted(network)
    read = links.sources if pairs is None else pairs[:, links.sources].flatten()
    bits = network.bits or 8 * links.weights.itemsize
    accumulator = None if found is None else int(found[0].totals().max()).bit_length()
    return {
        **_fans(links.counts, read, network.size),
        "symmetric": links.is_symmetric() if network.feeds_back and pairs is None else None,
        "weight_bits": bits,
        "accumulator_bits": accumulator,
        "bits_by_part": {
            "weights": len(links.weights) * bits,
            "addresses": len(read) * index_bits(network.size),
            # A whole threshold can also lie below every sum, which takes one more bit.
            "thresholds": network.edges.numel() * (64 if accumulator is None else accumulator + 1),
        },
    }


@_facts.register
def _lookup_facts(lookup: Lookup) -> dict[str, Any]:
    sources, bits = lookup.sources, lookup.coding.top.bit_length()
    count, fan_in = sources.shape
    value_bits = index_bits(len(lookup.output_levels))
    if lookup.readout.is_floating_point() and lookup.levels is None and lookup.feeds_back:
        value_bits = 8 * lookup.readout.itemsize
    # Listing only the values that differ from their position's commonest pays if those are few.
    listed = readout_connections(lookup.readout) * (index_bits(lookup.output_size) + value_bits)
    parts = {
        "weights": sources.numel() * bits,
        "addresses": sources.numel() * index_bits(lookup.size),
        "readout": min(
            listed + lookup.output_size * value_bits, lookup.readout.numel() * value_bits
        ),
    }
    if lookup.shortlist > 1 and not lookup.feeds_back:
        levels, keys = lookup.levels, lookup.keys
        parts["keys"] = keys.numel() * (
            8 * keys.itemsize if levels is None else index_bits(len(levels))
        )
    return {
        **_fans(torch.full((count,), fan_in, device="cpu"), sources.flatten(), lookup.size),
        "symmetric": None,
        "weight_bits": bits,
        "accumulator_bits": (fan_in * lookup.coding.cap).bit_length(),
        "bits_by_part": parts,
    }


def _fans(fan_ins: Tensor, read: Tensor, size: int) -> dict[str, Any]:
    return {
        "mean_fan_in": float(fan_ins.double().mean()),
        "fan_out": int(read.long().bincount(minlength=size).max()),
        "mean_fan_out": len(read) / size,
    }

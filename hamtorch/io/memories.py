"""Saved memories: one versioned safetensors file. docs/deployment.md gives the format."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range
from hamtorch.support.files import StrPath, atomic_path, check_writable

FORMAT_VERSION = 1
_LAYERS = {"hebbian": HebbianLayer, "quadratic": QuadraticLayer, "compact": CompactLayer}


def save(memory: AssociativeMemory, path: StrPath) -> None:
    """Write `memory` to `path`, replacing any file there only once the new one is whole.

    Only the kept connections are written. A dense memory's file also holds `memory.patterns`, so
    that it can be added to and compacted later. A compact memory's file does not.
    """
    if not isinstance(memory, AssociativeMemory):
        raise ValueError(f"save takes an AssociativeMemory, got {type(memory).__name__}")
    check_writable(path, overwrite=True)
    layer, threshold = memory.layer, memory.threshold
    header: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "layer": next(name for name, kind in _LAYERS.items() if isinstance(layer, kind)),
        "shape": list(memory.shape),
        "fan_in_budget": memory.settings.get("fan_in"),
        "threshold": {"scale": threshold.scale, "learnable": threshold.learnable},
    }
    tensors = {
        "levels": threshold.levels,
        "thresholds": threshold.thresholds,
        "centre": layer.centre,
    }
    if isinstance(layer, CompactLayer):
        listed, header["bits"] = layer.connection_list(), layer.bits
        weights = listed.weights if layer.bits is None else _pack_codes(listed.weights, layer.bits)
        tensors.update(weights=weights, scale=listed.scale, bias=listed.bias)
    else:
        listed, header["count"] = (
            Connections.from_rows(layer.weight, layer.mask),
            len(memory.pattern_indices),
        )
        header["inputs_each"] = layer.possible_inputs
        patterns = _pack(memory.pattern_indices, _level_bits(threshold.levels))
        tensors.update(weights=listed.weights, patterns=patterns)
        if layer.bias is not None:
            tensors["bias"] = layer.bias
    tensors.update(
        counts=listed.counts.int(),
        sources=listed.sources.to(torch.uint16 if len(layer.centre) <= 2**16 else torch.int32),
    )
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    if not all(
        tensor.isfinite().all() for tensor in tensors.values() if tensor.is_floating_point()
    ):
        raise ValueError("this memory has NaN or infinite weights, so it was not saved")
    header["checksum"] = _checksum(tensors)
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, {"hamtorch": json.dumps(header)}))


def load(path: StrPath) -> AssociativeMemory:
    """Read a memory that `save` wrote, onto the CPU. Loading never runs code from the file.

    Raises:
        ValueError: If the file is truncated, damaged, not a memory, or of a newer format.
    """
    header, tensors = _read(Path(path))
    try:
        if header["checksum"] != _checksum(tensors):
            raise ValueError("its checksum is wrong")
        memory = _build(header, tensors)
        memory.settings["fan_in"] = header.get("fan_in_budget")
        return memory
    except (KeyError, TypeError, IndexError, RuntimeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or cannot be loaded: {cause}") from None


def format_version(path: StrPath) -> int:
    """The format version of the memory file at `path`."""
    return _read(Path(path))[0]["version"]


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path.open("rb").close()
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("hamtorch", "{}"))
            version = header.get("version") if isinstance(header, dict) else None
            if not isinstance(version, int) or version < 1:
                raise ValueError(f"{path} is a safetensors file, but not a hamtorch memory")
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has the newer format {version}, and this hamtorch reads up to "
                    f"{FORMAT_VERSION}; upgrade hamtorch"
                )
            # Copies, because the file may be replaced while the memory lives.
            return header, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is truncated, or not a hamtorch memory ({error})") from None


def _build(header: dict[str, Any], tensors: dict[str, Tensor]) -> AssociativeMemory:
    threshold = MultilevelThreshold(tensors["levels"], tensors["thresholds"], **header["threshold"])
    counts, sources, centre = tensors["counts"].long(), tensors["sources"].int(), tensors["centre"]
    size, bits, weights = math.prod(header["shape"]), header.get("bits"), tensors["weights"]
    if bits is not None:
        weights = _unpack_codes(weights, bits, len(sources))
    scale, bias = (
        tensors.get("scale", torch.ones(len(counts))),
        tensors.get("bias", torch.zeros(len(counts))),
    )
    listed = Connections(counts, sources, weights, scale, bias)
    # Building the compact form checks the connections, whichever layer they are for.
    compact = CompactLayer.from_connections(listed, centre, bits)
    if header["layer"] == "compact":
        return AssociativeMemory(compact, threshold, shape=header["shape"])

    kind: Any = _LAYERS[header["layer"]]
    auto = header["layer"] == "hebbian" and header["inputs_each"] < size
    layer = kind(
        size, None if auto else len(counts), dtype=weights.dtype, generator=torch.Generator()
    )
    weight, mask = listed.dense(len(centre))
    state = {"weight": weight, "prior_weight": weight, "mask": mask, "centre": centre}
    layer.load_state_dict(state | ({"bias": bias, "prior_bias": bias} if "bias" in tensors else {}))
    indices = _unpack(tensors["patterns"], _level_bits(threshold.levels), header["count"] * size)
    patterns = threshold.levels[indices].view(-1, size) if len(indices) else None
    return AssociativeMemory(layer, threshold, shape=header["shape"], patterns=patterns)


def _checksum(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return total


def _level_bits(levels: Tensor) -> int:
    return (len(levels) - 1).bit_length()


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    return _pack(codes > 0 if bits == 1 else codes.short() - code_range(bits)[0], bits)


def _unpack_codes(packed: Tensor, bits: int, count: int) -> Tensor:
    low = code_range(bits)[0]
    return (low + (2 if bits == 1 else 1) * _unpack(packed, bits, count)).to(torch.int8)


def _pack(values: Tensor, bits: int) -> Tensor:
    """Non-negative whole numbers as a stream of `bits` bits each, lowest bit first."""
    octets = values.cpu().numpy().astype("<u4").reshape(-1, 1).view(np.uint8)
    stream = np.unpackbits(octets, axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream, bitorder="little"))


def _unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    if len(packed) != -(-count * bits // 8):
        raise ValueError(f"{len(packed)} bytes do not hold {count} values of {bits} bits")
    stream = np.unpackbits(packed.numpy(), count=count * bits, bitorder="little").reshape(
        count, bits
    )
    return torch.from_numpy(np.einsum("vb,b->v", stream, 1 << np.arange(bits)))

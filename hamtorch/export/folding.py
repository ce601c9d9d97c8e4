"""Turns any memory or network into its circuit."""

import torch
from torch import nn

from hamtorch.circuits.circuit import Circuit, UnsupportedFormatError
from hamtorch.circuits.network_folding import network_circuit
from hamtorch.memories.registry import check_code_is_known, kind_of
from hamtorch.models.names import unwrapped
from hamtorch.nn.base import Memory


@torch.no_grad()
def circuit_of(module: nn.Module) -> Circuit:
    """The circuit that computes as `module` does. That of a memory comes from its kind.

    Raises:
        UnsupportedFormatError: If its kind has no circuit. This is a ValueError.
        ValueError: If `module` runs code that no circuit can hold.
    """
    module = unwrapped(module)
    if isinstance(module, Memory):
        return _memory_circuit(module)
    if isinstance(module, nn.Sequential):
        return network_circuit(module)
    raise ValueError(
        "export takes a memory, or an nn.Sequential that starts with a MultilevelThreshold, got "
        f"{type(module).__name__}; other modules go to ONNX by torch.onnx.export"
    )


def _memory_circuit(memory: Memory) -> Circuit:
    to_circuit = kind_of(memory).to_circuit
    if to_circuit is None:
        raise UnsupportedFormatError(
            f"a {type(memory).__name__} has no circuit, so it cannot be exported"
        )
    check_code_is_known(memory, "export")
    return to_circuit(memory)

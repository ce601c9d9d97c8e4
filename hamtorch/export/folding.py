"""Turns any memory into its circuit."""

import torch

from hamtorch.circuits.circuit import Circuit, UnsupportedFormatError
from hamtorch.memories.registry import check_code_is_known, kind_of
from hamtorch.nn.base import Memory


@torch.no_grad()
def circuit_of(memory: Memory) -> Circuit:
    """The circuit that recalls as `memory` does, from its kind.

    Raises:
        UnsupportedFormatError: If its kind has no circuit. This is a ValueError.
        ValueError: If `memory` runs code of the user's own, which no circuit can hold.
    """
    if not isinstance(memory, Memory):
        raise ValueError(
            f"export takes a memory such as store returns, got {type(memory).__name__}; other "
            "modules go to ONNX by torch.onnx.export"
        )
    to_circuit = kind_of(memory).to_circuit
    if to_circuit is None:
        raise UnsupportedFormatError(
            f"a {type(memory).__name__} has no circuit, so it cannot be exported"
        )
    check_code_is_known(memory, "export")
    return to_circuit(memory)

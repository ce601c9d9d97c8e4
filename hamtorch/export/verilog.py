"""A memory or a network as synthesisable Verilog-2005, with a test bench and a note."""

from pathlib import Path
from typing import Any

from torch import nn

from hamtorch.circuits.network import NetworkCircuit
from hamtorch.export.folding import circuit_of
from hamtorch.export.verilog_memory import memory_files
from hamtorch.export.verilog_network import network_files
from hamtorch.export.verilog_text import check_name, check_name_is_free
from hamtorch.export.writing import write_folder
from hamtorch.models.names import unwrapped
from hamtorch.patterns.coercion import Values
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath


def export_verilog(
    memory: nn.Module,
    folder: StrPath,
    *,
    name: str | None = None,
    probes: Values | None = None,
    max_steps: int = 50,
    overwrite: bool = False,
) -> list[Path]:
    """Write a memory or a network as `NAME.v`, with a test bench `NAME_tb.v` and `NAME_readme.md`.

    A memory does one synchronous step on each clock edge, bit for bit as `recall` does. For a
    hidden memory that is the pruned search, `recall(widen=False)`, with no fuller search and no
    metric. The module and its note say so.

    A network is a pipeline. It takes an input on every clock edge, and `LATENCY` edges later gives
    the index of the model's largest output in evaluation mode.

    Args:
        memory: One with few-bit weights, or a hidden memory of two levels. Or a network: an
            `nn.Sequential` of a `MultilevelThreshold`, and then layers of ours with batch
            normalisation and thresholds. Neurons that read over 8 bits need integer weights, and so
            does the last layer.
        folder: Where to write. It is made if need be.
        name: That of the module; by default "memory" or "network".
        probes: The inputs that the test bench checks; by default 200 damaged patterns, or as many
            random inputs of a network.
        max_steps: The most steps that a memory's test bench gives a probe.
        overwrite: Whether to replace files that exist.

    Returns:
        The paths of the three files.

    Shape:
        `probes`: (*, size) or (*, *shape).

    Raises:
        ValueError: If it has no form in Verilog, or a memory's probe has a value that is no level.
        FileExistsError: If a file exists, and `overwrite` is False.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> from torch import nn
        >>> model = nn.Sequential(ham.MultilevelThreshold(), nn.Linear(20, 3))
        >>> model = ham.sparsify(model, fan_in=6, fresh=True, bits=4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     [path.name for path in ham.export_verilog(model, folder)]
        ['network.v', 'network_tb.v', 'network_readme.md']
    """
    max_steps = check_integer("max_steps", max_steps, 1, 2**31 - 1)
    if name is not None:
        check_name(name)
    circuit = circuit_of(memory)
    module: Any = unwrapped(memory)
    if isinstance(circuit, NetworkCircuit):
        name = name or "network"
        texts = network_files(module, circuit, name, probes)
    else:
        name = name or "memory"
        texts = memory_files(module, circuit, name, probes, max_steps)
    check_name_is_free(name, texts[0])
    files = f"{name}.v", f"{name}_tb.v", f"{name}_readme.md"
    return write_folder(folder, dict(zip(files, texts, strict=True)), overwrite)

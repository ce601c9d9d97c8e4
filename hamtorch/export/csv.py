"""A memory or a network as plain tables, for hardware tools."""

from pathlib import Path

from torch import nn

from hamtorch.circuits.circuit import Table
from hamtorch.export.folding import circuit_of
from hamtorch.export.writing import write_folder
from hamtorch.support.files import StrPath

# This many cells at a time become Python numbers, which take several times their text's room.
_BLOCK_CELLS = 2**16


def export_csv(memory: nn.Module, folder: StrPath, *, overwrite: bool = False) -> list[Path]:
    """Write the connections and thresholds of a memory or a network as CSV tables.

    An associative memory gives `connections.csv`, `neurons.csv` and `levels.csv`. A neuron's output
    is levels[number of its thresholds below the sum of weight × input]. Biases and scales are
    folded into the thresholds. For few-bit weights and integer levels, every number is an integer
    and the tables reproduce the memory exactly.

    A network gives those three for each hidden layer, with its normalisation folded in too, and
    tables for its input and its output.

    A hidden memory's tables hold its pruned search, `recall(widen=False)`, with no fuller search
    and no metric, and `notes.txt` says so. `docs/export.md` lists them.

    Args:
        memory: Any but one with a quadratic layer; or a network, as for `export_verilog`.
        folder: Where to write. It is made if need be.
        overwrite: Whether to replace files that exist.

    Returns:
        The paths of the files.

    Raises:
        ValueError: If it has no form in CSV.
        FileExistsError: If a file exists, and `overwrite` is False.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, -1]]).compact(bits=4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     [path.name for path in ham.export_csv(memory, folder)]
        ['connections.csv', 'neurons.csv', 'levels.csv']
    """
    circuit = circuit_of(memory)
    tables = circuit.csv_tables()
    # The probes of a circuit that iterates have the levels of its neurons.
    if circuit.rounds_probes and circuit.levels is not None and not circuit.iterates:
        tables = tables | {"input_levels": {"level": circuit.levels.values}}
    texts = {f"{name}.csv": _table_text(table) for name, table in tables.items()}
    if circuit.chip_note is not None:
        texts["notes.txt"] = f"{circuit.chip_note}\n"
    return write_folder(folder, texts, overwrite)


def _table_text(table: Table) -> str:
    columns = list(table.values())
    # Seventeen digits give back every float64 exactly.
    line = ",".join("%.17g" if column.is_floating_point() else "%d" for column in columns) + "\n"
    block_rows = max(1, _BLOCK_CELLS // len(columns))
    parts = [",".join(table) + "\n"]
    for start in range(0, max(map(len, columns)), block_rows):
        block = [column[start : start + block_rows].tolist() for column in columns]
        parts.append("".join([line % row for row in zip(*block, strict=True)]))
    return "".join(parts)

"""A memory as plain tables, for hardware tools."""

from functools import singledispatch
from pathlib import Path

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, Lookup, Network
from hamtorch.export.folding import circuit_of
from hamtorch.export.writing import write_folder
from hamtorch.nn.base import Memory
from hamtorch.support.files import StrPath

Table = dict[str, Tensor]
_BLOCK_CELLS = 2**16


def export_csv(memory: Memory, folder: StrPath, *, overwrite: bool = False) -> list[Path]:
    """Write `connections.csv`, `neurons.csv` and `levels.csv` into `folder`; return the paths.

    A neuron's output is levels[number of its thresholds below the sum of weight × input]. Biases
    and scales are folded into the thresholds. For few-bit weights and whole levels, every number
    is whole and the tables reproduce the memory exactly. A hidden memory has other tables, which
    `docs/export.md` lists.
    """
    circuit = circuit_of(memory)
    tables = _tables(circuit)
    if circuit.rounds_probes and circuit.levels is not None and not circuit.iterates:
        tables["input_levels"] = {"level": circuit.levels.values}
    texts = {f"{name}.csv": _text(table) for name, table in tables.items()}
    return write_folder(folder, texts, overwrite)


@singledispatch
def _tables(circuit: Circuit) -> dict[str, Table]:
    raise NotImplementedError


@_tables.register
def _network_tables(network: Network) -> dict[str, Table]:
    network.check_linear("CSV")
    links, edges = network.links, network.edges
    if network.bits is not None and network.cuts is not None and network.grain == 1:
        edges = network.cuts
    return {
        "connections": {
            "source": links.sources,
            "target": links.targets(),
            "weight": links.weights,
        },
        "neurons": {
            "neuron": _places(len(edges)),
            **{f"threshold_{place}": column for place, column in enumerate(edges.T)},
        },
        "levels": {"level": network.outputs},
    }


@_tables.register
def _lookup_tables(lookup: Lookup) -> dict[str, Table]:
    coding, readout = lookup.coding, lookup.readout
    usual = readout.mode(0).values
    rule = {"top": coding.top, "cap": coding.cap, "shortlist": lookup.shortlist}
    tables = {
        "connections": _entries(lookup.codes, "code") | {"source": lookup.sources.flatten()},
        "inputs": {
            "input": _places(lookup.size),
            "low": coding.low.expand(lookup.size),
            "gain": coding.gain.expand(lookup.size),
        },
        "rule": {name: torch.tensor([value], device="cpu") for name, value in rule.items()},
        "outputs": {"output": _places(len(usual)), "usual": usual},
    }
    neurons, outputs = (readout != usual).nonzero().T
    tables["readout"] = {"source": neurons, "target": outputs, "value": readout[neurons, outputs]}
    if lookup.shortlist > 1 and not lookup.feeds_back:
        tables["keys"] = _entries(lookup.keys, "value")
    return tables


def _entries(rows: Tensor, name: str) -> Table:
    """Every entry of `rows`, whose row is its target and whose column is its source."""
    places, width = _places(rows.numel()), rows.shape[1]
    return {"source": places % width, "target": places // width, name: rows.flatten()}


def _places(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _text(table: Table) -> str:
    columns = list(table.values())
    line = ",".join("%.17g" if each.is_floating_point() else "%d" for each in columns) + "\n"
    parts = [",".join(table) + "\n"]
    blocks = (each.split(max(1, _BLOCK_CELLS // len(columns))) for each in columns)
    for block in zip(*blocks, strict=True):
        rows = zip(*(each.tolist() for each in block), strict=True)
        parts.append("".join([line % row for row in rows]))
    return "".join(parts)

"""What 10 and 50 digits cost in Yosys, for both kinds of memory and for a Hamming lookup."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import report, start, timed
from hamtorch.maths.matching import Coding
from hamtorch.patterns.levels import Levels
from hamtorch.support.seeds import seeded

NOISE, PROBES = 0.1, 2000
# The fan-in of a hidden neuron, and the connections at each width of weight, for each count.
HIDDEN_FAN_INS = {10: 12, 50: 16}
BUDGETS = {10: {1: 2500, 4: 4000}, 50: {1: 8000, 4: 6000}}


class Cost(NamedTuple):
    """Six-input lookup tables, flip-flops, and the most tables on a path between them."""

    tables: int
    flip_flops: int
    depth: int


def simulate(module: Path, bench: Path) -> None:
    """Raise unless `module` passes its `bench` in Icarus Verilog."""
    program = module.with_suffix(".vvp")
    subprocess.run(["iverilog", "-g2005", "-o", program, module, bench], check=True)
    subprocess.run(["vvp", program], check=True)


def synthesise(module: Path) -> Cost:
    """The cost of the Verilog in `module` after Yosys's generic flow."""
    script = f"synth -top {module.stem} -lut 6"
    script += "; tee -o cells.json stat -json; tee -o path.txt ltp -noff"
    subprocess.run(["yosys", "-q", "-p", script, module.name], cwd=module.parent, check=True)
    counts = json.loads(module.with_name("cells.json").read_text())["design"]["num_cells_by_type"]
    tables = counts.pop("$lut")
    if others := [cell for cell in counts if "DFF" not in cell]:
        raise RuntimeError(f"cells that are neither tables nor flip-flops: {others}")
    (depth,) = re.findall(r"length=(\d+)", module.with_name("path.txt").read_text())
    return Cost(tables, sum(counts.values()), int(depth))


def hamming_lookup(digits: Tensor, positions: Tensor, coding: Coding) -> ham.Memory:
    """Every pattern is compared with the probe at all of the same `positions`."""
    sources = positions.expand(len(digits), -1).contiguous()
    return ham.HiddenMemory.from_sources(digits, sources, coding, levels=Levels.of(digits))


def designs(digits: Tensor) -> Iterator[tuple[str, ham.Memory]]:
    """Each design for these `digits`, by name."""
    hidden = ham.store(digits, HIDDEN_FAN_INS[len(digits)], NOISE, hidden=True)
    yield f"Hidden, fan-in {hidden.fan_in}", hidden
    for bits, connections in BUDGETS[len(digits)].items():
        memory = ham.store(digits, noise=NOISE, connections=connections, bits=bits)
        yield f"Recurrent, {bits}-bit", memory
    rows = digits.flatten(1)
    varying = (rows != rows[0]).any(0).nonzero()[:, 0]
    yield "Hamming lookup, varying pixels", hamming_lookup(digits, varying, hidden.coding)
    yield "Hamming lookup, all pixels", hamming_lookup(digits, torch.arange(784), hidden.coding)


def row_of(name: str, memory: ham.Memory, digits: Tensor, folder: Path) -> list[object]:
    """Measure the recall of the circuit of `memory`, pass its test bench, and synthesise it."""
    clean = digits.repeat(PROBES // len(digits), 1, 1)
    probes = ham.corrupt(clean, round(NOISE * memory.size), generator=seeded(1, "probes"))
    state, steps, _ = memory.recall(probes, widen=False)
    right = (state == clean).flatten(1).all(1)
    module, bench, _ = ham.export_verilog(memory, folder)
    simulate(module, bench)
    cost, seconds = timed(lambda: synthesise(module))
    print(f"{len(digits)} digits, {name}: {cost} in {seconds:.0f} s", flush=True)
    measured = [f"{right.double().mean():.2%}", f"{steps[right].double().mean():.1f}"]
    return [len(digits), name, *measured, *(f"{each:,}" for each in (memory.connections, *cost))]


def main() -> None:
    folder, quick = start("synthesis", __doc__)
    if not (shutil.which("yosys") and shutil.which("iverilog")):
        raise SystemExit("this experiment needs Yosys and Icarus Verilog (yosys, iverilog)")
    rows = []
    for count in (10,) if quick else (10, 50):
        digits = data.digits(count, 0)
        for place, (name, memory) in enumerate(designs(digits)):
            rows.append(row_of(name, memory, digits, folder / f"{count}-digits-{place}"))
    header = ["Digits", "Design", "Recall", "Clock edges", "Connections"]
    report(folder / "synthesis.md", [*header, "Lookup tables", "Flip-flops", "Depth"], rows)


if __name__ == "__main__":
    main()

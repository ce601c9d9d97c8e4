"""A memory as synthesisable Verilog-2005, with a test bench and a note."""

import textwrap
from pathlib import Path

from torch import Tensor

from hamtorch.circuits.counters import index_bits
from hamtorch.export.folding import circuit_of
from hamtorch.export.verilog_bench import bench_text
from hamtorch.export.writing import write_folder
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath

_MODULE = """\
// An associative memory, written by hamtorch. See memory_readme.md.
// Position i holds the index of its level,
// in probe[i*{bits} +: {bits}] and state[i*{output_bits} +: {output_bits}].
module memory(
  input clk,
  input load,
  input [{probe_top}:0] probe,
  output [{state_top}:0] state,
  output done
);
  reg [{probe_top}:0] now;
  wire [{state_top}:0] next;

{control}

{logic}
endmodule
"""

_LOOP = """\
  // A rising edge with `load` high takes the probe. Each later edge is one synchronous step.
  always @(posedge clk) now <= load ? probe : next;
  assign state = now;
  assign done = next == now;"""

_ONE_STEP = """\
  // A rising edge with `load` high takes the probe. The next edge replaces it with its pattern.
  reg answered;
  always @(posedge clk) begin
    if (load) now <= probe;
    else if (!answered) now <= next;
    answered <= !load;
  end
  assign state = now;
  assign done = answered || next == now;"""

_KEY_TO_VALUE = """\
  // A rising edge with `load` high takes the key. The next edge gives its value.
  reg answered;
  reg [{state_top}:0] value;
  always @(posedge clk) begin
    if (load) now <= probe;
    value <= next;
    answered <= !load;
  end
  assign state = value;
  assign done = answered;"""

_NOTE = """\
# An associative memory in Verilog

`memory.v` is the memory, in synthesisable Verilog-2005. `memory_tb.v` holds probes and what
hamtorch recalls from them, and checks the memory against those.

## Run it

With Icarus Verilog, in this folder:

    iverilog -g2005 -o memory.vvp memory.v memory_tb.v
    vvp memory.vvp

It prints PASS, or each probe that differs and then FAIL. To count lookup tables with Yosys:

    yosys -p "synth -top memory -lut 6" memory.v

## Drive it

1. Put the probe on `probe`, with `load` high, and give `clk` a rising edge. There is no reset.
2. Set `load` low. {stepping}

Positions are numbered row by row, from 0. Each holds the index of its level, counted from 0.

| Port | Shape | Position i | Levels |
| --- | --- | --- | --- |
| `probe` | {shape} | `probe[i*{bits} +: {bits}]` | {levels} |
| `state` | {output_shape} | `state[i*{output_bits} +: {output_bits}]` | {output_levels} |
"""

_LOOP_NOTE = """Each rising edge is then one step, and `done` is high at a fixed point.
   A probe can also end in a cycle, where `done` stays low, so limit the steps."""
_ONE_STEP_NOTE = "After one more rising edge, `state` is the answer and `done` is high."


def export_verilog(
    memory: Memory,
    folder: StrPath,
    *,
    probes: Values | None = None,
    max_steps: int = 50,
    overwrite: bool = False,
) -> list[Path]:
    """Write a memory as `memory.v`, with its test bench `memory_tb.v` and `memory_readme.md`.

    The module does one synchronous step on each clock edge, bit for bit as `recall` does. For a
    hidden memory that is the pruned search, `recall(widen=False)`, with no fuller search and no
    metric. The module and its note say so.

    Args:
        memory: One with few-bit weights, or a hidden memory of two levels.
        folder: Where to write. It is made if need be.
        probes: What the test bench checks; by default 200 damaged patterns.
        max_steps: The most steps that the test bench gives a probe.
        overwrite: Whether to replace files that exist.

    Returns:
        The paths of the three files.

    Shape:
        `probes`: (*, size) or (*, *shape).

    Raises:
        ValueError: If the memory has no form in Verilog, or a probe has a value that is no level.
        FileExistsError: If a file exists, and `overwrite` is False.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, -1]]).compact(bits=4)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     [path.name for path in ham.export_verilog(memory, folder, probes=[[1, 1, 1]])]
        ['memory.v', 'memory_tb.v', 'memory_readme.md']
    """
    max_steps = check_integer("max_steps", max_steps, 1, 2**31 - 1)
    circuit = circuit_of(memory)
    logic = "\n".join(circuit.verilog_step())
    levels = circuit.levels
    if levels is None:
        raise ValueError("Verilog's ports carry indices of levels, and this memory has no levels")

    bits = index_bits(len(levels))
    output_bits = index_bits(len(circuit.output_levels))
    widths = {
        "bits": bits,
        "output_bits": output_bits,
        "probe_top": circuit.size * bits - 1,
        "state_top": circuit.output_size * output_bits - 1,
    }
    if circuit.iterates:
        control = _LOOP
    elif circuit.feeds_back:
        control = _ONE_STEP
    else:
        control = _KEY_TO_VALUE
    note = _NOTE.format(
        **widths,
        stepping=_LOOP_NOTE if circuit.iterates else _ONE_STEP_NOTE,
        shape=circuit.shape,
        output_shape=circuit.output_shape,
        levels=_format_levels(levels.values),
        output_levels=_format_levels(circuit.output_levels),
    )
    module = _MODULE.format(**widths, control=control.format(**widths), logic=logic)
    if circuit.chip_note is not None:
        comment = textwrap.fill(circuit.chip_note, initial_indent="// ", subsequent_indent="// ")
        module = f"{comment}\n{module}"
        note += f"\n## What it holds\n\n{circuit.chip_note}\n"
    texts = {
        "memory.v": module,
        "memory_tb.v": bench_text(memory, circuit, levels, probes, max_steps),
        "memory_readme.md": note,
    }
    return write_folder(folder, texts, overwrite)


def _format_levels(levels: Tensor) -> str:
    return ", ".join(str(level).removesuffix(".0") for level in levels.tolist())

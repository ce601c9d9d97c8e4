"""A memory as synthesisable Verilog-2005, with a test bench and a note."""

from pathlib import Path

from torch import Tensor

from hamtorch.circuits.circuit import Circuit
from hamtorch.circuits.counters import index_bits
from hamtorch.circuits.verilog_logic import step_logic
from hamtorch.export.folding import circuit_of
from hamtorch.export.verilog_bench import bench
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
    """Write `memory.v`, its test bench `memory_tb.v` and `memory_readme.md`; return the paths.

    The module does one synchronous step on each clock edge, bit for bit as `recall` does.

    Args:
        memory: One with few-bit weights, or a hidden memory of two levels.
        folder: Where to write. It is made if need be.
        probes: What the test bench checks, (*, *shape); by default 200 damaged patterns.
        max_steps: The most steps that the test bench gives a probe.
        overwrite: Whether to replace files that exist.
    """
    max_steps, circuit = check_integer("max_steps", max_steps, 1, 2**31 - 1), circuit_of(memory)
    module, levels = module_text(circuit), circuit.levels
    assert levels is not None
    note = _NOTE.format(
        **_sizes(circuit),
        stepping=_LOOP_NOTE if circuit.iterates else _ONE_STEP_NOTE,
        shape=circuit.shape,
        output_shape=circuit.output_shape,
        levels=_listed(levels.values),
        output_levels=_listed(circuit.output_levels),
    )
    texts = {
        "memory.v": module,
        "memory_tb.v": bench(memory, circuit, levels, probes, max_steps),
        "memory_readme.md": note,
    }
    return write_folder(folder, texts, overwrite)


def module_text(circuit: Circuit) -> str:
    """The module `memory`."""
    logic, sizes = "\n".join(step_logic(circuit)), _sizes(circuit)
    control = _LOOP if circuit.iterates else _ONE_STEP if circuit.feeds_back else _KEY_TO_VALUE
    return _MODULE.format(**sizes, control=control.format(**sizes), logic=logic)


def _sizes(circuit: Circuit) -> dict[str, int]:
    assert circuit.levels is not None
    bits, output_bits = index_bits(len(circuit.levels)), index_bits(len(circuit.output_levels))
    return {
        "bits": bits,
        "output_bits": output_bits,
        "probe_top": circuit.size * bits - 1,
        "state_top": circuit.output_size * output_bits - 1,
    }


def _listed(levels: Tensor) -> str:
    return ", ".join(str(level).removesuffix(".0") for level in levels.tolist())

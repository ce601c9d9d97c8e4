"""A memory's Verilog files: the module, its test bench and a note."""

import textwrap

from hamtorch.circuits.circuit import Circuit
from hamtorch.circuits.counters import index_bits
from hamtorch.circuits.verilog_logic import read_as_now
from hamtorch.export.verilog_bench import bench_text
from hamtorch.export.verilog_text import HOW_TO_RUN, listed
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values

_MODULE = """\
// An associative memory, written by hamtorch. See {name}_readme.md.
// Position i holds the index of its level,
// in probe[i*{bits} +: {bits}] and state[i*{output_bits} +: {output_bits}].
module {name}(
  input clk,
  input load,
  input [{probe_top}:0] probe,
  output [{state_top}:0] state,
  output done
);
  reg [{probe_top}:0] held;
{now}
  wire [{state_top}:0] next;

{control}

{logic}
endmodule
"""

_LOOP = """\
  // A rising edge with `load` high takes the probe. Each later edge is one synchronous step.
  always @(posedge clk) held <= load ? probe : next;
  assign state = now;
  assign done = next == now;"""

_ONE_STEP = """\
  // A rising edge with `load` high takes the probe. The next edge replaces it with its pattern.
  reg answered;
  always @(posedge clk) begin
    if (load) held <= probe;
    else if (!answered) held <= next;
    answered <= !load;
  end
  assign state = now;
  assign done = answered || next == now;"""

_KEY_TO_VALUE = """\
  // A rising edge with `load` high takes the key. The next edge gives its value.
  reg answered;
  reg [{state_top}:0] value;
  always @(posedge clk) begin
    if (load) held <= probe;
    value <= next;
    answered <= !load;
  end
  assign state = value;
  assign done = answered;"""

_NOTE = """\
# An associative memory in Verilog

`{name}.v` is the memory, in synthesisable Verilog-2005. `{name}_tb.v` holds probes and what
hamtorch recalls from them, and checks the memory against those.

{how_to_run}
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


def memory_files(
    memory: Memory, circuit: Circuit, name: str, probes: Values | None, max_steps: int
) -> tuple[str, str, str]:
    """The module, the test bench and the note."""
    logic = "\n".join(circuit.verilog_step())
    levels = circuit.levels
    if levels is None:
        raise ValueError("Verilog's ports carry indices of levels, and this memory has no levels")

    bits = index_bits(len(levels))
    output_bits = index_bits(len(circuit.output_levels))
    fields = {
        "name": name,
        "now": "\n".join(read_as_now("held", circuit.size * bits)),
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
        **fields,
        how_to_run=HOW_TO_RUN.format(name=name),
        stepping=_LOOP_NOTE if circuit.iterates else _ONE_STEP_NOTE,
        shape=circuit.shape,
        output_shape=circuit.output_shape,
        levels=listed(levels.values),
        output_levels=listed(circuit.output_levels),
    )
    module = _MODULE.format(**fields, control=control.format(**fields), logic=logic)
    if circuit.chip_note is not None:
        comment = textwrap.fill(circuit.chip_note, initial_indent="// ", subsequent_indent="// ")
        module = f"{comment}\n{module}"
        note += f"\n## What it holds\n\n{circuit.chip_note}\n"
    return module, bench_text(memory, circuit, name, levels, probes, max_steps), note

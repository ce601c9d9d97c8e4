"""The test bench, which holds probes and what the memory in Python makes of them."""

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit
from hamtorch.circuits.counters import index_bits
from hamtorch.circuits.verilog_logic import level_indices, literal, wrapped
from hamtorch.nn.base import Memory
from hamtorch.nn.probes import flatten
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.support.seeds import seeded

_PROBES = 200
_MOST_DAMAGE = 0.4

_BENCH = """\
// Checks memory.v against recall in Python: the last state, the steps to it, and `done`.
module memory_tb;
  localparam MAX_STEPS = {max_steps};

  reg clk = 0, load = 0;
  reg [{probe_top}:0] probe = 0;
  wire [{state_top}:0] state;
  wire done;
  integer probes = 0, failures = 0, steps;

  memory dut(.clk(clk), .load(load), .probe(probe), .state(state), .done(done));

  task tick;
    begin
      #1 clk = 1;
      #1 clk = 0;
    end
  endtask

  task check(input [{probe_top}:0] given, input [{state_top}:0] last,
      input integer taken, input converged);
    begin
      probe = given;
      load = 1;
      tick;
      // From here on, the probe must not matter.
      load = 0;
      probe = ~given;
      for (steps = 0; steps < MAX_STEPS && done !== 1'b1; steps = steps + 1) tick;
      // A state that is done must stay.
      if (done) tick;
      if (state !== last || steps != taken || done !== converged) begin
        failures = failures + 1;
        $display("probe %0d: got %h after %0d steps, done %b", probes, state, steps, done);
        $display("    expected %h after %0d steps, done %b", last, taken, converged);
      end
      probes = probes + 1;
    end
  endtask

  initial begin
{checks}
    if (failures == 0) $display("PASS: all %0d probes match", probes);
    else $display("FAIL: %0d of %0d probes differ", failures, probes);
`ifdef __ICARUS__
    // Verilog-2005 itself has no way to set the exit status.
    if (failures != 0) $fatal;
`endif
    $finish;
  end
endmodule
"""


@torch.no_grad()
def bench(
    memory: Memory, circuit: Circuit, levels: Levels, probes: Values | None, max_steps: int
) -> str:
    """The text of a bench that checks `probes`, or 200 of its own."""
    given = _damaged(memory, circuit, levels) if probes is None else _given(probes, circuit, levels)
    rows = levels.values[given].to(memory.patterns.device)
    if circuit.feeds_back:
        states, steps, converged = memory.recall(rows, max_steps)
    else:
        # A rectangular memory without targets has no `recall`.
        states = memory(rows) if memory.targets is None else memory.recall(rows).state
        steps = converged = torch.ones(len(rows), dtype=torch.long, device="cpu")
    outputs = circuit.output_levels
    ends = level_indices(states.reshape(len(rows), -1), outputs)
    bits, output_bits = index_bits(len(levels)), index_bits(len(outputs))
    checks = (
        wrapped(
            f"check({literal(probe, bits)}, {literal(end, output_bits)}, {taken}, {done:d});", 2
        )
        for probe, end, taken, done in zip(
            given, ends, steps.tolist(), converged.tolist(), strict=True
        )
    )
    return _BENCH.format(
        max_steps=max_steps,
        probe_top=circuit.size * bits - 1,
        state_top=circuit.output_size * output_bits - 1,
        checks="\n".join(checks),
    )


def _given(probes: Values, circuit: Circuit, levels: Levels) -> Tensor:
    """The level indices of `probes`, (rows, size)."""
    rows = flatten(as_tensor(probes, "probes").cpu(), circuit.shape, "probes").reshape(
        -1, circuit.size
    )
    if len(rows) == 0:
        raise ValueError("probes must hold at least one probe, or the test bench checks nothing")
    return levels.indices(levels.nearest(rows) if circuit.rounds_probes else rows, "probes")


def _damaged(memory: Memory, circuit: Circuit, levels: Levels) -> Tensor:
    """The level indices of patterns with ever more damage, so that some end in ties and cycles."""
    generator, shape = seeded(0, "test bench"), (_PROBES, circuit.size)
    noise, starts, turns = (
        torch.randint(top, shape, generator=generator, device="cpu")
        for top in (len(levels) - 1, len(levels), 2**30)
    )
    if len(patterns := memory.pattern_rows().cpu() if len(memory.patterns) else starts[:0]):
        picks = torch.randperm(max(_PROBES, len(patterns)), generator=generator, device="cpu")
        starts = levels.indices(patterns[picks[:_PROBES] % len(patterns)], "patterns")
    elif circuit.iterates:
        # A compact memory's file has no patterns, but random starts lead to many of them.
        ends = memory.recall(levels.values[starts].to(memory.patterns.device)).state
        starts = levels.indices(ends.cpu(), "states")
    shares = torch.linspace(0, _MOST_DAMAGE, _PROBES, device="cpu")[:, None]
    return torch.where(turns < shares * 2**30, (starts + 1 + noise) % len(levels), starts)

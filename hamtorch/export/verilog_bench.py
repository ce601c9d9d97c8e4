"""A memory's test bench, which holds probes and what the memory in Python makes of them."""

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit
from hamtorch.circuits.counters import index_bits
from hamtorch.circuits.verilog_logic import level_indices, literal, wrapped
from hamtorch.export.verilog_text import BENCH_PROBES, VERDICT
from hamtorch.nn.base import Memory, widen_option
from hamtorch.nn.probes import flatten
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.support.seeds import seeded

# The default probes have up to this share changed: near enough to a half that some end in ties and
# cycles, which is where a circuit could differ from Python.
_MAX_DAMAGE = 0.4
# Which positions change is drawn as integers below this.
_DRAW_RANGE = 2**30

_BENCH = """\
// Checks {name}.v against recall in Python: the last state, the steps to it, and `done`.
module {name}_tb;
  localparam MAX_STEPS = {max_steps};

  reg clk = 0, load = 0;
  reg [{probe_top}:0] probe = 0;
  wire [{state_top}:0] state;
  wire done;
  integer probes = 0, failures = 0, steps;

  {name} dut(.clk(clk), .load(load), .probe(probe), .state(state), .done(done));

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
{verdict}
  end
endmodule
"""


@torch.no_grad()
def bench_text(
    memory: Memory,
    circuit: Circuit,
    name: str,
    levels: Levels,
    probes: Values | None,
    max_steps: int,
) -> str:
    """A test bench that checks `probes`, or 200 of its own."""
    if probes is None:
        probe_indices = _default_probes(memory, circuit, levels)
    else:
        probe_indices = _probe_indices(probes, circuit, levels)
    rows = levels.values[probe_indices].to(memory.patterns.device)
    options = widen_option(memory, False)
    if circuit.feeds_back:
        states, steps, converged = memory.recall(rows, max_steps, **options)
    else:
        # A rectangular memory without targets has no `recall`.
        states = memory(rows) if memory.targets is None else memory.recall(rows, **options).state
        steps = torch.ones(len(rows), dtype=torch.long, device="cpu")
        converged = steps.bool()
    output_levels = circuit.output_levels
    state_indices = level_indices(states.reshape(len(rows), -1), output_levels)

    bits = index_bits(len(levels))
    output_bits = index_bits(len(output_levels))
    checks = []
    results = zip(probe_indices, state_indices, steps.tolist(), converged.tolist(), strict=True)
    for probe, state, step_count, done in results:
        arguments = f"{literal(probe, bits)}, {literal(state, output_bits)}, {step_count}, {done:d}"
        checks.append(wrapped(f"check({arguments});", 2))
    return _BENCH.format(
        name=name,
        verdict=VERDICT,
        max_steps=max_steps,
        probe_top=circuit.size * bits - 1,
        state_top=circuit.output_size * output_bits - 1,
        checks="\n".join(checks),
    )


def _probe_indices(probes: Values, circuit: Circuit, levels: Levels) -> Tensor:
    """The level indices of `probes`, (rows, size)."""
    flat = flatten(as_tensor(probes, "probes").cpu(), circuit.shape, "probes")
    rows = flat.reshape(-1, circuit.size)
    if len(rows) == 0:
        raise ValueError("probes must hold at least one probe, or the test bench checks nothing")
    return levels.indices(levels.nearest(rows) if circuit.rounds_probes else rows, "probes")


def _default_probes(memory: Memory, circuit: Circuit, levels: Levels) -> Tensor:
    """The level indices (200, size) of patterns with ever more damage."""
    generator = seeded(0, "test bench")
    shape = (BENCH_PROBES, circuit.size)
    # Moving on by 1 to len(levels) - 1 levels gives any level but the present one.
    shifts = 1 + torch.randint(len(levels) - 1, shape, generator=generator, device="cpu")
    clean = torch.randint(len(levels), shape, generator=generator, device="cpu")
    draws = torch.randint(_DRAW_RANGE, shape, generator=generator, device="cpu")
    if len(memory.patterns):
        patterns = memory.pattern_rows().cpu()
        order = torch.randperm(max(BENCH_PROBES, len(patterns)), generator=generator, device="cpu")
        clean = levels.indices(patterns[order[:BENCH_PROBES] % len(patterns)], "patterns")
    elif circuit.iterates:
        # A compact memory's file has no patterns, but random starts lead to many of them.
        ends = memory.recall(levels.values[clean].to(memory.patterns.device)).state
        clean = levels.indices(ends.cpu(), "states")
    shares = torch.linspace(0, _MAX_DAMAGE, BENCH_PROBES, device="cpu")[:, None]
    return torch.where(draws < shares * _DRAW_RANGE, (clean + shifts) % len(levels), clean)

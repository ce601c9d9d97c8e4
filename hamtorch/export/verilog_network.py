"""A network's Verilog files: the pipeline, its test bench and a note."""

import torch
from torch import Tensor, nn

from hamtorch.circuits.counters import index_bits
from hamtorch.circuits.network import NetworkCircuit
from hamtorch.circuits.network_folding import input_sample
from hamtorch.circuits.sequential import blocks_of
from hamtorch.circuits.verilog_logic import literal, wrapped
from hamtorch.export.verilog_text import BENCH_PROBES, HOW_TO_RUN, VERDICT, listed
from hamtorch.models.passes import evaluating
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.support.seeds import seeded

_MODULE = """\
// A classifier, written by hamtorch. See {name}_readme.md.
// Input i holds the index of its level, in x[i*{bits} +: {bits}].
module {name}(input clk, input [{input_top}:0] x, output [{label_top}:0] label);
  // The rising edges from an input to its label. Each edge takes a new input.
  localparam LATENCY = {latency};
  wire unused_latency = LATENCY > 0;

{logic}
endmodule
"""

_BENCH = """\
// Checks {name}.v against the model's labels in Python, with a new input on every edge.
module {name}_tb;
  localparam LATENCY = {latency}, PROBES = {count};

  reg clk = 0;
  reg [{input_top}:0] x, inputs [0:PROBES-1];
  reg [{label_top}:0] labels [0:PROBES-1];
  wire [{label_top}:0] label;
  integer probes = 0, failures = 0, edges;

  {name} dut(.clk(clk), .x(x), .label(label));

  initial begin
{examples}
    for (edges = 1; probes < PROBES; edges = edges + 1) begin
      x = inputs[(edges - 1) % PROBES];
      #1 clk = 1;
      #1 clk = 0;
      if (edges >= LATENCY) begin
        if (label !== labels[probes]) begin
          failures = failures + 1;
          $display("probe %0d: got %0d, expected %0d", probes, label, labels[probes]);
        end
        probes = probes + 1;
      end
    end
{verdict}
  end
endmodule
"""

_NOTE = """\
# A classifier in Verilog

`{name}.v` is the network, in synthesisable Verilog-2005. `{name}_tb.v` holds inputs and the
labels that the model gives them in Python, and checks the network against those.

{how_to_run}
## Drive it

Every rising edge of `clk` takes the input on `x`. After `LATENCY` = {latency} edges, that one
included, `label` is the index of the largest of the {classes} outputs, and the lowest if some tie.
There is no reset.

Input i of the {size}, counted from 0, goes in `x[i*{bits} +: {bits}]`. It holds the number of
these thresholds that lie below its value: {thresholds}.
"""


def network_files(
    model: nn.Sequential, circuit: NetworkCircuit, name: str, probes: Values | None
) -> tuple[str, str, str]:
    """The module, the test bench and the note."""
    bits, label_bits = index_bits(len(circuit.input)), index_bits(circuit.output_size)
    fields = {
        "name": name,
        "bits": bits,
        "input_top": circuit.size * bits - 1,
        "label_top": label_bits - 1,
        "latency": circuit.latency,
    }
    module = _MODULE.format(**fields, logic="\n".join(circuit.verilog_pipeline()))
    rows = _default_rows(circuit) if probes is None else _checked_rows(probes, circuit.size)
    indices, labels = _examples(model, rows)
    examples = []
    for number, (row, label) in enumerate(zip(indices, labels.tolist(), strict=True)):
        examples.append(wrapped(f"inputs[{number}] = {literal(row, bits)};", 2))
        examples.append(f"    labels[{number}] = {label};")
    bench = _BENCH.format(**fields, count=len(rows), examples="\n".join(examples), verdict=VERDICT)
    note = _NOTE.format(
        **fields,
        how_to_run=HOW_TO_RUN.format(name=name),
        classes=circuit.output_size,
        size=circuit.size,
        thresholds=listed(circuit.input.thresholds),
    )
    return module, bench, note


@torch.no_grad()
def _examples(model: nn.Sequential, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The level indices of the inputs `rows`, and the labels that `model` gives them."""
    threshold, blocks = blocks_of(model)
    rows = rows.to(input_sample(blocks))
    with evaluating(model, rows.device):
        indices = threshold.stairs.indices(threshold(rows), "probes")
        return indices.cpu(), model(rows).argmax(1)


def _checked_rows(probes: Values, size: int) -> Tensor:
    values = as_tensor(probes, "probes")
    if values.numel() == 0:
        raise ValueError("probes must hold at least one probe, or the test bench checks nothing")
    if size not in (values.shape[start:].numel() for start in range(values.ndim)):
        raise ValueError(f"probes must have {size:,} values each, got shape {tuple(values.shape)}")
    if values.isnan().any():
        raise ValueError("probes hold NaN, which has no level")
    return values.reshape(-1, size)


def _default_rows(circuit: NetworkCircuit) -> Tensor:
    """Random inputs, from all at the lowest level to all at the highest."""
    generator, steps = seeded(0, "test bench"), len(circuit.input) - 1
    shares = torch.linspace(0, 1, BENCH_PROBES, device="cpu")[:, None].expand(-1, circuit.size)
    indices = torch.binomial(torch.full_like(shares, steps), shares, generator).long()
    thresholds = circuit.input.thresholds
    infinity = thresholds.new_full((1,), torch.inf)
    inside = (torch.cat([-infinity, thresholds]) + torch.cat([thresholds, infinity])) / 2
    return inside[indices]

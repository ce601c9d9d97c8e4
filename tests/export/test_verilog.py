import re

import pytest
import torch

import hamtorch as ham
from hamtorch.sparse.connections import Connections

# Unlike the exported bench, this one knows no answers. It prints every state for Python to judge.
WATCHER = """
module watcher;
  reg clk = 0, load;
  reg [{inputs}-1:0] probe, probes [0:199];
  wire [{outputs}-1:0] state;
  wire done;
  integer each;
  memory dut(clk, load, probe, state, done);
  initial begin
    $readmemb("probes.txt", probes);
    for (each = 0; each < 200; each = each + 1) begin
      probe = probes[each];
      load = 1;
      repeat ({steps} + 1) begin
        #1 clk = 1;
        #1 clk = 0;
        load = 0;
        probe = 0;
        $display("%b %b", state, done);
      end
    end
  end
endmodule
"""
STEPS = 7
LOOPS = ["1 bit", "2 bits", "4 bits", "6 bits", "8 bits"]
LOOPS += ["4 levels", "4 even levels", "3 levels", "thirds"]
HIDDEN = ["hidden", "one hidden", "retrained"]


def as_bits(states, levels):
    levels = levels.tolist()
    width = max(1, (len(levels) - 1).bit_length())
    rows = states.reshape(len(states), -1).tolist()
    return ["".join(f"{levels.index(value):0{width}b}" for value in row[::-1]) for row in rows]


def watch(icarus, folder, memory, probes, outputs):
    """For each step from 0, every probe's state and `done`."""
    ham.export_verilog(memory, folder)
    lines = as_bits(probes, memory.levels.values)
    (folder / "probes.txt").write_text("\n".join(lines))
    (folder / "watcher.v").write_text(
        WATCHER.format(inputs=len(lines[0]), outputs=outputs, steps=STEPS)
    )
    seen = [line.split() for line in icarus(folder, "watcher.v").stdout.splitlines()]
    return [
        list(map(list, zip(*seen[step :: STEPS + 1], strict=True))) for step in range(STEPS + 1)
    ]


@pytest.mark.parametrize("memory", [*LOOPS, "wide sums", "pictures", *HIDDEN], indirect=True)
def test_icarus_matches_recall_at_every_step(memory, probes_for, icarus, tmp_path):
    probes, levels = probes_for(memory), memory.levels.values
    start = as_bits(probes, levels)
    seen = watch(icarus, tmp_path, memory, probes, len(start[0]))
    step_counts = memory.recall(probes, widen=False).steps
    assert seen[0] == [start, [f"{steps == 0:d}" for steps in step_counts]]
    for step in range(1, STEPS + 1):
        state, _, converged = memory.recall(probes, step, widen=False)
        assert seen[step] == [as_bits(state, levels), [f"{done:d}" for done in converged.tolist()]]


@pytest.mark.parametrize("memory", LOOPS, indirect=True)
def test_those_probes_meet_ties_and_cycles(memory, probes_for):
    probes = probes_for(memory)
    fields = memory.layer(probes.double())
    assert (fields[..., None] == memory.threshold.thresholds).any()
    assert not memory.recall(probes).converged.all()


@pytest.mark.parametrize("memory", ["hidden"], indirect=True)
def test_the_hidden_probes_meet_ties(memory, probes_for):
    wrong = ((probes_for(memory).flatten(1) > 0)[:, memory.sources] != memory.codes).sum(-1)
    best = wrong.sort().values
    assert (best[:, 0] == best[:, 1]).sum() > 20


@pytest.mark.parametrize("memory", ["keys", "labels", "hidden pairs"], indirect=True)
def test_a_key_gives_its_value_after_one_edge(memory, probes_for, icarus, tmp_path):
    probes = probes_for(memory)
    values = as_bits(memory.recall(probes, widen=False).state, memory.targets.unique())
    seen = watch(icarus, tmp_path, memory, probes, len(values[0]))
    assert seen[0][1] == ["0"] * 200
    assert seen[1:] == [[values, ["1"] * 200]] * STEPS


@pytest.mark.parametrize(
    "memory",
    [
        "4 levels",
        "rounding",
        "rectangular",
        "keys",
        "labels",
        "1 bit",
        "6 bits",
        "wide sums",
        *HIDDEN,
    ],
    indirect=True,
)
def test_the_bench_and_the_lint_pass(memory, icarus, verilator, tmp_path):
    ham.export_verilog(memory, tmp_path)
    assert verilator(tmp_path) == (0, "")
    result = icarus(tmp_path)
    assert (result.returncode, result.stdout) == (0, "PASS: all 200 probes match\n")


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [("6 bits", " > ", " >= "), ("hidden", " < ", " <= "), ("1 bit", "next == now", "1'b0")],
)
def test_the_bench_fails_a_chip_that_breaks_ties_or_done(
    name, right, wrong, named, icarus, tmp_path
):
    module, *_ = ham.export_verilog(named(name), tmp_path)
    module.write_text(module.read_text().replace(right, wrong))
    result = icarus(tmp_path)
    assert result.returncode != 0
    assert re.search(r"FAIL: \d+ of 200 probes differ", result.stdout)


def test_the_bench_takes_a_users_probes_however_long(random_network, icarus, tmp_path):
    memory = random_network(4, (0, 1, 2), size=300, fan_in=2)
    ham.export_verilog(memory, tmp_path, probes=torch.eye(3, 300), max_steps=3)
    assert icarus(tmp_path).stdout == "PASS: all 3 probes match\n"
    with pytest.raises(ValueError, match="probes must hold only the levels"):
        ham.export_verilog(memory, tmp_path / "other", probes=torch.full((300,), 0.5))
    assert not (tmp_path / "other").exists()


def test_a_neuron_worked_by_hand(tmp_path):
    # 3a - 2b + 1 > 0 on ±1 is 3x + 2(1 - y) > 2 on bits, and a = b = -1 is a tie.
    weight = torch.tensor([[0, 3, -2], [0, 0, 0], [1, 0, 0]])
    links = Connections.from_rows(weight, weight != 0, torch.tensor([1.0, 0, 5]))
    memory = ham.AssociativeMemory(ham.CompactLayer.from_connections(links, torch.zeros(3), 4))
    text = ham.export_verilog(memory, tmp_path)[0].read_text()
    assert text.splitlines()[-6:-3] == [
        "    decided[0] = table0({now[2], now[1]});",
        "    decided[1] = 1'd0;",
        "    decided[2] = 1'd1;",
    ]
    assert "2'd1, 2'd3: table0 = 1'd1;\n      default: table0 = 1'd0;" in text


def test_two_memories_go_in_one_design_by_their_names(named, icarus, tmp_path):
    ham.export_verilog(named("1 bit"), tmp_path, name="first")
    _, bench, note = ham.export_verilog(named("hidden"), tmp_path, name="second")
    bench.write_text(bench.read_text() + (tmp_path / "first.v").read_text())
    assert icarus(tmp_path, name="second").stdout == "PASS: all 200 probes match\n"
    assert "-top second" in note.read_text()
    for name in ("", "2nd", "../up", "a\n", "é", "small", 7):
        with pytest.raises(ValueError, match="name="):
            ham.export_verilog(named("1 bit"), tmp_path, name=name)


@pytest.mark.parametrize("fan_in", [0, 300])
def test_neurons_with_no_inputs_or_very_many(fan_in, random_network, probes_for, icarus, tmp_path):
    memory = random_network(2, (0, 1, 2), size=260, fan_in=fan_in)
    ham.export_verilog(memory, tmp_path, probes=probes_for(memory, 9), max_steps=4)
    assert icarus(tmp_path).stdout == "PASS: all 9 probes match\n"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_even_fractions_are_counted_by_index(dtype, random_network, icarus, tmp_path):
    memory = random_network(4, (0.1, 0.8, 1.5, 2.2), dtype=dtype)
    memory.layer.bias.add_(0.00123)
    module, *_ = ham.export_verilog(memory, tmp_path)
    assert max(map(int, re.findall(r"reg \[(\d+):0\] sum", module.read_text()))) < 8
    assert icarus(tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("memory", "cause"),
    [
        ("float", "bits="),
        ("hebb", "bits="),
        ("quadratic", "quadratic"),
        ("continuous keys", "adds integers"),
        ("bytes", "256 levels"),
        ("continuous", "continuous"),
    ],
    indirect=["memory"],
)
def test_what_has_no_exact_circuit_is_refused(memory, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        ham.export_verilog(memory, tmp_path / "chip")
    assert not (tmp_path / "chip").exists()


def test_ties_that_rounding_decides_are_refused(random_network, tmp_path):
    with pytest.raises(ValueError, match="adds integers"):
        ham.export_verilog(random_network(4, (0.1, 0.7), dtype=torch.float64), tmp_path)


@pytest.mark.parametrize(
    ("memory", "flip_flops"), [("pictures", 30), ("hidden", 25)], indirect=["memory"]
)
def test_yosys_synthesises_it(memory, flip_flops, yosys, tmp_path):
    from experiments.synthesis import synthesise

    cost = synthesise(ham.export_verilog(memory, tmp_path)[0])
    assert cost.flip_flops == flip_flops
    assert cost.tables > flip_flops and cost.depth > 1

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hamtorch as ham
from hamtorch.circuits.circuit import Circuit, OnnxStep, ports_of
from hamtorch.memories import registry
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.record import Record
from hamtorch.sparse.connections import Connections

FORMATS = ["csv", "onnx", "nir", "verilog"]


@pytest.fixture
def facts(command):
    def inspect(memory, options=""):
        ham.save(memory, "m")
        code, out, err = command(f"inspect m --json {options}")
        assert code == 0, err
        return json.loads(out)

    return inspect


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("memory", ["pictures", "hidden"], indirect=True)
@pytest.mark.parametrize("form", FORMATS)
def test_export_writes_each_format_and_replaces_nothing_unasked(form, memory, command, package):
    if form in ("onnx", "nir"):
        package(form)
    ham.save(memory, "m")
    code, out, _ = command(f"export m --format {form} --out there --json")
    before = contents()
    assert (code, set(map(Path, json.loads(out)["exported"]))) == (0, before.keys() - {Path("m")})
    for target, cause in (("there", "--overwrite replaces it"), ("m --overwrite", "is an input")):
        code, _, err = command(f"export m --format {form} --out {target}")
        assert (code, cause in err, contents()) == (1, True, before)
    assert command(f"export m --format {form} --out there --overwrite")[0] == 0


@pytest.mark.parametrize(
    ("form", "path"),
    [
        ("csv", "o/notes.txt"),
        ("verilog", "o/memory.v"),
        ("verilog", "o/memory_readme.md"),
        ("nir", "o"),
    ],
)
@pytest.mark.parametrize("metric", [None, "cosine"])
def test_a_chip_says_what_it_leaves_out(form, path, metric, named, command, package, monkeypatch):
    nir = package("nir") if form == "nir" else None
    memory = named("hidden")
    memory.metric = metric
    monkeypatch.setattr(ham, "load", lambda _: memory)
    _, out, _ = command(f"export m --format {form} --out o")
    inside = nir.read(path).metadata["note"] if nir else Path(path).read_text()
    for text in (out, inside.replace("\n//", "")):
        assert "pruned search alone" in text
        assert ("cosine metric" if metric else "fuller search") in text


@pytest.mark.parametrize(("name", "form"), [("pictures", "verilog"), ("hidden", "onnx")])
def test_an_export_of_the_whole_rule_has_no_note(name, form, named, command, package):
    package("onnx")
    ham.save(named(name), "m")
    assert "note" not in json.loads(command(f"export m --format {form} --out o --json")[1])


def test_the_bench_of_a_file_without_patterns_passes(named, command, icarus):
    ham.save(named("pictures"), "m")
    assert command("export m --format verilog --out chip --max-steps 9")[0] == 0
    assert "MAX_STEPS = 9" in Path("chip/memory_tb.v").read_text()
    assert icarus("chip").stdout == "PASS: all 200 probes match\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--format verilog", "--bits"),
        ("--format csv --max-steps 3", "--max-steps does not apply"),
        ("--format verilog --max-steps 0", "--max-steps must be"),
        ("--format onnx", "needs the package onnx: pip install onnx"),
        ("--format nir", "needs the package nir: pip install nir"),
    ],
)
def test_a_fault_is_one_line(options, cause, named, command, monkeypatch):
    for name in ("onnx", "nir"):
        monkeypatch.setitem(sys.modules, name, None)
    ham.save(named("float"), "m")
    code, out, err = command(f"export m --out there {options}")
    assert (code, out, err.count("\n"), cause in err) == (1, "", 1, True)
    assert not Path("there").exists()


def test_names_reach_neither_code_nor_tables_nor_the_terminal(named, command):
    memory = named("hidden pairs")
    memory.names = ("*/ $finish; MARK", "=MARK()", "\x1b[2J\n", "d", "e", "f")
    ham.save(memory, "MARK")
    for form in ("csv", "verilog"):
        assert command(f"export MARK --format {form} --out {form}")[0] == 0
        assert all("MARK" not in path.read_text() for path in Path(form).iterdir())
    assert r"=MARK(), \x1b[2J\n, ..." in command("inspect MARK")[1]


def test_a_users_own_threshold_is_refused(named, tmp_path):
    class Inverted(ham.MultilevelThreshold):
        def forward(self, field):
            return -super().forward(field)

    with pytest.raises(ValueError, match="Inverted"):
        ham.export_csv(ham.AssociativeMemory(named("hebb").layer, Inverted()), tmp_path)


@pytest.mark.parametrize(("scale", "symmetric"), [(1.0, True), (2.0, False)])
def test_inspect_on_a_star_worked_by_hand(scale, symmetric, facts, command):
    weight = torch.zeros(5, 5)
    weight[0, 1:] = weight[1:, 0] = torch.tensor([7.0, -7, 1, 1])
    links = Connections.from_rows(weight, weight != 0, scale=torch.tensor([scale, 1, 1, 1, 1]))
    found = facts(
        ham.AssociativeMemory(ham.CompactLayer.from_connections(links, torch.zeros(5), 4))
    )
    # The centre's sum runs from 0 to 16, which takes 5 bits.
    expected = {
        "fan_in": 4,
        "mean_fan_in": 1.6,
        "fan_out": 4,
        "symmetric": symmetric,
        "weight_bits": 4,
        "accumulator_bits": 5,
        "bits_by_part": {"weights": 8 * 4, "addresses": 8 * 3, "thresholds": 5 * 6},
        "total_bits": 86,
    }
    assert {key: found[key] for key in expected} == expected
    rows = [line.split() for line in command("inspect m")[1].splitlines()]
    assert ["accumulator", "5-bit"] in rows and ["total", "bits", "86"] in rows


def test_inspect_tells_fan_out_from_fan_in_and_shows_the_wiring(facts, command):
    mask = torch.zeros(4, 4, dtype=torch.bool)
    mask[1:, 0] = True
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_weight(0.3 * mask, mask=mask))
    memory.settings = {"fan_in": 2, **ham.Wiring(fan_out=3, allowed=mask).settings()}
    found = facts(memory)
    assert (found["fan_in"], found["fan_out"], found["accumulator_bits"]) == (1, 3, None)
    assert found["wiring"] == {"fan_in": 2, "fan_out": 3, "allowed": 3 / 16}
    assert "18.8%" in command("inspect m")[1]


def test_inspect_counts_a_hidden_memorys_inputs_and_readout_apart(facts, command):
    found = facts(ham.store(torch.eye(3, 8), fan_in=2, hidden=True))
    assert (found["input_connections"], found["readout_connections"]) == (6, 3)
    assert found["bits_by_part"] == {"weights": 6, "addresses": 6 * 3, "readout": 3 * 4 + 8}
    assert found["accumulator_bits"] == 2
    rows = [line.split() for line in command("inspect m")[1].splitlines()]
    assert ["from", "the", "probe", "6"] in rows and ["in", "the", "readout", "3"] in rows


class Echo(ham.Memory):
    """A kind from outside the package, whose patterns are all that it is given."""

    kind = "echo"
    connections = 0

    @property
    def patterns(self):
        return torch.zeros(0, *self.shape)

    def facts(self):
        return super().facts() | {"echo_delay": 12000, "room": "\x1b[2J", "damped": True}


class EchoCircuit(Circuit):
    """It has a form in two formats only."""

    def csv_tables(self):
        return {"wires": {"position": torch.arange(self.size)}}

    def onnx_step(self, graph, rows):
        return OnnxStep(rows)


@pytest.fixture
def echo_kind(monkeypatch):
    """Registers `Echo` for one test, with a circuit of the given class or with none."""
    monkeypatch.setattr(registry, "_KINDS", dict(registry._KINDS))

    def register(circuit_class):
        def to_circuit(memory):
            return circuit_class(**ports_of(memory, memory.patterns), iterates=False)

        kind = MemoryKind(
            Echo,
            to_record=lambda memory: Record({"shape": memory.shape}, {}),
            from_record=lambda record: Echo(record.header["shape"]),
            to_circuit=circuit_class and to_circuit,
        )
        registry.register_kind(kind)

    return register


@pytest.mark.parametrize("circuit_class", [None, EchoCircuit])
def test_inspect_shows_any_kinds_own_facts_and_no_hardware(
    circuit_class, echo_kind, facts, command
):
    echo_kind(circuit_class)
    data = facts(Echo([4]))
    assert data["echo_delay"] == 12000 and "total_bits" not in data
    rows = [line.split() for line in command("inspect m")[1].splitlines()]
    for row in (["echo", "delay", "12,000"], ["room", r"\x1b[2J"], ["damped", "yes"]):
        assert row in rows


@pytest.mark.parametrize(
    ("circuit_class", "cause"), [(None, "has no circuit"), (Circuit, "has no (.*) form")]
)
@pytest.mark.parametrize("form", FORMATS)
def test_a_kind_without_a_form_says_so(form, circuit_class, cause, echo_kind, package, tmp_path):
    if form in ("onnx", "nir"):
        package(form)
    echo_kind(circuit_class)
    with pytest.raises(ValueError, match=cause):
        getattr(ham, f"export_{form}")(Echo([4]), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_writers_take_a_circuit_from_outside_the_package(echo_kind, package, tmp_path):
    package("onnx")
    echo_kind(EchoCircuit)
    (table,) = ham.export_csv(Echo([2]), tmp_path)
    assert (table.name, table.read_text()) == ("wires.csv", "position\n0\n1\n")
    session = package("onnxruntime").InferenceSession(ham.export_onnx(Echo([2]), tmp_path / "m"))
    assert session.run(None, {"probes": np.float32([[3, 4]])})[0].tolist() == [[3, 4]]


@pytest.mark.parametrize(
    "memory",
    ["quadratic", "keys", "continuous keys", "labels", "greys", "continuous"],
    indirect=True,
)
def test_inspect_describes_every_kind(memory, facts, command):
    found = facts(memory)
    assert found["connections"] == memory.connections
    assert f"{found['total_bits']:,}" in command("inspect m")[1]


def test_inspect_reports_the_attractors(facts, command):
    # One pattern of odd size draws every start to itself or to its inverse.
    memory = ham.AssociativeMemory.from_patterns([[1, -1, 1, 1, -1, 1, 1]])
    shares = facts(memory, "--attractors")["attractors"]["shares"]
    assert shares["stored"] + shares["inverted"] == pytest.approx(1)
    assert "inverted" in command("inspect m --attractors")[1]


def test_the_attractors_of_a_compact_file_need_its_patterns(facts, command):
    patterns = torch.tensor([[1, -1, 1, 1, -1, 1, 1]])
    memory = ham.AssociativeMemory.from_patterns(patterns)
    np.save("patterns.npy", patterns.numpy())
    given = facts(memory.compact(), "--attractors --patterns patterns.npy")["attractors"]
    code, _, err = command("inspect m --attractors")
    assert (code, "--patterns" in err) == (1, True)
    assert given == facts(memory, "--attractors")["attractors"]

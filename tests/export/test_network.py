"""A `Sequential` in each format, against the model itself."""

import copy
import itertools
import re
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hamtorch as ham
from hamtorch.export.folding import circuit_of

SIZE, COUNT = 16, 300
ODD, THIRDS = (-3, -1, 1, 3), (-1, -1 / 3, 1 / 3, 1)
# Unlike the exported bench, this one knows no answers, and reads the latency from the module.
WATCHER = """
module watcher;
  reg clk = 0;
  reg [{inputs}-1:0] x, inputs [0:{count}-1];
  wire [{outputs}-1:0] label;
  integer edges;
  network dut(clk, x, label);
  initial begin
    $readmemb("inputs.txt", inputs);
    for (edges = 1; edges < {count} + dut.LATENCY; edges = edges + 1) begin
      x = inputs[edges - 1];
      #1 clk = 1;
      #1 clk = 0;
      if (edges >= dut.LATENCY) $display("%0d", label);
    end
  end
endmodule
"""


def inputs(model=None):
    rows = 2 * torch.randn(COUNT, SIZE, generator=torch.Generator().manual_seed(1))
    return rows if model is None else rows.to(list(model.parameters())[-1].dtype)


def classifier(bits=4, levels=(-1, 1), classes=5, bias=True, fan_ins=(3, 11, 9), seed=0):
    """Its normalisations have gains of both signs and of zero, and means that a sum can hit."""
    torch.manual_seed(seed)
    neurons = ham.MultilevelThreshold(levels)
    model = nn.Sequential(
        *(neurons, nn.Linear(SIZE, 24, bias), nn.BatchNorm1d(24)),
        *(neurons, nn.Linear(24, 20, bias), nn.BatchNorm1d(20)),
        *(neurons, nn.Linear(20, classes, bias)),
    )
    ham.sparsify(model, fan_in=dict(zip("147", fan_ins, strict=True)), fresh=True, bits=bits)
    with torch.no_grad():
        for index in (2, 5):
            norm, fields = model[index], model.eval()[:index](inputs())
            norm.running_var.copy_(fields.var(0))
            norm.running_mean.copy_(fields.mean(0) if levels == THIRDS else fields.median(0).values)
            norm.weight.normal_()[0] = 0
            norm.bias[0] = 0.1
        if bias:
            model[7].bias.sub_(model(inputs()).mean(0))
    return model


def with_last(model, *modules):
    with torch.no_grad():
        model.append(nn.BatchNorm1d(5, momentum=1)).train()[-1](model[:-1].eval()(inputs()))
        model[-1].weight.normal_()
    return model.extend(modules).eval()


def hebbian():
    """Truth tables of floating-point weights, under integer ones."""
    model = classifier()
    model[1] = ham.HebbianLayer(SIZE, 24, bias=True).prune(fan_in=8)
    model[4] = model[4].compact(2)
    model[7] = ham.HebbianLayer.from_weight(torch.randint(-300, 300, (5, 20)).float())
    return model


def frozen():
    model = classifier(None)
    for index in (1, 4, 7):
        model[index] = model[index].compact(3)
    return model


def bytes_in():
    model = classifier()
    model[0] = ham.MultilevelThreshold(range(-128, 128), torch.linspace(-4, 4, 255))
    model[2].running_mean.zero_()
    return model


def learnable_input():
    model = classifier()
    model[0] = ham.MultilevelThreshold(thresholds=[0.1], learnable=True)
    return model.bfloat16()


def nested():
    model = classifier(classes=2)
    return nn.Sequential(nn.Flatten(), model[:4], nn.Dropout(), nn.Sequential(model[4:])).eval()


MAKERS = {
    "1 bit": lambda: classifier(1),
    "4 bits": classifier,
    "8 bits, 0 and 1": lambda: classifier(8, (0, 1), classes=3),
    "no bias": lambda: classifier(2, bias=False, classes=7),
    "last norm": lambda: with_last(classifier()),
    "last threshold": lambda: with_last(classifier(), ham.MultilevelThreshold()),
    "hebbian": hebbian,
    "frozen": frozen,
    "nested": nested,
    "1 bit, 4 levels": lambda: classifier(1, ODD),
    "4 bits, 4 levels": lambda: classifier(4, ODD, classes=4),
    "3 levels": lambda: classifier(3, (-1, 0, 1)),
    "uneven": lambda: classifier(2, (-2, -1, 1, 2)),
    "20 uneven": lambda: classifier(2, (*range(-10, 0), *range(1, 11))),
    "thirds": lambda: classifier(4, THIRDS),
    "bytes in": bytes_in,
    "float64": lambda: classifier().double(),
    "bfloat16": learnable_input,
}
TWO_LEVELS = list(MAKERS)[:9]
made = cache(lambda name: MAKERS[name]())


@pytest.fixture(params=MAKERS)
def model(request):
    return made(request.param)


def first_threshold(model):
    return next(part for part in model.modules() if isinstance(part, ham.MultilevelThreshold))


@torch.no_grad()
def outputs(model):
    return model(inputs(model))


def test_icarus_gives_the_models_labels_on_every_edge(model, icarus, verilator, tmp_path):
    ham.export_verilog(model, tmp_path)
    thresholds = first_threshold(model).thresholds
    bits, expected = len(thresholds).bit_length(), outputs(model)
    indices = (inputs(model)[..., None] > thresholds).sum(-1).tolist()
    lines = ["".join(f"{index:0{bits}b}" for index in row[::-1]) for row in indices]
    (tmp_path / "inputs.txt").write_text("\n".join(lines))
    widths = {"inputs": SIZE * bits, "outputs": (expected.shape[1] - 1).bit_length()}
    (tmp_path / "watcher.v").write_text(WATCHER.format(**widths, count=COUNT))
    labels = icarus(tmp_path, "watcher.v", "network").stdout.split()
    assert list(map(int, labels)) == expected.argmax(1).tolist()
    assert len(set(labels)) > 1
    assert verilator(tmp_path, "network") == (0, "")


def test_those_inputs_meet_ties():
    for name in ("no bias", "last threshold"):
        best = outputs(made(name)).topk(2).values
        assert (best[:, 0] == best[:, 1]).sum() > 20
    fields = made("4 bits")[:3](inputs())
    assert (fields[:, 1:].abs() < 1e-6).sum() > 200 and (made("4 bits")[2].weight < 0).any()


def test_onnx_gives_the_models_outputs_exactly(model, package, tmp_path):
    path = ham.export_onnx(model, tmp_path / "n.onnx")
    package("onnx").checker.check_model(path, full_check=True)
    rows, expected = inputs(model), outputs(model)
    rows = rows.float() if rows.dtype == torch.bfloat16 else rows
    session = package("onnxruntime").InferenceSession(path)
    scores, labels = session.run(["scores", "label"], {"input": rows.numpy()})
    tolerance = 1e-5 if model is made("thirds") else 0
    np.testing.assert_allclose(scores, expected.to(rows).numpy(), 0, tolerance)
    assert labels.tolist() == expected.argmax(1).tolist()


def from_tables(folder, rows):
    """Each hidden layer's level indices, and the scores, by the manual's description alone."""

    def read(name):
        return np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1, ndmin=2)

    def sums(name, amounts, neurons):
        totals = np.zeros((len(amounts), neurons))
        for source, target, weight in read(f"{name}_connections"):
            totals[:, int(target)] += weight * amounts[:, int(source)]
        return totals

    amounts = read("input_levels")[(rows[..., None] > read("input_thresholds")[:, 0]).sum(-1), 0]
    hidden = []
    for index in read("layers")[:, 0].astype(int):
        thresholds = read(f"layer{index}_neurons")[:, 1:]
        totals = sums(f"layer{index}", amounts, len(thresholds))
        hidden.append((totals[..., None] > thresholds).sum(-1))
        amounts = read(f"layer{index}_levels")[hidden[-1], 0]
    _, gain, offset = read("output_neurons").T
    return hidden, gain * sums("output", amounts, len(gain)) + offset


@pytest.mark.parametrize("model", ["hebbian", "last norm", "uneven", "bytes in"], indirect=True)
def test_the_tables_give_the_scores(model, tmp_path):
    ham.export_csv(model, tmp_path)
    _, scores = from_tables(tmp_path, inputs().numpy())
    np.testing.assert_allclose(scores, outputs(model), atol=1e-4)


@settings(max_examples=15)
@given(st.integers(1, 8), st.sampled_from([(-1, 1), (0, 1), ODD, (0, 1, 4)]), st.integers(0, 99))
def test_whole_thresholds_give_every_neurons_level(tmp_path_factory, bits, levels, seed):
    model, folder = classifier(bits, levels, seed=seed), tmp_path_factory.mktemp("tables")
    for path in ham.export_csv(model, folder):
        assert "." not in path.read_text() or not path.name.startswith("layer")
    for indices, end in zip(from_tables(folder, inputs().numpy())[0], (4, 7), strict=True):
        assert np.array_equal(np.take(levels, indices), model[:end](inputs()).detach())


def test_a_negative_gain_worked_by_hand(tmp_path):
    # -2 (3a - b + 1 - 3) / 4 > 0 on ±1 is 3a - b < 2. On bits that is -3x + y > -2: a tie at 1, 1.
    layer = ham.HebbianLayer.from_weight([[3.0, -1]], bias=torch.ones(1))
    norm = nn.BatchNorm1d(1, eps=1)
    norm.running_mean[0], norm.running_var[0], norm.weight.data[0] = 3, 15, -2
    sign = ham.MultilevelThreshold()
    ham.export_csv(nn.Sequential(sign, layer, norm, sign), tmp_path)
    assert (tmp_path / "layer0_connections.csv").read_text().split()[1:] == ["0,0,-3", "1,0,1"]
    assert (tmp_path / "layer0_neurons.csv").read_text().split()[1:] == ["0,-2"]


@pytest.mark.parametrize("model", TWO_LEVELS, indirect=True)
def test_each_simulator_gives_the_models_outputs(model, simulator, tmp_path):
    spikes = (inputs() > first_threshold(model).thresholds).float()
    stream = spikes.view(6, -1, SIZE)
    scores = simulator.run(ham.export_nir(model, tmp_path / "n.nir", target=simulator.name), stream)
    expected, delay = outputs(model).view(6, 50, -1), simulator.delay
    assert delay < 5
    torch.testing.assert_close(scores[delay:], expected[: 6 - delay], atol=1e-4, rtol=0)
    assert torch.equal(scores[delay:].argmax(2), expected[: 6 - delay].argmax(2))


def test_floating_point_weights_go_to_onnx(package, tmp_path):
    model = classifier(None)
    model[2].running_mean.add_(0.01), model[5].running_mean.add_(0.01)
    session = package("onnxruntime").InferenceSession(ham.export_onnx(model, tmp_path / "n"))
    scores, _ = session.run(None, {"input": inputs().numpy()})
    np.testing.assert_allclose(scores, outputs(model), atol=1e-5)


def test_the_bench_passes_only_the_right_chip(icarus, tmp_path):
    model = made("no bias")
    module, *_ = ham.export_verilog(model, tmp_path, name="digits", probes=inputs().view(-1, 4, 4))
    assert icarus(tmp_path, name="digits").stdout == f"PASS: all {COUNT} probes match\n"
    module, *_ = ham.export_verilog(model, tmp_path)
    assert icarus(tmp_path, name="network").stdout == "PASS: all 200 probes match\n"
    module.write_text(re.sub(r"(upset\d+ = \w+) >", r"\1 >=", module.read_text()))
    result = icarus(tmp_path, name="network")
    assert result.returncode != 0 and "FAIL" in result.stdout


def test_a_narrow_neuron_is_one_table_and_one_scale_needs_no_ranks(yosys, tmp_path):
    from experiments.synthesis import synthesise

    module = ham.export_verilog(made("4 bits"), tmp_path)[0]
    first_layer = module.read_text().partition("endgenerate")[0]
    assert " + " not in first_layer and "rank" not in module.read_text()
    assert synthesise(module).tables < 24 + 2.5 * (20 * 11 + 5 * 9) + 100
    assert "rank4(sum4)" in "".join(circuit_of(made("last norm")).verilog_pipeline())


def test_exporting_changes_nothing_even_in_training(tmp_path):
    model = classifier().train()
    before = copy.deepcopy(model.state_dict())
    texts = [path.read_text() for path in ham.export_verilog(model, tmp_path / "training")]
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert texts == [path.read_text() for path in ham.export_verilog(model.eval(), tmp_path)]


class Doubled(nn.BatchNorm1d):
    def forward(self, input):
        return 2 * super().forward(input)


class Negated(nn.Sequential):
    def __call__(self, input):
        return -input


def hooked(module):
    module.register_forward_hook(lambda _, inputs, output: output.clamp(max=1000))
    return module


@pytest.mark.parametrize(
    ("index", "module", "cause"),
    [
        (3, nn.ReLU(), r"'3' \(ReLU\): use a MultilevelThreshold"),
        (4, nn.Linear(24, 20), r"'4' \(Linear\).*sparsify"),
        (2, nn.LayerNorm(24), "'2'.*use nn.BatchNorm1d"),
        (2, nn.Sequential(nn.GRU(2, 2)), r"'2.0' \(GRU\): use only HebbianLayer"),
        (2, nn.BatchNorm1d(24, track_running_stats=False), "track_running_stats"),
        (2, nn.BatchNorm1d(23), "its 24 features"),
        (2, Doubled(24), "'2'.*forward of its own"),
        (2, hooked(nn.Identity()), "'2'.*hooks"),
        (2, hooked(nn.Sequential()), "'2'.*hooks"),
        (3, hooked(ham.MultilevelThreshold()), "'3'.*hooks"),
        (7, hooked(ham.HebbianLayer(20, 5)), "'7'.*hooks"),
        (2, Negated(), "'2'.*forward of its own"),
        (7, nn.Softmax(1), "'7'.*leave it out"),
        (2, nn.Flatten(0), "Flatten"),
        (1, ham.QuadraticLayer(SIZE, 24), "'1'.*use a HebbianLayer"),
        (1, ham.CompactConv2d(1, 2, 3), "'1'.*use a HebbianLayer"),
        (4, ham.HebbianLayer(23, 20), "takes 23 inputs, but gets 24"),
        (3, nn.Identity(), "'4'.*between two layers"),
        (4, nn.Identity(), "'5'.*after a layer"),
        (0, nn.Identity(), "must start with a MultilevelThreshold"),
    ],
)
def test_a_module_that_has_no_circuit_is_named(index, module, cause, tmp_path):
    model = copy.deepcopy(made("4 bits"))
    model[index] = module
    with pytest.raises(ValueError, match=cause):
        ham.export_csv(model, tmp_path / "tables")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(value, tmp_path):
    model = classifier()
    model[1].weights.data[0] = value
    with pytest.raises(ValueError, match=r"'1'.*finite"):
        ham.export_csv(model, tmp_path)


def test_what_one_format_cannot_hold_is_refused(package, tmp_path):
    package("nir")
    floats = classifier(None)
    floats[2].running_mean.add_(0.01)
    wide = nn.Sequential(*floats[:7], floats[7].compact(4))
    tied = classifier(1, THIRDS, bias=False)
    sign = ham.MultilevelThreshold()
    tied_floats = nn.Sequential(sign, classifier(2, bias=False, fan_ins=(6, 1, 1))[1].dense(), sign)
    uneven = classifier(1, (-1.510, -0.4528, 0.4528, 1.510))
    for model, cause in [
        (floats, "'7', as it is the last"),
        (wide, "'4', as a neuron reads 11 bits"),
        (classifier(classes=1), "needs two"),
        (tied, "'7' can tie"),
        (tied_floats, "'1', as its sums fall on its thresholds"),
        (uneven, "small integer levels"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ham.export_verilog(model, tmp_path)
    for name in ("x", "label", "table0"):
        with pytest.raises(ValueError, match="module's signals"):
            ham.export_verilog(made("1 bit"), tmp_path, name=name)
    with pytest.raises(ValueError, match="this model has 3"):
        ham.export_nir(made("3 levels"), tmp_path / "n.nir")
    for probes in (torch.ones(4, 8), torch.ones(0, SIZE), torch.full((SIZE,), torch.nan)):
        with pytest.raises(ValueError, match="probes"):
            ham.export_verilog(made("1 bit"), tmp_path, probes=probes)
    assert list(tmp_path.iterdir()) == []


def test_a_trained_network_learns_its_task_on_the_chip(icarus, tmp_path):
    rows = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=8)))
    labels = (rows[:, 0] * rows[:, 1] > 0) + 2 * (rows[:, 5] > 0)
    sign = ham.MultilevelThreshold()
    model = nn.Sequential(sign, nn.Linear(8, 80), nn.BatchNorm1d(80), sign, nn.Linear(80, 4))
    ham.sparsify(model, fan_in={"1": 3, "4": 20}, data=rows, fresh=True, bits=3)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    rewirer = ham.Rewirer(model, optimizer, 150, fan_in={"1": 3, "4": 20})
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()
        rewirer.step()
    assert torch.equal(model.eval()(rows).argmax(1), labels)
    ham.export_verilog(model, tmp_path, probes=rows)
    assert icarus(tmp_path, name="network").stdout == "PASS: all 256 probes match\n"

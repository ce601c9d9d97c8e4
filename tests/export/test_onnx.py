import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import hamtorch as ham
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_tracing import Value
from hamtorch.maths.metrics import METRICS

LOOPS = ["1 bit", "2 bits", "4 bits", "8 bits", "4 levels", "3 levels", "thirds"]
LOOPS += ["wide sums", "rounding", "pictures", "hebb", "float", "float64", "quadratic"]
HIDDEN = ["hidden", "one hidden", "retrained", "labels", "hidden pairs", "bytes", "greys"]
HIDDEN += ["hidden rounding", "continuous", "continuous float64"]
HIDDEN += ["long bits", "long bytes", "long floats", "long float64", "one long", "three long"]
HIDDEN += ["digits", "digit labels"]

# ONNX Runtime gets these wrong for large integers, on x86 or on CUDA.
NEED_FLOATS = ("Reduce", "Min", "Max", "Clip", "ArgM", "TopK", "CumSum", "MatMul")
RUN_FILES = """
import pathlib, sys
import numpy as np, onnxruntime

assert onnxruntime.__file__.startswith(sys.path[1]), onnxruntime.__file__
for path in pathlib.Path().glob("*.onnx"):
    session = onnxruntime.InferenceSession(path)
    probes, *expected = np.load(path.with_suffix(".npz")).values()
    for rows in (0, 1, len(probes)):
        for got, right in zip(session.run(None, {"probes": probes[:rows]}), expected):
            assert np.array_equal(got, right[:rows]), path
    print(path.stem)
"""


def operators(graph, types=()):
    """Each operator in a graph and in its loops, with the type of its first input."""
    values = [*graph.input, *graph.value_info, *graph.output]
    types = dict(types) | {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {constant.name: constant.data_type for constant in graph.initializer}
    for node in graph.node:
        yield node.op_type, types[node.input[0]]
        for attribute in node.attribute:
            yield from operators(attribute.g, types)


def outputs_of(result):
    return [result.state.tolist(), result.pattern.tolist(), result.doubtful.tolist()]


@pytest.fixture
def hard_probes(probes_for, generator):
    """Clean, replaced, noisy, covered, dimmed, never stored and constant probes, in one batch."""

    def make(memory):
        probes = probes_for(memory, 60)
        noise = probes.std() * torch.randn(probes.shape, generator=generator)
        covered = probes.clone()
        covered.view(60, -1)[:, memory.size // 3 :] = 0
        constant = torch.stack([torch.zeros_like(probes[0]), torch.ones_like(probes[0])])
        batch = torch.cat([probes, probes + noise, covered, probes / 2, noise.abs(), constant])
        return batch if memory.patterns.dtype == torch.float64 else batch.float()

    return make


@pytest.fixture
def exported(package, tmp_path, capfd):
    """Exports a memory, and gives a function from probes to the outputs of ONNX Runtime."""
    onnx, runtime = package("onnx"), package("onnxruntime")

    def export(memory, **options):
        path = ham.export_onnx(memory, tmp_path / "m.onnx", overwrite=True, **options)
        assert list(tmp_path.iterdir()) == [path]
        onnx.checker.check_model(path, full_check=True)
        model = onnx.shape_inference.infer_shapes(onnx.load(path))
        used = set(operators(model.graph))
        floats = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
        assert all(kind in floats for name, kind in used if name.startswith(NEED_FLOATS))
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = runtime.InferenceSession(path, settings)
        assert capfd.readouterr().err == ""
        dtype = np.float64 if "double" in session.get_inputs()[0].type else np.float32

        def run(probes):
            outputs = session.run(None, {"probes": probes.numpy().astype(dtype)})
            return [each.tolist() for each in outputs]

        run.model = onnx.load(path)
        run.types = {kind for _, kind in used}
        return run

    return export


@pytest.mark.parametrize("memory", LOOPS, indirect=True)
def test_the_loop_matches_recall_and_one_step_matches_forward(memory, probes_for, exported):
    probes = probes_for(memory)
    for max_steps in (2, 9, 50):
        run = exported(memory, max_steps=max_steps)
        for some in (probes, probes[-1:], probes[:0]):
            assert run(some) == [each.tolist() for each in memory.recall(some, max_steps)]
    run = exported(memory, max_steps=1)
    assert run(probes) == [memory(probes).tolist()]
    assert "Loop" not in {node.op_type for node in run.model.graph.node}


@pytest.mark.parametrize("memory", HIDDEN, indirect=True)
def test_a_hidden_memory_follows_its_whole_rule(memory, hard_probes, exported):
    run, probes = exported(memory), hard_probes(memory)
    assert [output.name for output in run.model.graph.output] == ["state", "pattern", "doubtful"]
    # The first probe is clean, so nothing is left for the fuller search.
    for batch in (probes, probes[:1], probes[-1:], probes[:0]):
        assert run(batch) == outputs_of(memory.recall(batch))


@pytest.mark.parametrize("name", ["hidden", "bytes", "long bits", "digit labels"])
def test_without_widening_it_holds_the_pruned_search(name, named, hard_probes, exported):
    memory = named(name)
    probes = hard_probes(memory)
    widened = memory.recall(probes)
    memory.widen, memory.metric = False, "cosine"
    pruned = memory.recall(probes)
    assert exported(memory)(probes) == outputs_of(pruned)
    assert not torch.equal(pruned.pattern, widened.pattern)
    assert 0 < widened.doubtful.sum() < len(probes)


@pytest.mark.parametrize("name", ["hidden", "digit labels", "long float64"])
@pytest.mark.parametrize("metric", METRICS)
def test_a_metric_finds_the_nearest(metric, name, named, hard_probes, exported):
    memory = named(name)
    memory.metric = metric
    run, probes = exported(memory), hard_probes(memory)
    for batch in (probes, probes[:1], probes[:0]):
        assert run(batch) == outputs_of(memory.recall(batch))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e8), (2.0**600, 0), (2.0**-600, 0)])
@pytest.mark.parametrize("metric", METRICS)
def test_a_metric_keeps_its_ties_at_any_scale(metric, scale, offset, exported, generator):
    # Multiples, shifts, constants and zeros abound among these.
    rows = torch.randint(-2, 3, (260, 3), generator=generator).double() * scale + offset
    memory = ham.store(rows[:60].unique(dim=0).flip(0), hidden=True)
    memory.metric = metric
    assert exported(memory)(rows) == outputs_of(memory.recall(rows))


@pytest.mark.parametrize(("metric", "size"), [(None, 13), ("euclidean", 37), ("manhattan", 37)])
def test_the_first_of_equal_patterns_wins(metric, size, exported, generator):
    patterns = torch.randn(5, size, generator=generator, dtype=torch.float64).repeat(7, 1)
    memory = ham.store(patterns, hidden=True)
    memory.metric = metric
    probes = patterns + torch.randn(patterns.shape, generator=generator) / 4
    assert exported(memory)(probes)[1] == [0, 1, 2, 3, 4] * 7


@pytest.mark.parametrize("widen", [True, False])
@pytest.mark.parametrize(("name", "shortlist"), [("digits", 1), ("bytes", 19), ("long bits", 30)])
def test_any_shortlist_is_kept(name, shortlist, widen, named, probes_for, exported):
    memory = named(name)
    memory.shortlist, memory.widen, probes = shortlist, widen, probes_for(memory)
    assert exported(memory)(probes) == outputs_of(memory.recall(probes))


@pytest.mark.parametrize("metric", [None, "correlation"])
def test_the_file_holds_the_patterns_once_as_bytes(metric, exported, generator):
    patterns = torch.randint(3, 200, (300, 400), generator=generator).float()
    memory = ham.store(patterns, 8, hidden=True)
    memory.metric = metric
    sizes = [len(constant.raw_data) for constant in exported(memory).model.graph.initializer]
    assert max(sizes) == patterns.numel() > 0.8 * sum(sizes)


def test_autocast_changes_no_file(named, exported):
    memory = named("long bytes")
    with torch.autocast("cpu"):
        model = exported(memory).model
    assert model == exported(memory).model


def test_many_large_labels_keep_every_digit(exported):
    keys, labels = torch.arange(70.0)[:, None], 2**60 + torch.arange(70)
    assert exported(ham.store(keys, hidden=True, targets=labels))(keys)[0] == labels.tolist()


def test_what_cannot_be_traced_is_refused(package):
    value = Value.of(Graph(package("onnx")), "x", torch.ones(1))
    for function in (bool, torch.sin, torch.Tensor.abs_, lambda value: value.data):
        with pytest.raises(NotImplementedError, match="no translation"):
            function(value)


def test_an_old_runtime_gives_the_same(named, hard_probes, probes_for, old_runtime, tmp_path):
    cases = [(name, None) for name in ("4 levels", "float", "long bytes", "long bits", "greys")]
    cases += [("digits", "manhattan"), ("digits", "correlation")]
    for index, (name, metric) in enumerate(cases):
        memory = named(name)
        if name in HIDDEN:
            memory.metric, probes = metric, hard_probes(memory)
            expected = outputs_of(memory.recall(probes))
        else:
            probes = probes_for(memory).float()
            expected = memory.recall(probes)
        ham.export_onnx(memory, tmp_path / f"{index}.onnx")
        np.savez(tmp_path / f"{index}.npz", probes, *expected)
    process = subprocess.run(
        [sys.executable, "-c", RUN_FILES],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(old_runtime)},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, len(process.stdout.split())) == (0, len(cases)), process.stderr


def test_a_sum_passes_a_threshold_closer_than_float32_can_tell(exported):
    layer = ham.HebbianLayer.from_weight([[0.0, 3], [3, 0]], bias=torch.tensor([1e-9, 0]))
    memory = ham.AssociativeMemory(layer, ham.MultilevelThreshold((-1, 1), (3,)))
    assert exported(memory, max_steps=1)(torch.ones(1, 2)) == [[[1, -1]]]


@pytest.mark.parametrize("memory", ["keys", "continuous keys", "rectangular"], indirect=True)
def test_keys_give_their_values(memory, probes_for, exported):
    probes = probes_for(memory)
    assert exported(memory)(probes) == [memory(probes).tolist()]


@pytest.mark.parametrize("memory", ["pictures", "hebb", "float"], indirect=True)
def test_one_step_takes_values_between_the_levels(memory, exported, generator):
    probes = torch.rand(100, *memory.shape, generator=generator) * 4 - 2
    assert exported(memory, max_steps=1)(probes) == [memory(probes).tolist()]


@pytest.mark.parametrize("memory", ["rounding"], indirect=True)
def test_a_memory_that_rounds_probes_does_so_with_ties_downwards(memory, exported, generator):
    probes = torch.randint(-2, 20, (100, memory.size), generator=generator) / 2
    assert exported(memory)(probes) == [each.tolist() for each in memory.recall(probes)]


@pytest.mark.parametrize("memory", ["hebb", "hidden", "bytes", "digits"], indirect=True)
def test_a_probe_that_is_not_finite_comes_back_as_nan(memory, probes_for, exported):
    probes = probes_for(memory, 3)
    probes.view(3, -1)[:2, 0] = torch.tensor([torch.nan, torch.inf])
    states, *_, flags = exported(memory)(probes)
    assert torch.tensor(states).flatten(1).isnan().float().mean(1).tolist() == [1, 1, 0]
    if isinstance(memory, ham.HiddenMemory):
        assert flags[:2] == [True, True]


@pytest.mark.parametrize(
    ("memory", "wide"),
    [(name, False) for name in ("8 bits", "4 levels", "hebb", "quadratic")]
    + [(name, True) for name in ("wide sums", "thirds", "float", "continuous")],
    indirect=["memory"],
)
def test_float64_appears_only_where_float32_would_round(memory, wide, exported, package):
    assert (package("onnx").TensorProto.DOUBLE in exported(memory, max_steps=1).types) == wide


def test_a_sparse_memory_makes_a_small_file(random_network, exported, probes_for):
    memory = random_network(8, size=1300, fan_in=5)
    run, probes = exported(memory, max_steps=5), probes_for(memory, 9)
    assert run.model.ByteSize() < 10 * memory.connections
    for some in (probes, probes[:1], probes[:0]):
        assert run(some) == [each.tolist() for each in memory.recall(some, 5)]


def test_names_are_only_metadata(named, exported):
    memory = named("labels")
    plain = exported(memory).model
    memory.names = ('"); drop', "é\n", "c", "d", "e", "f")
    model = exported(memory).model
    assert model.graph == plain.graph
    assert tuple(json.loads(model.metadata_props[0].value)) == memory.names

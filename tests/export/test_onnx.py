import json

import numpy as np
import pytest
import torch

import hamtorch as ham

LOOPS = ["1 bit", "2 bits", "4 bits", "8 bits", "4 levels", "3 levels", "thirds"]
LOOPS += ["wide sums", "rounding", "pictures", "hebb", "float", "float64", "quadratic"]
HIDDEN = ["hidden", "one hidden", "retrained", "labels", "hidden pairs", "bytes", "greys"]
HIDDEN += ["hidden rounding", "continuous", "continuous float64"]


@pytest.fixture
def exported(package, tmp_path, capfd):
    """Exports a memory, and gives a function from probes to the outputs of ONNX Runtime."""
    onnx, runtime = package("onnx"), package("onnxruntime")

    def export(memory, **options):
        path = ham.export_onnx(memory, tmp_path / "m.onnx", overwrite=True, **options)
        assert list(tmp_path.iterdir()) == [path]
        onnx.checker.check_model(path, full_check=True)
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = runtime.InferenceSession(path, settings)
        assert capfd.readouterr().err == ""
        dtype = np.float64 if "double" in session.get_inputs()[0].type else np.float32

        def run(probes):
            outputs = session.run(None, {"probes": probes.numpy().astype(dtype)})
            return [each.tolist() for each in outputs]

        run.model = onnx.load(path)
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
def test_a_hidden_memory_gives_its_pattern(memory, probes_for, exported, generator):
    run, probes = exported(memory), probes_for(memory)
    noisy = probes + probes.std() * torch.randn(probes.shape, generator=generator)
    covered = probes.clone()
    covered.view(200, -1)[:, memory.size // 3 :] = 0
    for some in (probes, noisy, covered, probes[:1], probes[:0]):
        result = memory.recall(some)
        assert run(some) == [result.state.tolist(), result.pattern.tolist()]


@pytest.mark.parametrize(("name", "shortlist"), [("bytes", 1), ("bytes", 19), ("hidden", 13)])
def test_any_shortlist_is_kept(name, shortlist, named, probes_for, exported):
    memory = named(name)
    memory.shortlist, probes = shortlist, probes_for(memory)
    assert exported(memory)(probes)[1] == memory.recall(probes).pattern.tolist()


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


@pytest.mark.parametrize("memory", ["hebb", "hidden", "bytes"], indirect=True)
def test_a_probe_that_is_not_finite_comes_back_as_nan(memory, probes_for, exported):
    probes = probes_for(memory, 3)
    probes.view(3, -1)[:2, 0] = torch.tensor([torch.nan, torch.inf])
    states = torch.tensor(exported(memory)(probes)[0]).flatten(1)
    assert states.isnan().float().mean(1).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("memory", "wide"),
    [(name, False) for name in ("8 bits", "4 levels", "hebb", "quadratic", "hidden", "bytes")]
    + [(name, True) for name in ("wide sums", "thirds", "float", "continuous")],
    indirect=["memory"],
)
def test_float64_appears_only_where_float32_would_round(memory, wide, exported, package):
    model = package("onnx").shape_inference.infer_shapes(exported(memory, max_steps=1).model)
    types = {each.type.tensor_type.elem_type for each in model.graph.value_info}
    assert (package("onnx").TensorProto.DOUBLE in types) == wide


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

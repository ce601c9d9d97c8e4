"""The modules behave like torch's own."""

import copy
import io
import pickle

import onnxruntime
import pytest
import torch

import hamtorch as ham

LEVELS = (-3, -1, 1, 3)
EMPTY = {"dense": ham.HebbianLayer, "quadratic": ham.QuadraticLayer, "compact": ham.CompactLayer}


@pytest.fixture(params=EMPTY)
def case(request, generator):
    """A memory, probes for it, and a memory built from its size alone."""
    patterns = ham.random_patterns(3, 20, LEVELS, generator=generator)
    memory = ham.AssociativeMemory.from_patterns(patterns, prior="covariance", fan_in=9)
    if request.param == "quadratic":
        memory = ham.AssociativeMemory(ham.QuadraticLayer.from_patterns(patterns, fan_in=40))
    if request.param == "compact":
        memory = memory.compact()
    probes = ham.random_patterns(12, 20, memory.threshold.levels, generator=generator)
    return memory, probes, ham.AssociativeMemory(EMPTY[request.param](20))


def test_copies_and_state_dicts_recall_the_same(case):
    memory, probes, blank = case
    expected, file = memory(probes), io.BytesIO()
    torch.save(memory.state_dict(), file)
    file.seek(0)
    blank.load_state_dict(torch.load(file, weights_only=True), strict=True)
    for other in (blank, copy.deepcopy(memory), pickle.loads(pickle.dumps(memory))):
        assert torch.equal(other(probes), expected)
        assert torch.equal(other.patterns, memory.patterns)


def test_leading_dimensions_sequential_and_vmap(case):
    memory, probes, _ = case
    expected, nested = memory(probes).view(3, 4, 20), probes.view(3, 4, 20)
    assert torch.equal(torch.nn.Sequential(memory.layer, memory.threshold)(nested), expected)
    assert torch.equal(torch.vmap(torch.vmap(memory))(nested), expected)


def test_autocast_and_casts_do_not_change_recall(case):
    memory, probes, _ = case
    expected, end = memory(probes), memory.recall(probes).state
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(memory(probes.bfloat16()), expected)
        assert torch.equal(memory.recall(probes).state, end)
    assert torch.equal(memory.double()(probes.double()), expected)
    assert memory.half()(probes.half()).dtype == torch.float16


def test_mixed_precision_training_reaches_an_encoder(case):
    memory, probes, _ = case
    encoder = torch.nn.Linear(20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        (memory(encoder(probes)) - probes).square().mean().backward()
    assert encoder.weight.grad.isfinite().all()
    assert encoder.weight.grad.abs().sum() > 0


def test_compile_and_export_trace_one_graph(case):
    memory, probes, _ = case
    expected = memory(probes)
    assert torch.equal(torch.compile(memory, fullgraph=True, backend="aot_eager")(probes), expected)
    exported = torch.export.export(
        memory, (probes,), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    assert torch.equal(exported.module()(probes[:5]), expected[:5])


@pytest.mark.filterwarnings("ignore")
def test_onnxruntime_gives_the_same_states(case, tmp_path):
    memory, probes, _ = case
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        memory.eval(), (probes,), tmp_path / "m.onnx", dynamic_shapes=shapes, verbose=False
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    (states,) = session.run(None, {"probes": probes[:7].numpy()})
    assert states.tolist() == memory(probes[:7]).tolist()


def test_a_gpu_recalls_the_same(case, cuda):
    memory, probes, _ = case
    expected = memory.recall(probes).state
    assert torch.equal(memory.to(cuda).recall(probes.to(cuda)).state.cpu(), expected)

"""Each operator equals its plain definition, passes `opcheck`, and stays in traced graphs."""

import io
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import hamtorch as ham
from hamtorch.ops import decompositions
from hamtorch.sparse import convolution, masking, products, threshold

ops = torch.ops.hamtorch
WINDOW = [1, 2], [2, 1], [0, 1], [1, 1]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def layer(batch, trainable):
    offsets = torch.tensor([0, 2, 2, 5])
    sources = torch.tensor([0, 3, 1, 2, 3]).int()
    weights = torch.randn(5, requires_grad=True) if trainable else torch.arange(5).char()
    return torch.randn(*batch, 4, requires_grad=trainable), offsets, sources, weights


def conv_layer(trainable):
    images = torch.randn(2, 4, 5, 2).movedim(3, 1).requires_grad_(trainable)
    return images, *layer((), trainable)[1:]


def levels(count):
    values = torch.arange(count).square().float()
    return values, torch.linspace(-1, 1, count - 1)


def weight_and_mask(is_masked):
    mask = torch.rand(50, 60) < 0.5
    return torch.where(mask | (not is_masked), torch.randn(50, 60), 0), mask


def scale_and_bias():
    return torch.randn(3), torch.randn(3, requires_grad=True)


SAMPLES = {
    "sparse_linear": lambda: (*layer((2, 5), True), *scale_and_bias()),
    "sparse_linear, one row of codes": lambda: (*layer((), False), None, None),
    "sparse_linear_backward": lambda: (torch.randn(3, 9).T, *layer((9,), False), None, *[True] * 3),
    "sparse_linear_backward, to weights": lambda: (
        torch.randn(9, 3),
        *layer((9,), False),
        torch.randn(3),
        False,
        True,
        False,
    ),
    "sparse_conv2d": lambda: (*conv_layer(True), *scale_and_bias(), *WINDOW),
    "sparse_conv2d_backward": lambda: (
        torch.randn(2, 3, 2, 6),
        *conv_layer(False),
        torch.randn(3),
        *[True] * 3,
        *WINDOW,
    ),
    "threshold": lambda: (torch.randn(60, 50).T.requires_grad_(), *levels(4), None),
    "threshold, few fields": lambda: (torch.randn(3, 5).T.requires_grad_(), *levels(2), 2.0),
    "threshold_backward": lambda: (*torch.randn(2, 7, 9).double(), *levels(4), None),
    "threshold_backward, a scalar": lambda: (*torch.randn(2), *levels(2), 0.5),
    "winners": lambda: (torch.randn(9, 4), 1, *layer((), False)[1:], *torch.randn(2, 3)),
    "masked": lambda: (torch.randn(60, 50).T.requires_grad_(), torch.rand(50, 60) < 0.5),
}


@pytest.fixture(params=SAMPLES)
def sample(request):
    return getattr(ops, request.param.partition(",")[0]).default, SAMPLES[request.param]()


def test_opcheck(sample):
    torch.library.opcheck(*sample)


def test_kernels_equal_their_plain_definitions(sample):
    operator, arguments = sample
    copies = [value.clone() if torch.is_tensor(value) else value for value in arguments]
    expected = decompositions()[operator](*copies)
    torch.testing.assert_close(operator(*arguments), expected)
    torch.testing.assert_close(list(arguments), copies)


def test_other_devices_give_the_same(sample):
    operator, arguments = sample
    copies = [value.clone() if torch.is_tensor(value) else value for value in arguments]
    # As the dispatcher would call it.
    with torch._C._AutoDispatchBelowAutograd():
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        torch.testing.assert_close(operator._op_dk(key, *copies), operator(*arguments))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.threshold(torch.ones(3000), torch.ones(2), torch.ones(2), None),
        lambda: ops.threshold(torch.ones(3000), torch.ones(1), torch.ones(0), None),
        lambda: ops.threshold(torch.ones(3000).half(), *levels(2), None),
        lambda: ops.threshold_backward(torch.ones(3), torch.ones(3000), *levels(2), None),
        lambda: ops.threshold_backward(*torch.ones(2, 9), torch.ones(2), torch.ones(5), None),
        lambda: ops.masked(torch.ones(3000), torch.ones(3).bool()),
        lambda: ops.masked(torch.ones(3).half(), torch.ones(3).bool()),
        lambda: ops.masked(torch.ones(3), torch.ones(3)),
    ],
)
def test_tensors_that_do_not_fit_are_refused(call):
    with pytest.raises(ValueError, match="must"):
        call()


def test_the_threshold_passes_gradients_to_learnt_levels():
    inputs = [tensor.requires_grad_() for tensor in (torch.randn(50, 60), *levels(4))]
    expected = torch.autograd.grad(threshold.plain_threshold(*inputs, None).sum(), inputs)
    torch.testing.assert_close(
        torch.autograd.grad(ops.threshold(*inputs, None).sum(), inputs), expected
    )


@pytest.mark.parametrize("is_masked", [True, False])
def test_masking_copies_only_where_it_must(is_masked):
    weight, mask = weight_and_mask(is_masked)
    result = masking.masked_for_product(weight.requires_grad_(), mask)
    assert torch.equal(result, weight * mask)
    assert (result.data_ptr() == weight.data_ptr()) == is_masked
    assert torch.equal(torch.autograd.grad(result, weight, torch.ones(50, 60))[0], mask.float())


@pytest.fixture
def model():
    compact = ham.HebbianLayer.from_linear(nn.Linear(30, 40), fan_in=5).compact(trainable=True)
    return nn.Sequential(compact, ham.MultilevelThreshold((-3, -1, 1, 3), (-0.1, 0, 0.1)))


def operators_in(graph):
    return {str(node.target) for node in graph.nodes if "hamtorch" in str(node.target)}


def assert_trains_alike(traced, model):
    for batch in (70, 3, 200):
        rows = torch.randn(batch, 30, requires_grad=True)
        errors = torch.randn(batch, 40)
        outputs = traced(rows), model(rows)
        assert torch.equal(*outputs)
        leaves = rows, *model.parameters()
        gradients = [torch.autograd.grad(output, leaves, errors) for output in outputs]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_compile_keeps_the_operators_in_one_graph_each_way(model):
    graphs = []

    def record(module, _):
        graphs.append(operators_in(module.graph))
        return torch._functorch.aot_autograd.make_boxed_func(module)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=record)
    assert_trains_alike(torch.compile(model, backend=backend, fullgraph=True, dynamic=True), model)
    assert graphs == [
        {"hamtorch.sparse_linear.default", "hamtorch.threshold.default"},
        {"hamtorch.sparse_linear_backward.default", "hamtorch.threshold_backward.default"},
    ]


def test_a_large_dense_layer_exports_with_its_mask_as_an_operator():
    dense = ham.HebbianLayer(30, 80).prune(fan_in=5)
    nn.init.normal_(dense.weight)
    rows = torch.randn(9, 30)
    program = torch.export.export(dense, (rows,))
    assert operators_in(program.graph) == {"hamtorch.masked.default"}
    output = program.module()(rows)
    torch.testing.assert_close(output, rows @ (dense.weight * dense.mask).T)
    (gradient,) = torch.autograd.grad(output.sum(), dense.weight)
    torch.testing.assert_close(gradient, rows.sum(0) * dense.mask)


def test_inductor_runs_the_operators(model):
    # With no gradient for the bias, inductor has nothing of its own to build.
    model[0].bias.requires_grad_(False)
    rows = torch.randn(70, 30, requires_grad=True)
    torch.compiler.reset()
    # It would otherwise spend seconds on asking a C++ compiler about the processor.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        outputs = torch.compile(model, fullgraph=True, dynamic=True)(rows), model(rows)
        gradients = [torch.autograd.grad(output, rows, output.detach()) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operators_until_they_are_decomposed(strict, model):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (torch.ones(9, 30),), dynamic_shapes=shapes, strict=strict)
    assert len(operators_in(program.graph)) == 2
    assert_trains_alike(program.module(), model)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    plain = program.run_decompositions(decompositions())
    assert not operators_in(plain.graph)
    rows = torch.randn(70, 30)
    for other in (torch.export.load(file), plain):
        assert torch.equal(other.module()(rows), model(rows))


class ConvolutionAndLinear(nn.Module):
    """64 channels to 64, and those to 512 outputs at each pixel, with 4 connections a neuron."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2048))
        self.register_buffer("offsets", torch.arange(0, 2049, 4))
        self.register_buffer("sources", torch.randint(64, (2048,)).int())
        self.register_buffer("scale", torch.rand(512))

    def forward(self, images):
        first = self.offsets[:65], 9 * self.sources[:256], self.weights[:256], self.scale[:64]
        images = convolution.sparse_conv2d(images, *first, None, (3, 3), (2, 2), (1, 1), (1, 1))
        second = self.offsets, self.sources, self.weights, self.scale
        return products.sparse_linear(images.movedim(1, 3), *second, None)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_holds_the_lists_and_runs_dense_products(dynamo, tmp_path):
    model, images = ConvolutionAndLinear().eval(), torch.randn(2, 64, 5, 5)
    path = tmp_path / "sparse.onnx"
    torch.onnx.export(model, (images,), path, dynamo=dynamo, external_data=False, verbose=False)
    assert path.stat().st_size < 4 * 64 * 512
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(images))
    folded = onnx.load(options.optimized_model_filepath).graph
    assert [node.op_type for node in folded.node] == ["Conv", "Transpose", "MatMul"]


def test_compile_keeps_the_convolution_for_any_size():
    model = ConvolutionAndLinear()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((2, 64, 5, 6), (9, 64, 7, 4)):
        images = torch.randn(shape, requires_grad=True)
        outputs = compiled(images), model(images)
        assert torch.equal(*outputs)
        gradients = [torch.autograd.grad(output.sum(), images) for output in outputs]
        torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_importing_ops_registers_every_operator_in_a_fresh_process():
    for name in ham.__all__:
        getattr(ham, name)
    script = "import hamtorch.ops; print(*sorted(map(str, hamtorch.ops.decompositions())))"
    listed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert listed == sorted(map(str, decompositions()))


def test_compiled_transforms_get_the_plain_definition():
    rows, *connections = layer((7,), False)

    def total(row):
        return products.sparse_linear(row, *connections).sum()

    torch.compiler.reset()
    gradients = torch.compile(torch.vmap(torch.func.grad(total)), backend="eager", fullgraph=True)
    assert gradients(rows).tolist() == [[0, 2, 3, 5]] * 7

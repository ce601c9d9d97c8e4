"""Every engine gives the states of the plain torch one."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hamtorch as ham
from hamtorch.nn.engine_choice import choose_engine, kernel_weights, reference_engine
from hamtorch.sparse.cpu_engines import DenseEngine, SparseEngine
from hamtorch.sparse.engines import ThermalNoise, TorchEngine

LEVELS = [(-1, 1), (0, 255), (-4, -1, 1, 4), tuple(range(256)), (-300, 1, 2), (0.25, 0.5)]
# The smallest square layer that is not too small for the kernels, whatever its probes.
LARGE = 65


def random_memory(size, levels, largest, generator, unit=1):
    """Ragged fan-in, with a bias and thresholds that the fields often hit exactly."""
    weight = torch.randint(-largest, largest + 1, (size, size), generator=generator) * float(unit)
    shares = 1.2 * torch.rand(size, 1, generator=generator) - 0.1
    mask = torch.rand(size, size, generator=generator) < shares
    bias = torch.randint(-2, 3, (size,), generator=generator).float()
    thresholds = (torch.arange(len(levels) - 1) - len(levels) // 2 + 1) * largest
    layer = ham.HebbianLayer.from_weight(weight, mask=mask, bias=bias)
    return ham.AssociativeMemory(layer, ham.MultilevelThreshold(levels, thresholds))


def engine_of(memory, probes, **options):
    return choose_engine(memory.layer, memory.threshold, memory.threshold.stairs, probes, **options)


def test_a_small_memory_takes_the_kernels_only_for_steps_that_torch_makes_slowly(generator):
    memory = random_memory(16, (-1, 1), 1, generator)
    probes = ham.random_patterns(2, 16, generator=generator)
    assert type(engine_of(memory, probes)) is TorchEngine
    assert type(engine_of(memory, probes, plain_steps=False)) is SparseEngine


def assert_recalls_as_the_reference(memory, probes, **options):
    def recall():
        return memory.recall(probes, generator=torch.Generator().manual_seed(1), **options)

    with (
        mock.patch("hamtorch.nn.engine_choice.kernel_weights", return_value=None),
        mock.patch("hamtorch.nn.recalling.kernel_weights", return_value=None),
    ):
        expected = recall()
    result = recall()
    assert all(map(torch.equal, (*result, result.distance), (*expected, expected.distance)))


def assert_steps_as_its_modules(memory, probes):
    with torch.no_grad():
        expected = memory.threshold(memory.layer.field(probes))
        assert torch.equal(memory(probes), expected)


@settings(max_examples=60)
@given(
    size=st.integers(LARGE, 100),
    batch=st.sampled_from([1, 3, 4, 17, 64, 130]),
    levels=st.sampled_from(LEVELS),
    largest=st.sampled_from([1, 127]),
    unit=st.sampled_from([1, 0.1]),
    compact=st.booleans(),
    seed=st.integers(0, 999),
)
def test_every_way_to_recall(size, batch, levels, largest, unit, compact, seed):
    generator = torch.Generator().manual_seed(seed)
    dense = random_memory(size, levels, largest, generator, unit)
    memory = dense.compact(8 if unit == 1 else None) if compact else dense
    probes = ham.random_patterns(batch, size, levels, generator=generator)
    known = torch.rand(batch, size, generator=generator) < 0.5
    assert type(engine_of(memory, probes)) is not TorchEngine
    for shift in (0, 0.125):
        assert_steps_as_its_modules(memory, probes + shift)
    for options in (
        {"max_steps": 5},
        {"max_steps": 4, "known": known},
        {"max_steps": 1, "asynchronous": True},
        {"max_steps": 1, "asynchronous": True, "known": known},
        {"max_steps": 2, "temperature": 0.3, "known": known},
        {"max_steps": 1, "temperature": 0.3, "asynchronous": True},
    ):
        assert_recalls_as_the_reference(memory, probes, **options)


@pytest.mark.parametrize("size", [1, 2, 15, 17])
def test_tiny_layers_with_many_probes(size, generator):
    memory = random_memory(size, (-4, -1, 1, 4), 127, generator)
    probes = ham.random_patterns(4100, size, (-4, -1, 1, 4), generator=generator)
    assert isinstance(engine_of(memory, probes), SparseEngine)
    assert_recalls_as_the_reference(memory, probes, max_steps=3)
    assert_recalls_as_the_reference(memory, probes, max_steps=1, asynchronous=True)


@pytest.mark.parametrize("max_steps", [1, 2, 7, 8, 50])
def test_the_loop_in_a_kernel_ends_cycles_as_the_plain_loop_does(max_steps, generator):
    weight = torch.randint(-3, 4, (LARGE, LARGE), generator=generator).float()
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight + weight.T))
    probes = ham.random_patterns(3, LARGE, generator=generator)
    assert not memory.recall(probes).converged.all()
    assert_recalls_as_the_reference(memory, probes, max_steps=max_steps)
    assert_recalls_as_the_reference(memory.compact(), probes, max_steps=max_steps)


def test_a_few_probes_are_recalled_in_one_call(generator):
    pictures = ham.random_patterns(2, 400, (0, 1, 2), generator=generator).view(2, 20, 20)
    memory = ham.AssociativeMemory.from_patterns(pictures).compact()
    probes = ham.corrupt(pictures, 3, generator=generator)
    with mock.patch("hamtorch.nn.recalling.RecallRun", side_effect=AssertionError):
        result = memory.recall(probes)
    assert torch.equal(result.state, pictures) and result.pattern.tolist() == [0, 1]
    for other_shape in (probes[0], probes.flatten(1)[None], probes.mT, probes[:0]):
        assert_recalls_as_the_reference(memory, other_shape)
    memory.threshold.unsorted_thresholds.neg_()
    assert_recalls_as_the_reference(memory, probes)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("top", [2**15 - 1, 2**15])
def test_long_sums_of_large_levels_do_not_overflow(top, rows):
    weight = torch.full((3, 2000), -128.0)
    exact = 2000 * 128.0 * top
    layer = ham.HebbianLayer.from_weight(weight.double(), bias=torch.tensor([0.0, 1, 0]).double())
    threshold = ham.MultilevelThreshold((-top, top), torch.tensor([exact], dtype=torch.float64))
    memory = ham.AssociativeMemory(layer, threshold)
    with torch.no_grad():
        assert memory(torch.full((rows, 2000), -top)).tolist() == [[-top, top, -top]] * rows


def test_a_bias_that_swallows_the_sum_ties_as_in_float64(generator):
    memory = random_memory(LARGE, (-1, 1), 127, generator).compact()
    memory.layer.bias.fill_(2.0**60)
    memory.threshold.unsorted_thresholds.fill_(2.0**60)
    assert_steps_as_its_modules(memory, ham.random_patterns(64, LARGE, generator=generator))


@pytest.mark.parametrize(("size", "batch"), [(33, 140), (200, 300), (2300, 33)])
@pytest.mark.parametrize(("levels", "dtype"), [((0, 1), torch.bool), ((-1, 1), torch.int8)])
def test_counting_bits(size, batch, levels, dtype, generator):
    weight = torch.randint(-1, 2, (size, size), generator=generator).float()
    weight[0], weight[1, :2047], weight[1, 2047:] = 0, 1, 0
    bias = torch.randint(-3, 4, (size,), generator=generator).float()
    bias[1:4] = torch.tensor([0.5 - min(size, 2047), 1e6, -1e6])
    dense = ham.AssociativeMemory(
        ham.HebbianLayer.from_weight(weight, bias=bias), ham.MultilevelThreshold(levels, [0])
    )
    small, probes = dense.compact(1), ham.random_patterns(batch, size, levels, generator=generator)
    probes[0] = 1
    expected = torch.where(probes @ weight.T + bias > 0, levels[1], levels[0])
    assert torch.equal(small.recall(probes.to(dtype), 1).state, expected.to(dtype))
    assert engine_of(small, probes)._counting_plan is not None


@pytest.mark.parametrize("levels", [(-1, 1), (-1, 1, 2)])
def test_float32_is_used_only_where_it_is_right(levels, generator):
    """The true field is ±1/16, which float32 loses from a sum of 8 million."""
    weight = torch.tensor([[8e6, 0.0625, -8e6] + [0.0] * 297]).expand(300, -1)
    threshold = ham.MultilevelThreshold(levels)
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight), threshold)
    probes = ham.random_patterns(64, 300, generator=generator)
    probes[:, 2] = probes[:, 0]
    assert isinstance(engine_of(memory, probes), DenseEngine)
    assert_recalls_as_the_reference(memory, probes, max_steps=1)
    probes[0, 7] = torch.inf
    with torch.no_grad():
        output = memory(probes)
    assert output[0].isnan().all() and torch.equal(output[1:], probes[1:, 1:2].expand(-1, 300))


def test_the_dense_engine_honours_an_order_and_a_temperature(generator):
    memory = random_memory(100, (-1, 1), 127, generator, 0.1)
    probes = ham.random_patterns(130, 100, generator=generator)
    dense = engine_of(memory, probes)
    reference = reference_engine(memory.layer, memory.threshold, memory.threshold.stairs)
    assert isinstance(dense, DenseEngine)
    noise = ThermalNoise(0.01, torch.rand(130, 100, generator=generator))
    for options in ({"order": np.arange(100)}, {"noise": noise}):
        expected = reference.step(probes.double(), **options).float()
        assert torch.equal(dense.step(probes, **options), expected)


@pytest.mark.parametrize("rows", [2, 300])
@pytest.mark.parametrize("compact", [False, True])
def test_weights_that_are_not_finite_never_give_a_level(compact, rows, generator):
    memory = random_memory(LARGE, (-1, 1), 9, generator, 0.1)
    memory = memory.compact(None) if compact else memory
    probes = ham.random_patterns(rows, LARGE, generator=generator)
    for tensor in (memory.layer.weights if compact else memory.layer.weight, memory.layer.bias):
        saved = tensor.detach().clone()
        tensor.data.fill_(torch.nan)
        with torch.no_grad():
            assert memory(probes).isnan().any()
        tensor.data.copy_(saved)


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("compact", [False, True])
def test_every_edit_reaches_the_kernels(compact, rows, generator):
    memory = random_memory(LARGE, (-1, 1), 127, generator, 1 if compact else 0.1)
    memory = memory.compact() if compact else memory
    probes = ham.random_patterns(rows, LARGE, generator=generator)
    for name, tensor in memory.state_dict(keep_vars=True).items():
        before = memory.recall(probes, 1).state
        if name.endswith((".weight", "weights", "sources", "mask", ".bias", "thresholds")):
            with torch.inference_mode():
                tensor.data.copy_(tensor + 30 if len(tensor) == 1 else tensor.flip(0))
                if name.endswith("bias"):
                    tensor.data.mul_(100)
            assert not torch.equal(memory.recall(probes, 1).state, before), name
            assert_steps_as_its_modules(memory, probes)
            assert_recalls_as_the_reference(memory, probes, max_steps=2)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.sources[-1].fill_(LARGE),
        lambda layer: layer.sources[0].fill_(-1),
        lambda layer: layer.offsets[3].fill_(10**9),
        lambda layer: layer.offsets[-1].add_(1),
        lambda layer: setattr(layer, "weights", layer.weights[:-1]),
        lambda layer: setattr(layer, "bias", layer.bias[:-1]),
    ],
)
def test_connections_that_do_not_fit_are_refused(edit, rows, generator):
    memory = random_memory(LARGE, (-1, 1), 127, generator).compact()
    probes = ham.random_patterns(rows, LARGE, generator=generator)
    edit(memory.layer)
    for call in (memory, memory.recall):
        with pytest.raises(ValueError, match="do not fit"):
            call(probes)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("size", [LARGE, 40_000])
def test_a_memory_runs_on_the_int16_sources_of_its_state_dict(size, rows, generator):
    ones = torch.ones(size)
    mirror = ham.Connections(ones.long(), torch.arange(size).flip(0).int(), ones, ones, 0 * ones)
    memory = ham.AssociativeMemory(ham.CompactLayer.from_connections(mirror, 0 * ones, 8))
    probes = ham.random_patterns(rows, size, generator=generator)
    narrow = mirror.sources.short()
    state = memory.state_dict() | {"layer.sources": narrow}
    assert torch.equal(torch.func.functional_call(memory, state, probes), probes.flip(1))
    memory.layer._buffers["sources"] = narrow
    assert torch.equal(memory.recall(probes, 1).state, probes.flip(1))


def test_a_layer_of_another_size_is_refused(generator):
    memory = random_memory(300, (-1, 1), 127, generator)
    memory.layer = random_memory(LARGE, (-1, 1), 127, generator).compact().layer
    for call in (memory, memory.recall):
        with pytest.raises(ValueError, match=str(LARGE)):
            call(torch.ones(300))


def test_small_calls_never_load_numba():
    program = """if True:
        import sys, torch, hamtorch as ham
        memory = ham.AssociativeMemory.from_patterns(ham.random_patterns(2, 40))
        with torch.no_grad():
            for _ in range(30):
                memory(memory.patterns), memory.recall(memory.patterns).pattern
        sys.exit("numba" in sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def step_operator(memory, probes):
    layout = "sparse" if isinstance(memory.layer, ham.CompactLayer) else "masked"
    levels = memory.threshold.stairs
    tensors = probes, *kernel_weights(memory.layer, memory.threshold), levels.values
    operator = getattr(torch.ops.hamtorch, f"{layout}_memory_step").default
    return operator, (*tensors, levels.thresholds, None)


@pytest.fixture(params=["dense", "compact"])
def large_memory(request, generator):
    memory = random_memory(LARGE, (-4, -1, 1, 4), 127, generator)
    return memory.compact() if request.param == "compact" else memory


@pytest.fixture
def probes(generator):
    return ham.random_patterns(5, LARGE, (-4, -1, 1, 4), generator=generator)


def test_the_operators_pass_opcheck_and_equal_their_definitions(large_memory, probes):
    operator, arguments = step_operator(large_memory, probes.requires_grad_())
    torch.library.opcheck(operator, arguments)
    plain = ham.ops.decompositions()[operator]
    for rows in (probes, probes / 3, probes / 0):
        output = operator(rows, *arguments[1:])
        torch.testing.assert_close(output, plain(rows, *arguments[1:]), equal_nan=True)
    inputs = [probes, *large_memory.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(operator(*arguments).square().sum(), inputs),
        torch.autograd.grad(large_memory(probes).square().sum(), inputs),
    )


def test_compile_and_export_keep_the_kernel(large_memory, probes):
    operator, _ = step_operator(large_memory, probes)
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph.graph)
        return graph

    torch.compiler.reset()
    program = torch.export.export(
        large_memory, (probes,), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    with torch.no_grad():
        expected = large_memory(probes)
        compiled = torch.compile(large_memory, fullgraph=True, backend=record)
        assert torch.equal(compiled(probes), expected)
        assert torch.equal(program.module()(probes[:3]), expected[:3])
    for graph in (*graphs, program.graph):
        assert operator in [node.target for node in graph.nodes]


def test_recall_in_a_compiled_function_keeps_its_engine(large_memory, probes):
    torch.compiler.reset()
    expected = copy.deepcopy(large_memory.recall(probes))
    recall = torch.compile(lambda rows: large_memory.recall(-rows), backend="eager")
    with mock.patch("hamtorch.nn.engine_choice.reference_engine", side_effect=AssertionError):
        result = recall(-probes)
    assert all(map(torch.equal, (*result, result.pattern), (*expected, expected.pattern)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [None, 3.0])
@pytest.mark.parametrize("levels", [(-1, 1), (-4, -1, 2, 9)])
def test_the_threshold_kernel_equals_the_formula(levels, scale, dtype, generator):
    threshold = ham.MultilevelThreshold(levels, scale=scale)
    field = torch.randint(-12, 13, (3, 13, 130), generator=generator).to(dtype) / 2
    errors = torch.randn(field.shape, generator=generator, dtype=dtype)

    def output_and_gradient(fields, errors):
        output = threshold(fields := fields.clone().requires_grad_())
        return output, *torch.autograd.grad(output, fields, errors)

    # Each third is too small for the kernel.
    parts = zip(*map(output_and_gradient, field, errors), strict=True)
    torch.testing.assert_close(output_and_gradient(field, errors), tuple(map(torch.stack, parts)))
    field[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert threshold(field)[0, 0, :3].nan_to_num(7).tolist() == [7, levels[-1], levels[0]]


@pytest.mark.parametrize("under_the_mask", [0, 5, torch.nan])
def test_the_mask_kernel_equals_the_formula(under_the_mask, generator):
    layer = ham.HebbianLayer(130, 90, generator=generator).prune(fan_in=9)
    layer.weight.data[-1, ~layer.mask[-1]] = under_the_mask
    before, rows = layer.weight.detach().clone(), torch.randn(4, 130, generator=generator)
    for second in (False, True):
        outputs = layer(rows), rows @ layer.masked_weight.T
        found, expected = (
            torch.autograd.grad(each.square().sum(), layer.weight, create_graph=second)
            for each in outputs
        )
        torch.testing.assert_close((outputs[0], found), (outputs[1], expected))
    with torch.no_grad():
        torch.testing.assert_close(layer(rows), outputs[1])
    torch.testing.assert_close(layer.weight.detach(), before, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("rows", [1, 200])
def test_casts_and_autocast_change_nothing(dtype, rows, generator):
    memory = random_memory(LARGE, (-1, 1), 127, generator, 0.5)
    probes = ham.random_patterns(rows, LARGE, generator=generator)
    expected = memory.recall(probes, 2).state
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(memory.recall(probes, 2).state, expected)
    for cast in (memory.compact(trainable=True).to(dtype), memory.to(dtype)):
        assert torch.equal(cast.recall(probes.to(dtype), 2).state, expected.to(dtype))
        assert_steps_as_its_modules(cast, probes)

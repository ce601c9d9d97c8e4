"""Every engine gives the states of the plain torch one."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hamtorch as ham
from hamtorch.nn.engine_choice import fast_engine
from hamtorch.sparse.engines import DenseEngine

LEVELS = [(-1, 1), (0, 255), (-4, -1, 1, 4), tuple(range(256)), (-300, 1, 2), (0.25, 0.5)]


def random_memory(size, levels, largest, generator, unit=1):
    """Ragged fan-in, with a bias and thresholds that the fields often hit exactly."""
    weight = torch.randint(-largest, largest + 1, (size, size), generator=generator) * float(unit)
    mask = torch.rand(size, size, generator=generator) < torch.rand(size, 1, generator=generator)
    bias = torch.randint(-2, 3, (size,), generator=generator).float()
    edges = (torch.arange(len(levels) - 1) - len(levels) // 2 + 1) * largest
    layer = ham.HebbianLayer.from_weight(weight, mask=mask, bias=bias)
    return ham.AssociativeMemory(layer, ham.MultilevelThreshold(levels, edges))


def assert_recalls_as_the_reference(memory, probes, **options):
    def recall():
        return memory.recall(probes, generator=torch.Generator().manual_seed(1), **options)

    with mock.patch("hamtorch.nn.recalling.fast_engine", return_value=None):
        expected = recall()
    assert all(map(torch.equal, recall(), expected))


@settings(max_examples=60)
@given(
    size=st.integers(1, 90),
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
    for shift in (0, 0.125):
        expected = dense(probes + shift)
        with torch.no_grad():
            assert torch.equal(memory(probes + shift), expected)
    for options in (
        {"max_steps": 5},
        {"max_steps": 4, "known": known},
        {"max_steps": 1, "asynchronous": True},
        {"max_steps": 1, "asynchronous": True, "known": known},
        {"max_steps": 2, "temperature": 0.3, "known": known},
        {"max_steps": 1, "temperature": 0.3, "asynchronous": True},
    ):
        assert_recalls_as_the_reference(memory, probes, **options)


@pytest.mark.parametrize(("size", "batch"), [(33, 40), (200, 300), (2300, 33)])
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
    assert fast_engine(small.layer, small.threshold, probes)._counters is not None


def test_float32_is_used_only_where_it_is_right(generator):
    """The true field is ±1/16, which float32 loses from a sum of 8 million."""
    weight = torch.tensor([[8e6, 0.0625, -8e6] + [0.0] * 297]).expand(300, -1)
    memory = ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight))
    probes = ham.random_patterns(64, 300, generator=generator)
    probes[:, 2] = probes[:, 0]
    assert isinstance(fast_engine(memory.layer, memory.threshold, probes), DenseEngine)
    with torch.no_grad():
        assert torch.equal(memory(probes), probes[:, 1:2].expand(-1, 300))
    assert_recalls_as_the_reference(memory, probes, max_steps=1)


def test_weights_that_are_not_finite_never_give_a_level(generator):
    memory = ham.AssociativeMemory.from_patterns(ham.random_patterns(2, 30, generator=generator))
    memory.layer.weight.data[0, 1] = torch.nan
    with torch.no_grad():
        assert memory(memory.patterns)[:, 0].isnan().all()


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

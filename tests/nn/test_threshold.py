import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hamtorch as ham


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=6, unique=True), st.booleans())
def test_output_counts_the_thresholds_below_and_ties_go_down(edges, training):
    edges = sorted(edges)
    levels = [0.1 * place**2 for place in range(len(edges) + 1)]
    threshold = ham.MultilevelThreshold(levels, edges).train(training)
    fields = torch.arange(-10, 10, 0.5, requires_grad=True)
    expected = [levels[sum(edge < field for edge in edges)] for field in fields.tolist()]
    assert torch.equal(threshold(fields), torch.tensor(expected))


def test_nan_stays_nan_and_infinity_saturates():
    for threshold in (ham.MultilevelThreshold(), ham.MultilevelThreshold((-1, 0, 1))):
        output = threshold(
            torch.tensor([torch.nan, torch.inf, -torch.inf, 5.0], requires_grad=True)
        )
        assert output[0].isnan()
        assert output[1:].tolist() == [1, -1, 1]


@pytest.mark.parametrize("size", [1, 100, 1e5])
@pytest.mark.parametrize("levels", [(-1, 1), (-4, -1, 1, 4)])
def test_a_layer_upstream_learns_whatever_the_size_of_the_fields(size, levels, generator):
    inputs = torch.randn(6, 16, generator=generator)
    targets = ham.random_patterns(6, 5, levels, generator=generator)
    threshold = ham.MultilevelThreshold(levels, [0] if len(levels) == 2 else [-size, 0, size])
    weight = torch.randn(16, 5, generator=generator).requires_grad_()
    optimizer = torch.optim.Adam([weight], 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        (threshold(size * inputs @ weight) - targets).square().sum().backward()
        optimizer.step()
    assert torch.equal(threshold(size * inputs @ weight), targets)


def test_the_surrogate_slope_by_hand():
    field = torch.tensor([0.0, 10], requires_grad=True)
    ham.MultilevelThreshold(scale=10)(field).sum().backward()
    assert field.grad.tolist() == pytest.approx([0.1, 0.025])


def test_learnt_thresholds_move_to_the_data_and_stay_ordered():
    fields = torch.linspace(-5, 5, 101)
    wanted = ham.MultilevelThreshold((0, 1, 2), (-0.25, 3.05))(fields)
    threshold = ham.MultilevelThreshold((0, 1, 2), (-2, 2), learnable=True)
    optimizer = torch.optim.SGD(threshold.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        (threshold(fields) - wanted).square().sum().backward()
        optimizer.step()
    assert threshold.thresholds.tolist() == pytest.approx([-0.25, 3.05], abs=0.06)
    threshold.unsorted_thresholds.data = torch.tensor([3.0, -1])
    assert threshold(torch.tensor([-2.0, 0, 4])).tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("learnable", [False, True])
def test_casts_keep_thresholds_exact(dtype, learnable):
    threshold = ham.MultilevelThreshold((0, 1, 2049), (301, 2**30 + 1), learnable=learnable).to(
        dtype
    )
    assert threshold.thresholds.tolist() == [301, 2**30 + 1]
    assert threshold(torch.tensor([301, 302, 2**30 + 1, 2**30 + 2]).double()).tolist() == [
        0,
        1,
        1,
        2049,
    ]


@pytest.mark.parametrize("thresholds", [(1, 0), (0, 0), (0,), (0, torch.inf)])
def test_bad_thresholds_are_refused(thresholds):
    with pytest.raises(ValueError, match="thresholds"):
        ham.MultilevelThreshold((0, 1, 2), thresholds)

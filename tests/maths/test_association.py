import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention as attention

import hamtorch as ham
from hamtorch.maths import association


def operands(batch=(2,), queries=5, keys=7, size=4, out=3):
    shapes = (queries, size), (keys, size), (keys, out)
    return [
        torch.randn(*batch, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes
    ]


def assert_same_with_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    direction = torch.randn_like(found)
    gradients = (torch.autograd.grad(output, inputs, direction) for output in (found, expected))
    torch.testing.assert_close(*gradients)


def test_a_case_worked_by_hand():
    keys, values = torch.eye(2), torch.tensor([[4.0], [8.0]])
    query = torch.tensor([math.log(3), 0])
    output, weights = ham.associate(query, keys, values, beta=1, return_weights=True)
    assert weights.tolist() == pytest.approx([0.75, 0.25])
    assert output.tolist() == pytest.approx([5])
    assert ham.associate(query, keys, values, top=1).tolist() == [4]
    # The first step leaves (0.75, 0.25).
    second = ham.associate(query, keys, values, beta=1, steps=2)
    assert second.tolist() == pytest.approx([4 + 4 / (1 + math.exp(0.5))])


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (2, 1, 2)])
@pytest.mark.parametrize("beta", [None, 2.5])
@pytest.mark.parametrize("masks", ["none", "keys", "pairs"])
def test_it_is_attention(batch, beta, masks):
    inputs = operands(batch)
    mask = torch.rand(*batch, 5 if masks == "pairs" else 1, 7) < (2 if masks == "none" else 0.6)
    mask[..., 0, :] &= masks != "pairs"
    ours = {"none": None, "keys": mask.squeeze(-2), "pairs": mask}[masks]
    output, weights = ham.associate(*inputs, beta, mask=ours, return_weights=True)
    torch.testing.assert_close(weights @ inputs[2], output)
    for found in (output, ham.associate(*inputs, beta, mask=ours)):
        assert_same_with_gradients(found, attention(*inputs, mask, scale=beta), inputs)


@pytest.mark.parametrize("count", [3, 7, 203])
@pytest.mark.parametrize("shared", [False, True])
def test_top_is_attention_to_the_best_real_keys(count, shared):
    queries = operands()[0]
    _, keys, values = operands(() if shared else (2,), keys=count)
    is_real = torch.rand(2, count) < 0.7
    scores = (queries @ keys.mT).masked_fill(~is_real[:, None], -math.inf)
    is_best = (scores >= scores.sort().values[..., -3, None]) & is_real[:, None]
    found, weights = ham.associate(queries, keys, values, top=3, mask=is_real, return_weights=True)
    assert torch.equal(weights > 0, is_best)
    expected = attention(queries, keys.expand(2, -1, -1), values.expand(2, -1, -1), is_best)
    assert_same_with_gradients(found, expected, (queries, keys, values))


@given(seed=st.integers(0, 999), beta=st.floats(0.05, 20), top=st.sampled_from([None, 1, 4]))
def test_energy_never_rises(seed, beta, top):
    torch.manual_seed(seed)
    queries, keys, _ = operands((), queries=9, keys=12)

    def energy(states):
        best = (beta * states @ keys.T).topk(top or 12).values
        return states.square().sum(1) / 2 - best.logsumexp(1) / beta

    states = [ham.associate(queries, keys, beta=beta, top=top, steps=n) for n in range(1, 6)]
    changes = torch.stack([energy(state) for state in (queries, *states)]).diff(dim=0)
    assert changes.max() < 1e-9 and changes[0].max() < 0
    torch.testing.assert_close(states[3], ham.associate(states[2], keys, beta=beta, top=top))


@pytest.mark.parametrize("options", [{}, {"top": 2}, {"top": 1, "steps": 2}, {"steps": 3}])
def test_second_derivatives_reach_beta_too(options):
    beta = torch.tensor([0.7, 1.3], dtype=torch.float64).view(2, 1, 1).requires_grad_()
    inputs = *operands(queries=2, keys=3, size=2, out=1), beta
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *tensors: ham.associate(*tensors, **options), inputs, fast_mode=True)


@pytest.mark.parametrize("batch", [(2,), (2, 1)])
@pytest.mark.parametrize("options", [{}, {"top": 1}, {"top": 9}, {"steps": 2}])
def test_padding_may_hold_anything_and_an_empty_row_gives_zeros(batch, options):
    queries, keys, values = inputs = operands(batch, keys=70)
    is_real = (torch.arange(70) < torch.tensor([[4], [0]])).view(*batch, 70)
    padded = (tensor.where(is_real[..., None], math.nan) for tensor in (keys, values))
    found = ham.associate(queries, *padded, mask=is_real.long(), **options)
    alone = ham.associate(queries[0], keys[0, ..., :4, :], values[0, ..., :4, :], **options)
    assert_same_with_gradients(found, torch.stack([alone, 0 * alone]), inputs)


def test_a_learned_beta_follows_the_operands_precision():
    rows = torch.ones(2, 3, dtype=torch.bfloat16)
    assert ham.associate(rows, rows, beta=torch.ones(1)).dtype == torch.bfloat16


@given(count=st.integers(1, 700), top=st.integers(1, 6), levels=st.sampled_from([3, 10**6]))
def test_top_indices_finds_what_sorting_does(count, top, levels):
    scores, top = torch.randint(levels, (4, count)).float(), min(top, count)
    scores[0, -1] = levels
    indices = association.top_indices(scores, top)
    assert indices.sort().values.diff().all()
    assert torch.equal(scores.gather(1, indices).sort().values, scores.sort().values[:, -top:])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"keys": torch.ones(2, 7, 3)}, r"must have shapes .* got \(2, 5, 4\), \(2, 7, 3\)"),
        ({"values": torch.ones(2, 6, 3)}, "must have shapes"),
        ({"keys": torch.ones(2, 7, 4).long()}, "keys must be a floating-point tensor"),
        ({"mask": torch.zeros(2, 7)}, "mask must be a boolean tensor"),
        ({"mask": torch.ones(5, 7).bool()}, r"mask must have shape \(2, 7\) or \(2, 5, 7\)"),
        ({"top": 0}, "top must be"),
        ({"steps": 0}, "steps must be"),
        ({"beta": -1}, "beta must be"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        ham.associate(**{"queries": torch.ones(2, 5, 4), "keys": torch.ones(2, 7, 4)} | change)

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hamtorch as ham
from hamtorch.maths.dynamics import settle
from hamtorch.maths.margin import margin_loss, noise_moments
from hamtorch.maths.masks import other_neurons, strongest
from hamtorch.maths.priors import prior_weight
from hamtorch.maths.staircase import soft_staircase
from hamtorch.patterns.levels import Levels


def test_storkey_matches_its_definition(generator):
    patterns, size = ham.random_patterns(4, 6, generator=generator).double(), 6
    weight = np.zeros((size, size))
    for v in patterns.numpy():
        old = weight.copy()
        for i, j in itertools.permutations(range(size), 2):
            h_ij, h_ji = (
                sum(old[a, k] * v[k] for k in range(size) if k not in (i, j)) for a in (i, j)
            )
            weight[i, j] += (v[i] * v[j] - v[i] * h_ji - h_ij * v[j]) / size
    assert prior_weight("storkey", patterns).numpy() == pytest.approx(size * weight)


def test_covariance_is_the_scatter_matrix(generator):
    patterns = ham.random_patterns(5, 4, (0, 1, 3), generator=generator).double()
    assert prior_weight("covariance", patterns).numpy() == pytest.approx(4 * np.cov(patterns.T))


@given(st.integers(1, 11), st.integers(0, 99))
def test_strongest_keeps_exactly_the_largest_despite_ties(keep, seed):
    weight = torch.randint(-2, 3, (2, 12, 12), generator=torch.Generator().manual_seed(seed))
    allowed = other_neurons(torch.arange(12), 12)
    mask = strongest(weight.float(), allowed, keep)
    assert (mask.sum(-1) == keep).all()
    assert not (mask & ~allowed).any()
    weakest_kept = weight.abs().masked_fill(~mask, 9).amin(-1)
    assert (weakest_kept >= (weight.abs() * (allowed & ~mask)).amax(-1)).all()


def test_ties_favour_no_input():
    mask = strongest(torch.ones(200, 200), other_neurons(torch.arange(200), 200), 10)
    assert mask.sum(0).max() <= 20


@given(st.integers(0, 999), st.integers(1, 9))
def test_settle_equals_a_plain_loop_on_any_map(seed, max_steps):
    following = torch.randint(8, (8,), generator=torch.Generator().manual_seed(seed))
    end = settle(lambda state, _: following[state], torch.arange(8).view(8, 1), max_steps)
    for probe in range(8):
        state, steps = probe, 0
        while steps < max_steps and following[state] != state:
            state, steps = int(following[state]), steps + 1
        found = int(end.state[probe]), int(end.steps[probe]), bool(end.converged[probe])
        assert found == (state, steps, following[state] == state)


def test_soft_staircase_is_the_thesis_sigmoid_and_passes_through_the_levels():
    field = torch.linspace(-6, 6, 25)
    sigmoid = (1 - torch.exp(-field)) / (1 + torch.exp(-field))
    assert torch.allclose(soft_staircase(field, Levels.listed((-1, 1))), sigmoid, atol=1e-6)
    levels = Levels.listed((0, 1, 5), (0, 100))
    output = soft_staircase(torch.tensor([-50.0, 0, 50, 100, 150]), levels)
    assert output.tolist() == pytest.approx([0, 0.5, 1, 3, 5])


def test_noise_moments_match_enumeration():
    levels = torch.tensor([-3.0, -1, 2, 3])
    moves = torch.full((4, 4), 0.1).fill_diagonal_(0.7)
    shrink, shift, spread = noise_moments(Levels.listed(levels), 0.3)
    assert torch.allclose(moves @ levels, shrink * levels + shift, atol=1e-6)
    assert spread**2 == pytest.approx(float((moves @ levels**2 - (moves @ levels) ** 2).mean()))


def test_margin_loss_is_minus_c_and_has_its_gradient():
    levels = Levels.listed((-1, 1)).to(torch.float64)
    inputs, targets = (
        torch.tensor([[1.0, 1], [-1, 1]]).double(),
        torch.tensor([[1.0], [-1]]).double(),
    )

    def loss(weight, sharpness=4.0):
        return margin_loss(weight, None, inputs, targets, levels, 0.1, sharpness)

    weight = torch.tensor([[4.0, 3]], dtype=torch.float64, requires_grad=True)
    # The worst mean field is 0.8 × (4 - 3), and its deviation is 5 × sqrt(4 × 0.1 × 0.9).
    assert loss(weight, sharpness=1000).item() == pytest.approx(-0.8 / 3)
    # It ignores the size of the weights, so its gradient has no part along them.
    (gradient,) = torch.autograd.grad(loss(weight, 1000).sum(), weight)
    step = torch.tensor([[1e-6, 0]]).double()
    slope = (loss(weight + step, 1000) - loss(weight - step, 1000)).item() / 2e-6
    assert gradient[0, 0].item() == pytest.approx(slope, rel=1e-5)
    assert (gradient * weight).sum().item() == pytest.approx(0, abs=1e-9)

import copy

import pytest
import torch
from torch import nn

import hamtorch as ham


def test_it_is_sparse_adam_on_a_table_and_adamw_elsewhere():
    ours = nn.Sequential(nn.Embedding(20, 3, sparse=True), nn.Linear(3, 2)).double()
    theirs = copy.deepcopy(ours)
    # The two of torch's add `eps` at different points.
    options = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-14}
    groups = [{"params": ours[0].parameters()}, {"params": ours[1].parameters(), "weight_decay": 1}]
    lazy = ham.LazyAdam(groups, **options)
    others = (
        torch.optim.SparseAdam(theirs[0].parameters(), **options),
        torch.optim.AdamW(theirs[1].parameters(), weight_decay=1, **options),
    )
    for step, rows in enumerate(torch.randint(20, (6, 9))):
        for model in (ours, theirs):
            model.zero_grad()
            model(rows).square().sum().backward()
        for optimizer in (lazy, *others):
            optimizer.step()
        if step == 2:
            state, lazy = lazy.state_dict(), ham.LazyAdam(lazy.param_groups)
            lazy.load_state_dict(copy.deepcopy(state))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_closure_runs_with_gradients_and_other_sparsity_is_refused():
    weight = nn.Parameter(torch.ones(2, 2))
    optimizer = ham.LazyAdam([weight], lr=0.5)
    assert optimizer.step(lambda: weight.sum().backward() or 7) == 7
    torch.testing.assert_close(weight.detach(), torch.full((2, 2), 0.5))
    weight.grad = weight.grad.to_sparse()
    with pytest.raises(ValueError, match="sparse in their rows"):
        optimizer.step()


def test_strided_weights_and_gradients_move_downhill():
    whole, gradient = torch.zeros(4, 10), torch.randn(5, 4).T
    weights = nn.Parameter(whole[:, :5]), nn.Parameter(torch.zeros(4, 5))
    for weight in weights:
        weight.grad = gradient
    ham.LazyAdam(weights).step()
    assert all(torch.equal(weight.sign(), -gradient.sign()) for weight in weights)
    assert not whole[:, 5:].any()

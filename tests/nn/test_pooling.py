import pytest
import torch
from torch.nn.functional import rms_norm
from torch.nn.functional import scaled_dot_product_attention as attention

import hamtorch as ham


def test_each_query_attends_to_the_real_items():
    pooling, items = ham.MemoryPooling(4, queries=3), torch.randn(3, 6, 4, requires_grad=True)
    torch.nn.init.normal_(pooling.queries)
    is_real = torch.arange(6) < torch.tensor([[6], [2], [0]])
    pooled = pooling(items + torch.where(is_real, 0, torch.nan)[..., None], mask=is_real)
    for row, bag in zip(pooled, (items[0], items[1, :2]), strict=False):
        torch.testing.assert_close(
            row, attention(pooling.queries, rms_norm(bag, (4,)), bag).flatten()
        )
    assert pooled[2].tolist() == [0] * 12
    pooled.sum().backward()
    assert pooling.queries.grad.isfinite().all() and pooling.queries.grad.all()
    assert items.grad.isfinite().all() and torch.equal(items.grad.any(2), is_real)


def test_it_learns_to_find_the_marked_item():
    pooling = ham.MemoryPooling(16)
    optimizer = torch.optim.Adam(pooling.parameters(), 0.1)
    for _ in range(60):
        items = torch.randn(32, 10, 16)
        items[:, 3, :4] = 4
        optimizer.zero_grad()
        loss = (pooling(items) - items[:, 3]).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 0.05


def test_wrong_shapes_are_named():
    pooling = ham.MemoryPooling(4)
    with pytest.raises(ValueError, match=r"items must have shape \(\*, count, 4\)"):
        pooling(torch.ones(2, 4, 5))
    for mask in (torch.ones(5, 2).bool(), [[True] * 5] * 2):
        with pytest.raises(ValueError, match=r"mask must be a tensor of shape \(2, 5\)"):
            pooling(torch.ones(2, 5, 4), mask)

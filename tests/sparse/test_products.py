import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hamtorch.sparse.products import TiledMatrix, plain_product, sparse_product
from hamtorch.sparse.snapshots import cached


def ragged(out, size, generator, dtype=torch.float32):
    mask = torch.rand(out, size, generator=generator) < torch.rand(out, 1, generator=generator)
    weight = torch.randn(out, size, generator=generator, dtype=dtype) * mask
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
    return weight, mask, offsets, mask.nonzero()[:, 1].short()


@given(
    out=st.integers(1, 70),
    size=st.integers(1, 70),
    batch=st.sampled_from([0, 1, 5, 17, 64, 150]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    product=st.sampled_from([sparse_product, plain_product]),
)
def test_products_and_gradients_equal_the_dense_ones(out, size, batch, dtype, product):
    generator = torch.Generator().manual_seed(out * size)
    weight, mask, offsets, sources = ragged(out, size, generator, dtype)
    rows = torch.randn(batch, size, generator=generator, dtype=dtype, requires_grad=True)
    errors = torch.randn(batch, out, generator=generator, dtype=dtype)
    kept = weight[mask].requires_grad_()
    sums = product(rows, offsets, sources, kept)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(sums, rows @ weight.T, **close)
    with torch.no_grad():
        torch.testing.assert_close(product(rows, offsets, sources, kept), sums, **close)
    if mask.any():
        to_rows, to_weights = torch.autograd.grad(sums, (rows, kept), errors)
        torch.testing.assert_close(to_rows, errors @ weight, **close)
        torch.testing.assert_close(to_weights, (errors.T @ rows)[mask], **close)


def test_second_derivatives_and_batched_gradients(generator):
    weight, mask, offsets, sources = ragged(4, 5, generator, torch.float64)
    given = torch.randn(3, 5, generator=generator).double(), weight[mask]

    def product(rows, kept):
        return sparse_product(rows, offsets, sources, kept)

    given = [each.requires_grad_() for each in given]
    assert torch.autograd.gradcheck(product, given, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, given)


@pytest.mark.parametrize(
    ("offsets", "sources"),
    [([0, 2], [0, 3]), ([0, 3], [0, 1]), ([0, 3, 2], [0, 1]), ([0, 1], [-1])],
)
def test_lists_that_point_outside_are_refused(offsets, sources):
    with pytest.raises(ValueError, match="do not fit"):
        TiledMatrix(torch.tensor(offsets), torch.tensor(sources).short(), 3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_children_get_the_same_sums(generator):
    weight, mask, offsets, sources = ragged(200, 200, generator)
    rows, kept, threads = (
        torch.randn(130, 200, generator=generator),
        weight[mask],
        torch.get_num_threads(),
    )

    def sums(_=None):
        return sparse_product(rows, offsets, sources, kept).numpy().tobytes()

    torch.set_num_threads(2)
    try:
        expected = sums()
        with ThreadPoolExecutor(3) as pool:
            assert set(pool.map(sums, range(12))) == {expected}
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(sums() != expected), daemon=True
        )
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        torch.set_num_threads(threads)


def test_remembered_work_follows_edits_that_torch_does_not_count():
    owner, values, builds = torch.nn.Identity(), torch.zeros(3), []

    def total():
        return cached(owner, "sum", [values], lambda: builds.append(1) or float(values.sum()))

    assert (total(), total(), len(builds)) == (0, 0, 1)
    values.data[1] = 2
    assert total() == 2
    values.numpy()[2] = 3
    assert (total(), total(), len(builds)) == (5, 5, 3)

"""Which casts keep every value."""

import pytest
import torch

from hamtorch.patterns.precision import survives


@pytest.mark.parametrize(
    ("value", "source", "target", "expected"),
    [
        (2**53, torch.long, torch.float64, True),
        (2**53 + 1, torch.long, torch.float64, False),
        (2**60 + 1, torch.long, torch.float32, False),
        (127, torch.uint8, torch.int8, True),
        (200, torch.uint8, torch.int8, False),
        (0.5, torch.float64, torch.float16, True),
        (0.1, torch.float64, torch.float32, False),
    ],
)
def test_a_value_survives_only_a_dtype_that_holds_it(value, source, target, expected):
    assert survives(torch.tensor([value], dtype=source), target) is expected

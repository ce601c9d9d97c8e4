"""Rounding a layer's weights to few bits in every forward pass, so that it trains for them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hamtorch.nn.module import ExactModule
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.rounding import check_bits, code_range, nearest_codes


class _StraightThrough(torch.autograd.Function):
    """`nearest_codes`, whose gradient passes unless it would take a weight further out of range.

    Such weights would grow without end, and the step with them, until the rest round to zero.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, bits: int) -> Tensor:
        return nearest_codes(values, bits)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        values, ctx.bits = inputs
        ctx.save_for_backward(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (values,) = ctx.saved_tensors
        low, high = code_range(ctx.bits)
        excess = values - values.clamp(low - 0.5, high + 0.5)
        return gradient.masked_fill(gradient * excess < 0, 0), None


class WeightRounding(ExactModule):
    """codes = round(weights / step), with a straight-through gradient.

    The layer has one step, which follows the mean magnitude of its weights. So neurons of equal
    scale keep a common unit, in which a chip compares their sums without multiplying.

    Args:
        bits: The bits of a code.
        relative_step: The step, over the mean magnitude of the weights.
        device: Where the tensors live.
    """

    bit_width: Tensor
    relative_step: Tensor

    def __init__(
        self, bits: int = 8, relative_step: float = 1.0, device: torch.device | None = None
    ) -> None:
        super().__init__()
        # Compiled code cannot branch on a buffer, so this mirrors the one that states hold.
        self.bits = check_bits(bits)
        self.register_buffer("bit_width", torch.tensor(self.bits, device=device))
        self.register_buffer("relative_step", torch.tensor(relative_step, device=device))

    def forward(self, weights: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The codes (connections,) of `weights`, and each neuron's `scale` (out,) for those."""
        weights = weights.to(scale.dtype)
        # A wide sum gives the same step on any device and number of threads.
        total = weights.abs().sum(dtype=field_dtype(weights.device))
        step = (total / weights.shape[0] * self.relative_step).to(scale.dtype)
        # A NaN among the weights stays in the step, and so shows in the scale.
        step = torch.where(total == 0, 1, step)
        return self._codes(weights / step), scale * step

    def _codes(self, values: Tensor) -> Tensor:
        if torch.jit.is_tracing():
            # A trace cannot save a custom function, so there every gradient passes.
            return nearest_codes(values.detach(), self.bits) + (values - values.detach())
        to_codes = _StraightThrough.apply if values.requires_grad else nearest_codes
        return to_codes(values, self.bits)

    def extra_repr(self) -> str:
        return f"bits={self.bits}"

    def _state_error(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        bit_width = state.get(prefix + "bit_width", self.bit_width)
        try:
            if not bit_width.is_meta:
                check_bits(int(bit_width))
        except ValueError as error:
            return f"{prefix}{error}"
        return None

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        _, missing_keys, _, errors = args
        if self._refuses_state(state, prefix, missing_keys, errors):
            return
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if not self.bit_width.is_meta:
            self.bits = int(self.bit_width)

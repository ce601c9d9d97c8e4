"""The second-order layer."""

import math
from typing import Self

import torch
from torch import Tensor

from hamtorch.maths.fields import pair_products
from hamtorch.maths.masks import prune_mask
from hamtorch.maths.priors import hebb
from hamtorch.nn.masked import MaskedLayer, check_dense_fits, inputs_and_targets
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.support.checks import check_integer


class QuadraticLayer(MaskedLayer):
    """A pruned second-order layer: h_i = sum over j != k of T_ijk x_j x_k, plus a bias.

    T is symmetric in j and k, so `weight` and `mask` hold each pair j < k once and have shape
    (out_features, in_features × (in_features - 1) / 2). One pair is one connection. With Hebbian
    weights on ±1 patterns v, the field is the sum over patterns of v_i ((v·x)² - N).

    Args:
        in_features: The size of an input.
        out_features: The number of neurons; by default the same, and auto-associative.
        bias: Whether to learn a bias.
        device: Where the tensors live.
        dtype: The dtype of the weights.
        generator: The source of the random weights; torch's default if None.

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).

    Example:
        >>> layer = QuadraticLayer.from_patterns([[1, 1, -1]])
        >>> layer(torch.tensor([1.0, 1.0, -1.0])).tolist()
        [6.0, 6.0, -6.0]
    """

    kind = "quadratic"
    order = 2

    @staticmethod
    def _feature_count(size: int) -> int:
        return math.comb(check_integer("in_features", size, 2), 2)

    @classmethod
    def from_patterns(
        cls,
        patterns: Values,
        *,
        targets: Values | None = None,
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
        ensemble: bool = False,
    ) -> Self:
        """Build a layer with T_ijk = sum over patterns of v_i v_j v_k, and prune it.

        The arguments are those of `HebbianLayer.from_patterns`; `fan_in` counts pairs.

        Shape:
            patterns (count, in_features) and targets (count, out_features).
        """
        given, wanted = inputs_and_targets(patterns, targets, ensemble)
        pairs = math.comb(check_integer("the size of a pattern", given.shape[-1], 2), 2)
        check_dense_fits(pairs * max(wanted[..., 0, :].numel(), given[..., 0].numel()))
        inputs = given.to(field_dtype(given.device))
        weight = hebb(pair_products(inputs), wanted.to(inputs))
        every = torch.ones((), dtype=torch.bool, device=weight.device)
        mask = prune_mask(
            weight, every, pairs, min_weight=min_weight, fan_in=fan_in, density=density
        )
        weight = weight.to(holding_dtype(weight, given.dtype))
        return cls._from_tensors(given.shape[-1], targets is None, weight, mask)

    def features(self, input: Tensor) -> Tensor:
        """Each pair's product, doubled to stand for both of its orders: (*, in) to (*, pairs)."""
        return 2 * pair_products(input)

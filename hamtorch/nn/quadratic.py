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
        >>> import torch
        >>> import hamtorch as ham
        >>> layer = ham.QuadraticLayer.from_patterns([[1, 1, -1]])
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

        Args:
            patterns: Shape (count, in_features).
            targets: Shape (count, out_features), for a hetero-associative layer.
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest pairs, this many.
            density: Keep the strongest connections, this share of the possible ones.
            ensemble: Build one network for each set in patterns (networks, count, in_features).

        Returns:
            A layer on the patterns' device, pruned by at most one of the three criteria.
        """
        inputs, outputs = inputs_and_targets(patterns, targets, ensemble)
        pattern_dtype, size = inputs.dtype, inputs.shape[-1]
        pairs = math.comb(check_integer("the size of a pattern", size, 2), 2)
        # The weights have a row of pairs for each neuron, and the products one for each pattern.
        check_dense_fits(pairs * max(outputs[..., 0, :].numel(), inputs[..., 0].numel()))
        inputs = inputs.to(field_dtype(inputs.device))
        weight = hebb(pair_products(inputs), outputs.to(inputs))
        allowed = torch.ones((), dtype=torch.bool, device=weight.device)
        mask = prune_mask(
            weight, allowed, pairs, min_weight=min_weight, fan_in=fan_in, density=density
        )
        weight = weight.to(holding_dtype(weight, pattern_dtype))
        return cls._from_tensors(size, targets is None, weight, mask)

    @property
    def possible_inputs(self) -> int:
        """The connections of an unpruned neuron: one for each pair of inputs."""
        return self.mask.shape[-1]

    def features(self, input: Tensor) -> Tensor:
        """Each pair's product, doubled to stand for both of its orders.

        Args:
            input: (*, in).

        Returns:
            2 x_j x_k for every j < k, (*, pairs).
        """
        return 2 * pair_products(input)

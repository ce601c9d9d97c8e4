"""The first-order layer."""

from typing import Self

import torch
from torch import Tensor

from hamtorch.maths.masks import other_neurons, prune_mask
from hamtorch.maths.priors import centred_bias, prior_weight
from hamtorch.nn.masked import MaskedLayer, check_dense_fits, inputs_and_targets
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.support.checks import check_whole


class HebbianLayer(MaskedLayer):
    """A pruned linear layer that can start from Hebbian weights: h = (weight × mask) x + bias.

    The constructor gives small random weights, as `nn.Linear` does. `from_patterns` gives a prior.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons of a hetero-associative layer. If None, the layer is
            auto-associative: square, with no connection from a neuron to itself.
        bias: Whether to learn a bias.
        device: Where the tensors live.
        dtype: The dtype of the weights.
        generator: The source of the random weights; torch's default if None.

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).

    Example:
        >>> layer = HebbianLayer.from_patterns([[1, 1, -1], [1, -1, -1]], min_weight=2)
        >>> layer(torch.tensor([1.0, 1.0, -1.0])).tolist()
        [2.0, 0.0, -2.0]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        size = check_whole("in_features", in_features, 1)
        neurons = size if out_features is None else check_whole("out_features", out_features, 1)
        check_dense_fits(neurons * size)
        super().__init__(size, possible_inputs=size - (out_features is None))
        weight = torch.zeros(neurons, size, device=device, dtype=dtype)
        mask = _possible_connections(weight, auto=out_features is None)
        self._start_randomly(weight, mask, bias, generator)

    @classmethod
    def from_patterns(
        cls,
        patterns: Values,
        *,
        targets: Values | None = None,
        prior: str = "hebb",
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
        bias: bool = False,
        ensemble: bool = False,
    ) -> Self:
        """Build a layer from a prior, pruned by at most one of the three criteria.

        The layer is on the patterns' device. It is float32, or float64 if the patterns are or if
        the weights need it.

        Args:
            patterns: Shape (count, in_features).
            targets: Shape (count, out_features), for a hetero-associative layer.
            prior: "hebb", "covariance" (centred, always with a bias), "storkey" or "projection".
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of the possible ones.
            bias: Whether to add a bias, starting at zero.
            ensemble: Build one network for each set in patterns (networks, count, in_features).
        """
        given, wanted = inputs_and_targets(patterns, targets, ensemble)
        inputs, outputs = (
            rows.to(given.device, field_dtype(given.device)) for rows in (given, wanted)
        )
        check_dense_fits(inputs[..., 0, :].numel() * outputs.shape[-1])

        auto = targets is None
        weight = prior_weight(prior, inputs, None if auto else outputs)
        mask = prune_mask(
            weight,
            _possible_connections(weight, auto),
            inputs.shape[-1] - auto,
            min_weight=min_weight,
            fan_in=fan_in,
            density=density,
        )
        weight.masked_fill_(~mask, 0)
        offset, centre = weight.new_zeros(weight.shape[:-1]) if bias else None, None
        if prior == "covariance":
            offset, centre = centred_bias(weight, inputs, outputs), inputs.mean(-2)
        weight = weight.to(holding_dtype(weight, given.dtype))
        return cls._empty(size := weight.shape[-1], size - auto)._start_from(
            weight, mask, offset, centre
        )

    @classmethod
    def from_weight(
        cls,
        weight: Values,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        centre: Tensor | None = None,
    ) -> Self:
        """Build a layer from copies of given values, which also become its prior.

        Args:
            weight: Shape (out, in), or (networks, out, in). Row i holds the weights into neuron i.
            mask: Boolean, of the same shape. By default every connection is kept, but for the
                diagonal of a square matrix that is zero there.
            bias: Shape (out,).
            centre: Shape (in,), the input that carries no evidence; zero by default.
        """
        values = as_tensor(weight, "weight").detach()
        if values.ndim not in (2, 3) or not values.isfinite().all():
            raise ValueError(
                f"weight must be finite and of shape (out, in), got {tuple(values.shape)}"
            )
        if mask is not None and (mask.dtype != torch.bool or mask.shape != values.shape):
            raise ValueError(
                f"mask must be boolean and of shape {tuple(values.shape)}, "
                f"got {mask.dtype} of shape {tuple(mask.shape)}"
            )
        if bias is not None and bias.shape != values.shape[:-1]:
            raise ValueError(
                f"bias must have shape {tuple(values.shape[:-1])}, got {tuple(bias.shape)}"
            )
        values = values.to(holding_dtype(values, values.dtype))
        own_input = (values if mask is None else mask).diagonal(dim1=-2, dim2=-1).any()
        auto = values.shape[-2] == values.shape[-1] and not own_input
        mask = _possible_connections(values, auto) if mask is None else mask
        return cls._empty(size := values.shape[-1], size - auto)._start_from(
            values, mask, bias, centre
        )


def _possible_connections(weight: Tensor, auto: bool) -> Tensor:
    neurons, size = weight.shape[-2:]
    if auto:
        return other_neurons(torch.arange(size, device=weight.device), size)
    return torch.ones(neurons, size, dtype=torch.bool, device=weight.device)

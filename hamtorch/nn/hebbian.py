"""The first-order layer."""

from typing import Self

import torch
from torch import Tensor, nn

from hamtorch.maths.fields import linear_field
from hamtorch.maths.masks import other_neurons, prune_mask
from hamtorch.maths.priors import Prior, centred_bias, prior_weight
from hamtorch.nn.masked import MaskedLayer, check_dense_fits, inputs_and_targets
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.precision import field_dtype, float32_is_ieee, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.support.checks import check_number


class HebbianLayer(MaskedLayer):
    """A pruned linear layer that can start from Hebbian weights: h = (weight × mask) x + bias.

    The constructor starts as `nn.Linear` does, and the layer loads an `nn.Linear`'s state.
    `from_linear` converts a trained one, and `from_patterns` gives a prior.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons of a hetero-associative layer. If None, the layer is
            auto-associative: square, with no connection from a neuron to itself.
        bias: Whether to learn a bias.
        device: Where the tensors live.
        dtype: The dtype of the weights.
        generator: The source of the random weights; torch's default if None.

    Attributes:
        weight: Parameter (out, in). Read `masked_weight`: some optimisers move pruned entries.
        mask: Boolean buffer (out, in), True where a connection is kept.
        bias: Parameter (out,), or None.

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> layer = ham.HebbianLayer.from_patterns([[1, 1, -1], [1, -1, -1]], min_weight=2)
        >>> layer(torch.tensor([1.0, 1.0, -1.0])).tolist()
        [2.0, 0.0, -2.0]
    """

    kind = "hebbian"
    dense_form = "Linear"

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
    ) -> Self:
        """Copy a trained `nn.Linear`, and prune the copy by at most one criterion.

        Connections that `torch.nn.utils.prune` removed stay removed.

        Args:
            linear: The layer to copy. It is left as it is.
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of all.

        Returns:
            A layer of the same device, dtype and mode, in which what was frozen stays frozen.
        """
        if not isinstance(linear, nn.Linear):
            raise ValueError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        with torch.no_grad():
            # Hooks that prune or normalise the weight bring it up to date only in a call.
            linear(next(linear.parameters()).new_zeros(1, linear.in_features))
        weight = linear.weight
        mask = getattr(linear, "weight_mask", weight.new_ones(())) != 0
        layer = cls._from_tensors(linear.in_features, False, weight, mask, linear.bias)
        # Pruning and normalising rename the parameters, as in "weight_orig" and "weight_g".
        trainable = [name for name, value in linear.named_parameters() if value.requires_grad]
        layer.weight.requires_grad_(any("bias" not in name for name in trainable))
        if layer.bias is not None:
            layer.bias.requires_grad_(any("bias" in name for name in trainable))
        layer.train(linear.training)
        return layer.prune(min_weight=min_weight, fan_in=fan_in, density=density)

    @classmethod
    def from_patterns(
        cls,
        patterns: Values,
        *,
        targets: Values | None = None,
        prior: str | Prior = "hebb",
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
        bias: bool = False,
        field_std: float | None = None,
        ensemble: bool = False,
    ) -> Self:
        """Build a layer from a prior, pruned by at most one of the three criteria.

        Args:
            patterns: Shape (count, in_features).
            targets: Shape (count, out_features), for a hetero-associative layer.
            prior: "hebb", "covariance" (centred, always with a bias), "storkey", "projection",
                or a function `(patterns, targets or None) -> weights`.
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of the possible ones.
            bias: Whether to add a bias, starting at zero.
            field_std: Scale the pruned prior so that its fields on `patterns` have this standard
                deviation. 1 suits a softmax and Adam; Hebbian units can reach thousands.
            ensemble: Build one network for each set in patterns (networks, count, in_features).

        Returns:
            A layer on the patterns' device. It is float32, or float64 if the patterns are or if
            the weights need it.
        """
        autoassociative = targets is None
        inputs, outputs = inputs_and_targets(patterns, targets, ensemble)
        device, pattern_dtype, size = inputs.device, inputs.dtype, inputs.shape[-1]
        inputs = inputs.to(field_dtype(device))
        outputs = outputs.to(inputs)
        check_dense_fits(inputs[..., 0, :].numel() * outputs.shape[-1])

        if prior == "hebb" and field_std is None and _sums_in_float32(inputs, outputs):
            inputs, outputs = inputs.float(), outputs.float()
        with torch.autocast(device.type, enabled=False):
            weight = prior_weight(prior, inputs, None if autoassociative else outputs)
        mask = prune_mask(
            weight,
            _possible_connections(weight, autoassociative),
            size - 1 if autoassociative else size,
            min_weight=min_weight,
            fan_in=fan_in,
            density=density,
        )
        weight.masked_fill_(~mask, 0)

        biases = weight.new_zeros(weight.shape[:-1]) if bias else None
        centre = None
        if prior == "covariance":
            biases = centred_bias(weight, inputs, outputs)
            centre = inputs.mean(-2)
        if field_std is not None:
            std = linear_field(inputs, weight, biases).flatten(-2).std(-1, correction=0)
            factor = check_number("field_std", field_std, strict=True) / std.where(std > 0, 1)
            weight *= factor[..., None, None]
            biases = None if biases is None else biases * factor[..., None]
        weight = weight.to(holding_dtype(weight, pattern_dtype))
        return cls._from_tensors(size, autoassociative, weight, mask, biases, centre)

    @classmethod
    def from_weight(
        cls,
        weight: Values,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        centre: Tensor | None = None,
        autoassociative: bool | None = None,
    ) -> Self:
        """Build a layer from copies of given values, which also become its prior.

        Args:
            weight: Shape (out, in), or (networks, out, in). Row i holds the weights into neuron i.
            mask: Boolean, of the same shape. By default every connection is kept, but for the
                diagonal of a square matrix that is zero there.
            bias: Shape (out,).
            centre: Shape (in,), the input that carries no evidence; zero by default.
            autoassociative: Whether patterns are meant to recall themselves; by default, whether
                the matrix is square and no neuron reads its own input.

        Returns:
            A layer on the weight's device; an ensemble if the weight has three dimensions.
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
        reads_itself = bool((values if mask is None else mask).diagonal(dim1=-2, dim2=-1).any())
        is_square = values.shape[-2] == values.shape[-1]
        if autoassociative is None:
            autoassociative = is_square and not reads_itself
        if autoassociative and not is_square:
            raise ValueError(
                f"an auto-associative weight must be square, got {tuple(values.shape)}"
            )
        if mask is None:
            mask = _possible_connections(values, autoassociative and not reads_itself)
        return cls._from_tensors(values.shape[-1], autoassociative, values, mask, bias, centre)

    def connection_list(self) -> Connections:
        """The kept connections. An ensemble lists its networks' neurons one after another."""
        if self.overrides("forward", "features", "field") or self._hooks_change_output():
            return super().connection_list()
        return self.feature_connections()

    def linear_weight(self) -> Tensor:
        """The weight (out, in) of the `nn.Linear` that gives the same field, with gradients."""
        return self.masked_weight

    def _full_mask(self, weight: Tensor) -> Tensor:
        return _possible_connections(weight, self.autoassociative)

    def _v1_is_autoassociative(self, state: dict[str, Tensor], prefix: str) -> bool:
        mask = state.get(prefix + "mask", self.mask)
        return self.autoassociative and not mask.diagonal(dim1=-2, dim2=-1).any()


def _sums_in_float32(inputs: Tensor, outputs: Tensor) -> bool:
    """Whether float32 gives the Hebbian weights exactly."""
    largest = inputs.shape[-2] * inputs.abs().max() * outputs.abs().max()
    are_integers = not (inputs.frac().any() or outputs.frac().any())
    return float32_is_ieee(inputs.device) and are_integers and bool(largest < 2**23)


def _possible_connections(weight: Tensor, autoassociative: bool) -> Tensor:
    neurons, size = weight.shape[-2:]
    if autoassociative:
        return other_neurons(torch.arange(size, device=weight.device), size)
    return torch.ones(neurons, size, dtype=torch.bool, device=weight.device)

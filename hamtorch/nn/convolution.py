"""The convolution that holds only its kept connections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.compact_base import CompactBase
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.convolution import Pair, sparse_conv2d
from hamtorch.support.checks import check_choice, check_integer, quoted

_SETTINGS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "padding_mode",
)


class CompactConv2d(CompactBase):
    """A sparse `nn.Conv2d`: each output channel is a neuron that reads part of its window.

    The window has `in_features` = in_channels × kernel height × kernel width inputs, numbered as in
    `nn.Conv2d`'s `weight.flatten(1)`. The tensors, `prune` and `rewire` are a `CompactLayer`'s.

    Args:
        in_channels: The channels of an input.
        out_channels: The channels of an output.
        kernel_size: The window's height and width, or one number for both.
        stride: The step of the window.
        padding: What is added on each side, or "same" or "valid".
        dilation: The spacing of the window's points.
        fan_in: Give each output channel this many random inputs, and weights as `nn.Conv2d` draws
            them for so many. By default there are no connections, until a state is loaded.
        trainable: Whether `weights` is a parameter.
        bias: Whether `bias` is one too, in a trainable layer.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: Where the tensors live.
        generator: The source of the wiring and weights; torch's default if None.

    Shape:
        Input: (N, in_channels, H, W) or (in_channels, H, W). Output: as `nn.Conv2d`'s.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> conv = ham.CompactConv2d(16, 32, 3, stride=2, padding=1, fan_in=12)
        >>> conv.connections, tuple(conv(torch.randn(8, 16, 28, 28)).shape)
        (384, (8, 32, 14, 14))
    """

    dense_form = "Conv2d"
    replaces_dense = True
    groups = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        *,
        fan_in: int | None = None,
        trainable: bool = True,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        in_channels = check_integer("in_channels", in_channels, 1)
        out_channels = check_integer("out_channels", out_channels, 1)
        kernel_size = _pair("kernel_size", kernel_size, 1)
        window = in_channels * math.prod(kernel_size)
        super().__init__(window, out_channels, fan_in, trainable, bias, device, generator)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = kernel_size
        self.stride = _pair("stride", stride, 1)
        self.padding = padding if isinstance(padding, str) else _pair("padding", padding, 0)
        self.dilation = _pair("dilation", dilation, 1)
        self.padding_mode = padding_mode
        check_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        if isinstance(padding, str):
            check_choice("padding", padding, ("same", "valid"))
        if padding == "same" and self.stride != (1, 1):
            raise ValueError(f"padding='same' needs a stride of 1, got {self.stride}")

    def forward(self, input: Tensor) -> Tensor:
        """The convolution of `input` (N, in_channels, H, W), whose N may be left out."""
        self._check_input(input)
        weights, scale = self._weights_in_use()
        return self._convolve(input, self.offsets, self.sources, weights, scale, self.bias)

    def compact(self, bits: int | None = None, *, trainable: bool = False) -> "CompactConv2d":
        options: dict[str, Any] = {"bias": self._has_bias, "device": self.centre.device}
        over_windows = CompactLayer(self.in_features, self.out_features, trainable=True, **options)
        over_windows.load_state_dict(self.state_dict())
        copy = CompactConv2d(**settings_of(self), trainable=trainable, **options)
        copy.load_state_dict(over_windows.compact(bits, trainable=trainable).state_dict())
        return copy

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"connections={self.connections}"
        )

    @property
    def _dense_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels, *self.kernel_size

    def _field_of(self, connections: Connections, input: Tensor, *_: Any) -> Tensor:
        sources, weights = connections.sources, connections.weights
        return self._convolve(input, connections.offsets(), sources, weights, None, None)

    def _to_features(self, input: Tensor) -> Tensor:
        """The windows (N, positions, in_features) of `input`."""
        images, padding = self._padded(input)
        return functional.unfold(images, self.kernel_size, self.dilation, padding, self.stride).mT

    def _to_neurons(self, output: Tensor) -> Tensor:
        """`output` as (N, positions, out_channels)."""
        return output.reshape(-1, self.out_channels, math.prod(output.shape[-2:])).mT

    def _convolve(
        self,
        input: Tensor,
        offsets: Tensor,
        sources: Tensor,
        weights: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        images, padding = self._padded(input)
        window = self.kernel_size, self.stride, padding, self.dilation
        output = sparse_conv2d(images, offsets, sources, weights, scale, bias, *window)
        return output if input.ndim == 4 else output[0]

    def _padded(self, input: Tensor) -> tuple[Tensor, Pair]:
        """`input` as a batch, and the zeros that are still to be added on both sides of it."""
        images = input if input.ndim == 4 else input.unsqueeze(0)
        if isinstance(self.padding, tuple):
            height, width = 2 * self.padding[0], 2 * self.padding[1]
        elif self.padding == "same":
            height = self.dilation[0] * (self.kernel_size[0] - 1)
            width = self.dilation[1] * (self.kernel_size[1] - 1)
        else:
            height = width = 0
        top, left = height // 2, width // 2
        if self.padding_mode == "zeros" and height % 2 == width % 2 == 0:
            return images, (top, left)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return functional.pad(images, (left, width - left, top, height - top), mode), (0, 0)

    def _check_input(self, input: Tensor) -> None:
        if torch.jit.is_tracing():
            return
        if input.ndim not in (3, 4) or input.size(-3) != self.in_channels:
            raise ValueError(
                f"input must have shape (N, {self.in_channels}, H, W), got {tuple(input.shape)}"
            )


def settings_of(convolution: nn.Module) -> dict[str, Any]:
    """The arguments that `nn.Conv2d` and `CompactConv2d` share, but for the bias."""
    return {name: getattr(convolution, name) for name in _SETTINGS}


def _pair(name: str, value: int | Sequence[int], minimum: int) -> Pair:
    sides = value if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"{name} must be one number or two, got {quoted(value)}")
    return check_integer(name, sides[0], minimum), check_integer(name, sides[1], minimum)

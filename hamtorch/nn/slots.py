"""What a `MemoryLayer` holds: its slots, and how their contents are read and set."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hamtorch.nn.keys import DIFFERENCE_ERROR, CompactKeys, DenseKeys, Keys
from hamtorch.nn.module import ExactModule
from hamtorch.support.checks import check_fits, check_integer
from hamtorch.support.seeds import draw_normal

# Random values start small, so that unused slots hardly disturb written ones.
_VALUE_DEVIATION = 0.1
# Adam moves a parameter by about its rate at each step, too slowly for a gain that must turn labels
# into logits. It moves a sum of n terms over √n that much faster, while SGD stays as stable.
_GAIN_TERMS = 100


class Contents(NamedTuple):
    """Examples, or what some slots hold.

    Attributes:
        keys: (count, in + heads), with unit length in each head.
        values: (count, out), as the layer would return them.
        usage: (count,), the number of examples that each stands for.
    """

    keys: Tensor
    values: Tensor
    usage: Tensor

    def select(self, index: Tensor | slice) -> "Contents":
        """Those at an `index` or a mask."""
        return Contents(*(tensor[index] for tensor in self))


class Slots(ExactModule):
    """The keys, values and usage of a `MemoryLayer`, which documents them."""

    keys: Any
    centre: Tensor
    spread: Tensor
    usage: Tensor
    reads: Tensor
    log_radii: Tensor
    example_radius: Tensor
    is_written: Tensor
    cursor: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        slots: int,
        heads: int,
        fan_in: int | None,
        sparse: bool,
        device: torch.device | str | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__()
        self.in_features = check_integer("in_features", in_features, 1)
        self.out_features = check_integer("out_features", out_features, 1)
        self.slots = check_integer("slots", slots, 1)
        self.heads = check_integer("heads", heads, 1, self.in_features)
        self.sparse = sparse
        if fan_in is not None:
            fan_in = check_integer("fan_in", fan_in, self.heads, self.in_features)
        weights = self.slots * ((fan_in or self.in_features) + self.out_features)
        if torch.empty(0, device=device).is_cpu:
            check_fits(f"a memory of {weights:,} weights", 8 * weights, "give it fewer slots")

        # Each head reads its part of the input, and a constant.
        sizes = [size + 1 for size in _even_parts(self.in_features, self.heads)]
        if fan_in is None:
            self.keys = nn.ModuleList(DenseKeys(size, self.slots, sparse, device) for size in sizes)
        else:
            self.keys = nn.ModuleList(
                CompactKeys(size, self.slots, part, device, generator)
                for size, part in zip(sizes, _even_parts(fan_in, self.heads), strict=True)
            )
        self.values = nn.Parameter(torch.empty(self.slots, self.out_features, device=device))
        self.log_gain = nn.Parameter(torch.empty(_GAIN_TERMS, device=device))
        self.register_buffer("centre", torch.zeros(self.in_features, device=device))
        self.register_buffer("spread", torch.ones((), device=device))
        self.register_buffer("usage", torch.zeros(self.slots, device=device))
        # What training has read since usage was last updated.
        self.register_buffer("reads", torch.zeros(self.slots, device=device))
        # A slot's distances are divided by its radius.
        self.register_buffer("log_radii", torch.zeros(self.slots, device=device))
        # The radius that a written example gets.
        self.register_buffer("example_radius", torch.ones((), device=device))
        self.register_buffer("is_written", torch.zeros_like(self.usage, dtype=torch.bool))
        # The next slot that a write considers for a merge.
        self.register_buffer("cursor", torch.zeros((), dtype=torch.long, device=device))

    def _reset_slots(self, generator: torch.Generator | None) -> None:
        for keys in self.keys:
            keys.reset_parameters(generator=generator)
        draw_normal(self.values, _VALUE_DEVIATION, generator)
        self.log_gain.zero_()
        for name in self._buffers:
            self._reset_buffer(name)

    @property
    def _is_trained(self) -> bool:
        """Whether it has had gradients. Those of evaluation mode show only in the gain."""
        has_statistics = self.example_radius != 1 or self.usage[~self.is_written].any()
        return bool(has_statistics or self.log_gain.any())

    @property
    def _resolution(self) -> float:
        """The least difference between unit keys that can be both stored and read."""
        return max(DIFFERENCE_ERROR**0.5, torch.finfo(self.values.dtype).eps)

    def _gain(self, dtype: torch.dtype) -> Tensor:
        return (self.log_gain.to(dtype).sum() / _GAIN_TERMS**0.5).exp()

    def _working_dtype(self, input: Tensor) -> torch.dtype:
        """At least float32, as a near key's distance is the small difference 1 − cosine."""
        return torch.float64 if torch.float64 in (input.dtype, self.values.dtype) else torch.float32

    def _queries(self, input: Tensor) -> list[Tensor]:
        """Each head's part of `input` (*, in), with a 1 appended, as rows of unit length.

        The 1 turns an input's distance from the centre into an angle, so that none of it is lost.
        """
        dtype = self._working_dtype(input)
        rows = input.reshape(-1, self.in_features)
        standard = (rows.to(dtype) - self.centre.to(dtype)) * self.spread.to(dtype).reciprocal()
        parts = standard.split([keys.in_features - 1 for keys in self.keys], 1)
        return [functional.normalize(functional.pad(part, (0, 1), value=1.0)) for part in parts]

    def _by_head(self, rows: Tensor) -> list[tuple[Keys, Tensor]]:
        """Each head's keys, with its part of `rows` (count, in + heads)."""
        parts = rows.split([keys.in_features for keys in self.keys], 1)
        return list(zip(self.keys, parts, strict=True))

    def _contents(self, slots: Tensor, dtype: torch.dtype) -> Contents:
        rows = [functional.normalize(keys.rows(slots).to(dtype)) for keys in self.keys]
        values = self.values[slots].to(dtype) * self._gain(dtype)
        return Contents(torch.cat(rows, 1), values, self.usage[slots].to(dtype))

    def _assign(self, slots: Tensor, contents: Contents) -> None:
        for keys, rows in self._by_head(contents.keys):
            keys.assign(slots, rows)
        gain = self._gain(contents.values.dtype)
        self.values[slots] = (contents.values / gain).to(self.values.dtype)
        self.usage[slots] = contents.usage.to(self.usage.dtype)
        self.is_written[slots] = True
        # Where no slot has been widened, a wider example would only crowd out the older ones.
        widest = self.log_radii.max().clamp_min(0)
        self.log_radii[slots] = self.example_radius.log().minimum(widest)

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        return cast if cast.dtype == torch.float64 else super()._cast(name, tensor, cast)

    def _reset_buffer(self, name: str) -> None:
        self.get_buffer(name).fill_(1 if name in ("spread", "example_radius") else 0)

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        if name == "values":
            draw_normal(values, _VALUE_DEVIATION, None)
        else:
            super()._reset_parameter(name, values)


def _even_parts(total: int, parts: int) -> list[int]:
    """As `tensor_split` cuts. Unlike with `even_counts`, a smaller total has no larger part."""
    return [total // parts + (part < total % parts) for part in range(parts)]

"""Connections as one sorted list, whichever layer holds them."""

from functools import cached_property

import torch
from torch import Tensor

from hamtorch.sparse.rounding import round_rows


class Links:
    """Which connections exist. An ensemble is one network whose parts do not touch.

    Args:
        keys: The ascending places of the connections in a flat weight of `shape`.
        shape: (networks, out, in).

    Attributes:
        rows: The neuron that each feeds, counted through all the networks.
        sources: The input that each reads, within its network.
        columns: That input, counted through all the networks.
        offsets: Neuron i owns the connections offsets[i] to offsets[i + 1].
    """

    def __init__(self, keys: Tensor, shape: tuple[int, int, int]) -> None:
        networks, outputs, inputs = self.shape = shape
        self.keys, self.rows, self.sources = keys, keys // inputs, keys % inputs
        self.networks = self.rows // outputs
        self.columns = self.networks * inputs + self.sources
        starts = torch.arange(networks * outputs + 1, device=keys.device)
        self.offsets = torch.searchsorted(self.rows, starts)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def reversed_keys(self) -> Tensor:
        """The key of the connection that runs the other way."""
        return self.columns * self.shape[2] + self.rows % self.shape[1]

    @cached_property
    def mirrors(self) -> Tensor:
        """The place of that connection, in a symmetric list."""
        return torch.searchsorted(self.keys, self.reversed_keys)

    def tied(self, each: Tensor) -> Tensor:
        """The mean of `each` over the two directions of a connection."""
        return (each + each.index_select(0, self.mirrors)) / 2

    def of_rows(self, per_neuron: Tensor) -> Tensor:
        """For each connection, the value of the neuron that it feeds."""
        return per_neuron.index_select(0, self.rows)

    def of_columns(self, per_input: Tensor) -> Tensor:
        """For each connection, the value of the input that it reads."""
        return per_input.index_select(0, self.columns)

    def row_sums(self, each: Tensor) -> Tensor:
        """The sum of `each` over every neuron's connections."""
        return each.new_zeros(len(self.offsets) - 1).scatter_add_(0, self.rows, each)

    def carried(self, old_keys: Tensor, values: Tensor, fill: Tensor | float = 0) -> Tensor:
        """The `values` of the ascending `old_keys` at these connections, and `fill` at new ones."""
        places = torch.searchsorted(old_keys, self.keys)
        found = torch.cat([old_keys, old_keys.new_full((1,), -1)])[places] == self.keys
        return torch.where(found, torch.cat([values, values.new_zeros(1)])[places], fill)

    def rounded(self, weights: Tensor, bits: int, one_scale: bool) -> tuple[Tensor, Tensor]:
        """Each connection's code of `bits` bits, and each neuron's scale."""
        counts = self.offsets.diff()
        if one_scale:
            codes, scale = round_rows(weights.unsqueeze(0), bits)
            return codes[0], scale[0].repeat(len(counts))
        width = int(counts.max())
        places = torch.arange(len(self), device=counts.device) + self.of_rows(
            width * torch.arange(len(counts), device=counts.device) - self.offsets[:-1]
        )
        padded = weights.new_zeros(len(counts) * width).scatter_(0, places, weights)
        codes, scale = round_rows(padded.view(-1, width), bits)
        return codes.take(places), scale[:, 0]

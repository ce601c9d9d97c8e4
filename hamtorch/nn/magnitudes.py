"""A layer's fields under many prunings, for the cost of one pass over its connections."""

import math

import numpy as np
import torch
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.products import sparse_linear


class MagnitudeGroups:
    """The connections of a layer, in groups by the magnitude of their weights.

    Args:
        layer: One network.
        max_groups: At most 256. With more magnitudes than this, groups are about equal in size.

    Attributes:
        cutoffs: The smallest magnitude in each group, ascending.
        sizes: The connections in each.
    """

    def __init__(self, layer: Layer, max_groups: int) -> None:
        # A field of the user's own must vouch for its list, which ours then refuse to do.
        has_own_field = layer.overrides("forward") or layer._hooks_change_output()
        connections = layer.connection_list() if has_own_field else layer.feature_connections()
        device, neurons = connections.weights.device, layer.out_features
        self._features = layer._to_features
        self._dtype = field_dtype(device)
        connections = connections.to("cpu")

        magnitudes = connections.values().abs().numpy()
        ranked = np.sort(magnitudes)
        cutoffs = ranked[np.diff(ranked, prepend=-1) > 0]
        if len(cutoffs) > max_groups:
            cutoffs = np.unique(ranked[:: math.ceil(len(ranked) / max_groups)])
        groups = (np.searchsorted(cutoffs, magnitudes, "right") - 1).astype(np.uint8)
        self.cutoffs = cutoffs.tolist()
        self.sizes = np.bincount(groups).tolist()

        # Each group of each neuron becomes a row of one tall, sparse matrix.
        rows = torch.from_numpy(groups).long() * neurons + connections.targets()
        offsets = torch.bincount(rows + 1, minlength=len(cutoffs) * neurons + 1).cumsum(0)
        order = torch.from_numpy(np.argsort(groups, kind="stable"))
        weights = connections.weights[order].to(device, self._dtype)
        self._matrix = offsets.to(device), connections.sources[order].to(device), weights
        self._shape = len(cutoffs), neurons
        self._scale = (
            connections.scale.to(device, self._dtype) if (connections.scale != 1).any() else None
        )
        # Pruning keeps the field at the centre as it is, by moving a weight's part into the bias.
        self._at_centre = self._group_sums(layer.centre.unsqueeze(0))
        self._bias = connections.bias.to(device, self._dtype) + self._at_centre.sum(1, keepdim=True)

    def fields(self, probes: Tensor) -> tuple[Tensor, Tensor]:
        """For each group, the fields of `probes` without the weaker groups, and without itself.

        Shape:
            Input: (probes, in). Both outputs: (probes, groups, out).
        """
        parts = self._group_sums(self._features(probes.to(self._dtype))).sub_(self._at_centre)
        kept = parts.clone()
        for group in reversed(range(len(self.cutoffs) - 1)):
            kept[:, group] += kept[:, group + 1]
        without = torch.sub(kept[:, :1], parts, out=parts)
        return kept.add_(self._bias), without.add_(self._bias)

    def _group_sums(self, inputs: Tensor) -> Tensor:
        sums = sparse_linear(inputs.to(self._dtype), *self._matrix).view(len(inputs), *self._shape)
        return sums if self._scale is None else sums.mul_(self._scale)

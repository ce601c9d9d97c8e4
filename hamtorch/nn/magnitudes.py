"""A layer's fields under many prunings, for the cost of one pass over its connections."""

import numpy as np
import torch
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import MaskedLayer
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.products import sparse_product


class MagnitudeGroups:
    """The connections of `layer`, in a group for each magnitude or else in `most` equal groups.

    Attributes:
        cutoffs: The smallest magnitude in each group, ascending.
        sizes: The connections in each.
    """

    def __init__(self, layer: Layer, most: int) -> None:
        self._features = layer.features if isinstance(layer, MaskedLayer) else torch.nn.Identity()
        if isinstance(layer, MaskedLayer) and not layer.overrides("forward"):
            listed = Connections.from_rows(layer.masked_weight, layer.mask, layer.bias)
        else:
            listed = layer.connection_list()
        device, neurons = listed.weights.device, layer.out_features
        self._dtype, listed = field_dtype(device), listed.to("cpu")
        magnitudes = listed.values().abs().numpy()
        ranked = np.sort(magnitudes)
        cutoffs = ranked[np.diff(ranked, prepend=-1) > 0]
        if len(cutoffs) > most:
            cutoffs = np.unique(ranked[:: -(-len(ranked) // most)])
        groups = (np.searchsorted(cutoffs, magnitudes, "right") - 1).astype(np.uint8)
        self.cutoffs, self.sizes = cutoffs.tolist(), np.bincount(groups).tolist()

        # Each group of each neuron becomes a neuron of one tall, sparse matrix.
        tall = torch.from_numpy(groups).long() * neurons + listed.targets()
        ends = torch.bincount(tall + 1, minlength=len(cutoffs) * neurons + 1).cumsum(0)
        order = torch.from_numpy(np.argsort(groups, kind="stable"))
        weights = listed.weights[order].to(device, self._dtype)
        self._matrix = ends.to(device), listed.sources[order].to(device), weights
        self._shape = len(cutoffs), neurons
        self._scale = listed.scale.to(device, self._dtype) if (listed.scale != 1).any() else None
        # Pruning keeps the field at the centre as it is, by moving a weight's part into the bias.
        self._at_centre = self._parts(layer.centre.unsqueeze(0))
        self._bias = listed.bias.to(device, self._dtype) + self._at_centre.sum(1, keepdim=True)

    def fields(self, probes: Tensor) -> tuple[Tensor, Tensor]:
        """For each group, the fields of `probes` without the weaker groups, and without itself.

        Shape:
            Input: (probes, in). Both outputs: (probes, groups, out).
        """
        parts = self._parts(self._features(probes.to(self._dtype))).sub_(self._at_centre)
        kept = parts.clone()
        for group in reversed(range(len(self.cutoffs) - 1)):
            kept[:, group] += kept[:, group + 1]
        without = torch.sub(kept[:, :1], parts, out=parts)
        return kept.add_(self._bias), without.add_(self._bias)

    def _parts(self, inputs: Tensor) -> Tensor:
        sums = sparse_product(inputs.to(self._dtype), *self._matrix).view(len(inputs), *self._shape)
        return sums if self._scale is None else sums.mul_(self._scale)

"""Wiring for an untrained layer: from the Hebbian matrix of its inputs, or at random."""

import torch
from torch import Tensor

from hamtorch.models.budget import Quota
from hamtorch.models.method import Examples, Site
from hamtorch.sparse.connections import Connections, at_sources
from hamtorch.sparse.sampling import even_counts, random_sources
from hamtorch.support.seeds import drawing_device

# The power of a correlation in the odds of an input. It is tuned: 6 gives diffuse fields, and
# 24 is no better.
_SHARPNESS = 12
# Fewer neurons than this, such as a head's, would leave most groups of inputs unread.
_MIN_LOCAL_NEURONS = 32
# Odds are held this many at a time: 16 MB.
_BLOCK_VALUES = 2**22
# Keeps the odds of constant and uncorrelated inputs from zero, for neurons that need them too.
_TINY = 1e-12


class FreshWiring:
    """The `Method` for a model that is not yet trained.

    New weights are as large as the dense ones were, and a neuron's scale is √(in / fan-in). Fields
    then vary as much as the model's author intended, and the best learning rate stays within a
    few times the dense layer's.
    """

    keeps_function = False

    def __init__(self, generator: torch.Generator | None) -> None:
        self._generator = generator

    def without_data(self, site: Site, quota: Quota) -> Connections:
        neurons, size = site.weight.shape
        counts = even_counts(quota.connections, neurons)
        return self._with_weights(site, counts, random_sources(counts, size, self._generator))

    def from_examples(self, site: Site, quota: Quota, examples: Examples) -> Connections:
        counts = even_counts(quota.connections, len(site.weight))
        # A convolution's window is local already, and a few neurons cannot afford to be.
        is_local = site.dense.weight.ndim == 2 and len(counts) >= _MIN_LOCAL_NEURONS
        sources = hebbian_sources(counts, examples.inputs, _SHARPNESS * is_local, self._generator)
        connections = self._with_weights(site, counts, sources)
        if site.bias is None:
            return connections
        # Inputs that vary together have like means, which would leave many a neuron silent.
        means = connections.values() * at_sources(connections, examples.inputs.mean(0))
        return connections._replace(bias=site.bias - connections.row_sums(means))

    def _with_weights(self, site: Site, counts: Tensor, sources: Tensor) -> Connections:
        weight, device = site.weight.to(site.dtype), drawing_device(self._generator)
        draws = torch.randn(len(sources), generator=self._generator, device=device).to(weight)
        scale = (weight.shape[1] / counts.clamp_min(1)).sqrt()
        bias = torch.zeros_like(scale) if site.bias is None else site.bias
        weights = draws * weight.square().mean().sqrt()
        return Connections(counts, sources, weights, scale, bias).to(weight.device)


def hebbian_sources(
    counts: Tensor, rows: Tensor, sharpness: float, generator: torch.Generator | None
) -> Tensor:
    """For each neuron in turn, its count of inputs that vary together in `rows` (examples, in).

    A neuron draws a seed input in proportion to its deviation. It then draws inputs without
    replacement, in proportion to deviation × |correlation with the seed| ** `sharpness`. On
    pictures, that gives local receptive fields.
    """
    device = drawing_device(generator)
    rows = rows.to(device, torch.float32)
    deviation, mean = torch.std_mean(rows, 0, correction=0)
    standard = (rows - mean) / (deviation * len(rows) ** 0.5).clamp_min(_TINY)
    odds = (deviation / deviation.max().clamp_min(_TINY)).clamp_min(_TINY)
    seeds = torch.multinomial(odds, len(counts), replacement=True, generator=generator)
    size, most = rows.shape[1], int(counts.max())
    block = max(1, _BLOCK_VALUES // size)
    sources = []
    for block_seeds, block_counts in zip(seeds.split(block), counts.split(block), strict=True):
        correlations = (standard[:, block_seeds].T @ standard).abs_().clamp_min_(_TINY)
        log_odds = correlations.log_().mul_(sharpness).add_(odds.log())
        # The largest of odds over exponential noise are a draw without replacement.
        noise = torch.empty_like(log_odds).exponential_(generator=generator).log_()
        chosen = (log_odds - noise).topk(most).indices
        is_kept = torch.arange(most, device=device) < block_counts.to(device).unsqueeze(1)
        sources.append(chosen.where(is_kept, size).sort().values[is_kept])
    return torch.cat(sources).int()

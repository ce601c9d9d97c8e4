"""Wiring for an untrained layer: from the Hebbian matrix of its inputs, or at random."""

import torch
from torch import Tensor

from hamtorch.models.budget import Quota
from hamtorch.models.method import Examples, Site
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.sampling import even_counts, random_sources
from hamtorch.support.seeds import drawing_device

# The power of a correlation in the odds of an input. It is tuned: lower gives diffuse fields, and
# higher gives neurons with one seed the same inputs.
_SHARPNESS = 12
# Odds are held this many at a time: 16 MB.
_BLOCK_VALUES = 2**22
# Keeps the odds of constant and uncorrelated inputs from zero, for neurons that need them too.
_TINY = 1e-12


class FreshWiring:
    """The `Method` for a model that is not yet trained.

    New weights are as large as the dense ones were, and a neuron's scale is √(in / fan-in). Fields
    then vary as much as the model's author intended, and a step of SGD moves them as far as in the
    dense layer, so the same learning rates serve.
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
        sources = hebbian_sources(counts, examples.inputs, self._generator)
        return self._with_weights(site, counts, sources)

    def _with_weights(self, site: Site, counts: Tensor, sources: Tensor) -> Connections:
        weight, device = site.weight.to(site.dtype), drawing_device(self._generator)
        draws = torch.randn(len(sources), generator=self._generator, device=device).to(weight)
        scale = (weight.shape[1] / counts.clamp_min(1)).sqrt()
        bias = torch.zeros_like(scale) if site.bias is None else site.bias
        weights = draws * weight.square().mean().sqrt()
        return Connections(counts, sources, weights, scale, bias).to(weight.device)


def hebbian_sources(counts: Tensor, rows: Tensor, generator: torch.Generator | None) -> Tensor:
    """For each neuron in turn, its count of inputs that vary together in `rows` (examples, in).

    A neuron draws a seed input in proportion to its deviation. It then draws inputs without
    replacement, in proportion to deviation × |correlation with the seed|¹². On pictures, that gives
    local receptive fields.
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
        log_odds = correlations.log_().mul_(_SHARPNESS).add_(odds.log())
        # The largest of odds over exponential noise are a draw without replacement.
        noise = torch.empty_like(log_odds).exponential_(generator=generator).log_()
        chosen = (log_odds - noise).topk(most).indices
        is_kept = torch.arange(most, device=device) < block_counts.to(device).unsqueeze(1)
        sources.append(chosen.where(is_kept, size).sort().values[is_kept])
    return torch.cat(sources).int()

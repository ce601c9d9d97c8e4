"""How far each neuron moves a model's output, so that pruning can spare those that matter."""

import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hamtorch.models.batches import Batch
from hamtorch.models.method import Site
from hamtorch.models.passes import with_own_attributes
from hamtorch.support.seeds import seeded

# A backward pass keeps every activation, so it gets the examples that fit in this many values.
_MAX_VALUES = 2**26
# Added to a neuron's squared sensitivity, as a share of its layer's mean. A neuron that these
# examples left silent may matter to others.
_FLOOR = 0.01


def measure_sensitivities(
    model: nn.Module, sites: Sequence[Site], batches: Sequence[Batch], values: int
) -> None:
    """Set each site's `sensitivity` and `importance`, from `batches` that give so many `values`.

    The first is the root mean square of a neuron's gradient, for random directions of the output:
    the root of the Gauss-Newton matrix's diagonal. Without gradients, neurons count alike.
    """
    squares = {site: torch.zeros_like(site.sensitivity) for site in sites}
    # Gradients are asked for this alone, so the weights' are neither computed nor touched.
    zero = torch.zeros((), device=sites[0].weight.device, requires_grad=True)
    generator = seeded(0, "directions")

    def add_squares(site: Site, output: Tensor, gradient: Tensor) -> None:
        fields, gradients = (
            site.compact._to_neurons(values).reshape(-1, len(site.weight)).to(site.dtype)
            for values in (output, gradient)
        )
        squares[site] += gradients.square().sum(0)
        site.importance += ((fields - fields.mean(0)) * gradients).square().sum(0)

    def watch(site: Site, dense: nn.Module, args: Any, output: Tensor) -> Tensor:
        watched = output + zero
        if watched.requires_grad:
            watched.register_hook(partial(add_squares, site, output.detach()))
        return watched

    def backpropagate(batch: Batch) -> None:
        leaves = tree_leaves(batch.output_of(with_own_attributes(model)))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        directions = [
            torch.randn(output.shape, generator=generator, device="cpu").to(output)
            for output in outputs
        ]
        if outputs:
            torch.autograd.grad(outputs, zero, directions, allow_unused=True)

    with ExitStack() as hooks, torch.enable_grad():
        for site in sites:
            hooks.enter_context(site.dense.register_forward_hook(partial(watch, site)))
        try:
            for batch in batches:
                backpropagate(batch.thinned(math.ceil(batch.examples * _MAX_VALUES / values)))
        except RuntimeError as error:
            # A model that was written for inference alone may refuse gradients.
            warnings.warn(f"neurons count alike, as a backward pass failed: {error}", stacklevel=3)
    for site, total in squares.items():
        if total.any() and total.isfinite().all():
            site.sensitivity = (total / total.mean() + _FLOOR).sqrt()

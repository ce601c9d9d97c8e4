"""The margin loss: how many standard deviations of input noise lie between field and threshold."""

import math

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.maths.priors import dual_basis, projection
from hamtorch.patterns.levels import Levels, midpoints

# With no noise the margin has no unit, so the spread is never less than this much noise gives.
_MIN_NOISE = 0.01


def noise_moments(levels: Levels, noise: float) -> tuple[float, float, float]:
    """What changing a share `noise` of inputs to another level does, as (shrink, shift, spread).

    An input x then has the mean shrink × x + shift. `spread` is its standard deviation, averaged
    over the levels.
    """
    # Moving to another level is the same as redrawing among all levels a little more often.
    count = len(levels)
    redrawn = noise * count / (count - 1)
    floored = max(noise, _MIN_NOISE) * count / (count - 1)
    variance = floored * (2 - floored) * float(levels.values.var(correction=0))
    return 1 - redrawn, redrawn * float(levels.values.mean()), math.sqrt(variance)


class MarginStart:
    """The weights that margin training starts from: the best linear denoiser of the patterns.

    Args:
        patterns: (*, count, size), in balanced levels.
        levels: Those levels.
        noise: The share of inputs that a probe has wrong.
    """

    def __init__(self, patterns: Tensor, levels: Levels, noise: float) -> None:
        self.centre = patterns.mean(-2)
        self._centred = patterns - self.centre.unsqueeze(-2)
        ridge = patterns.shape[-2] * noise_moments(levels, noise)[2] ** 2
        self._dual = dual_basis(self._centred.cpu().double(), ridge).to(patterns)

    def weight(self, neurons: Tensor) -> Tensor:
        """The rows (*, len(neurons), size) of `neurons`, at a gain of 1, with no diagonal."""
        weight = projection(self._dual, self._centred[..., neurons], neurons)
        weight[..., torch.arange(len(neurons), device=neurons.device), neurons] = 0
        return weight

    def onto(self, targets: Tensor) -> Tensor:
        """The rows (*, out, size) that give other centred `targets` (*, count, out)."""
        return projection(self._dual, targets)


def margin_loss(
    weight: Tensor,
    bias: Tensor | None,
    inputs: Tensor,
    targets: Tensor,
    levels: Levels,
    noise: float,
    sharpness: float = 4.0,
) -> Tensor:
    """Minus each neuron's worst margin C over the patterns, clean and noisy, of shape (*, out).

    C = (distance from the mean field to the nearest wrong level) / (the field's standard
    deviation under noise). Both have closed forms, so no noise is sampled.

    Args:
        weight: (*, out, in), zero where pruned.
        bias: (*, out) or None.
        inputs: Clean patterns, (*, count, in).
        targets: (*, count, out).
        levels: The neurons' levels, which the inputs take too.
        noise: The share of inputs that a probe has wrong.
        sharpness: How closely the soft minimum follows the worst pattern.
    """
    shrink, shift, spread = noise_moments(levels, noise)
    clean = linear_field(inputs, weight, bias)
    noisy = shrink * clean
    if bias is not None:
        noisy = noisy + (1 - shrink) * bias.unsqueeze(-2)
    if shift:
        noisy = noisy + shift * weight.sum(-1).unsqueeze(-2)
    deviation = spread * torch.linalg.vector_norm(weight, dim=-1)
    connected = deviation > 0
    unit = torch.where(connected, deviation.detach(), 1)

    if len(levels) == 2:
        side = (targets - midpoints(levels.values)).sign()
        distances = [side * (field - levels.thresholds) for field in (clean, noisy)]
    else:
        low, high = levels.intervals(
            torch.bucketize(targets.contiguous(), midpoints(levels.values))
        )
        distances = [gap for field in (clean, noisy) for gap in (field - low, high - field)]
    scaled = torch.cat(distances, -2) * (-sharpness / unit).unsqueeze(-2)
    # Terms far below the largest would become denormal numbers, which are very slow.
    scaled = torch.maximum(scaled, scaled.detach().amax(-2, keepdim=True) - 30)
    margin = -scaled.logsumexp(-2) / sharpness

    # C rises as the deviation falls, in proportion to C. Between inner thresholds C can be small
    # or negative, and larger weights must never look like a gain there.
    norm_gradient = margin.detach() if len(levels) == 2 else margin.detach().clamp_min(1)
    # This term is zero, and only carries the gradient through the deviation.
    norm_term = norm_gradient * (deviation - deviation.detach()) / unit
    return torch.where(connected, norm_term - margin, 0)

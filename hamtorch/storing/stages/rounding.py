"""Moves each neuron to few bits, and trains it on in whole moves."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hamtorch.maths.margin import margin_loss, noise_moments
from hamtorch.sparse.rounding import round_keeping_fields, round_rows
from hamtorch.storing.job import Job
from hamtorch.storing.blocks import Block, Rows
from hamtorch.storing.stages.integer_descent import Coded, choose_rows, descend

_ROUNDS = {1: 80, 2: 80, 4: 30, 8: 6}
_SHARPNESS, _RESCUE_SHARPNESS = 4.0, (16.0, 128.0)


@dataclass(frozen=True)
class Rounding:
    """Leaves each neuron with at most `fan_in` whole codes of `bits` bits, and a scale."""

    bits: int
    fan_in: int

    def __call__(self, job: Job, block: Block, rows: Rows) -> Rows:
        task, bits = job.task, self.bits
        rounded, scale = round_rows(rows.weight, bits)
        if len(task.threshold.levels) > 2:
            # Signs alone can make up for a weight only if they are larger than most weights.
            scale = scale * (2 if bits == 1 else 1)
            swings = task.inputs - task.centre
            rounded = round_keeping_fields(rows.weight / scale, swings, block.columns, bits)
        at_centre = rows.bias + (rows.weight * block.centre).sum(1)

        def as_rows(codes: Tensor, centred: Tensor) -> Rows:
            bias = centred - (codes * scale * block.centre).sum(1)
            return Rows(codes, codes != 0, bias, scale[:, 0])

        def trained(
            codes: Tensor, centred: Tensor, noise: float, sharpness: float, rounds: int
        ) -> tuple[Tensor, Tensor]:
            assess = partial(_assess, block, scale, noise, sharpness)
            best = descend(
                assess, codes, centred, block.allowed, self.fan_in, bits, rounds, block.generator
            )
            return best.codes, best.bias

        codes, centred = trained(rounded, at_centre, task.noise, _SHARPNESS, _ROUNDS[bits])
        # Neurons that lose a pattern start again, and care only for the clean ones.
        rescue = rounded, at_centre
        for sharpness in _RESCUE_SHARPNESS:
            failing = block.failing(as_rows(codes, centred))
            if not failing.any():
                break
            rescue = trained(*rescue, 0, sharpness, 100)
            codes, centred = (
                choose_rows(failing, rescue[0], codes),
                choose_rows(failing, rescue[1], centred),
            )
        return as_rows(codes, centred)


@torch.enable_grad()
def _assess(
    block: Block, scale: Tensor, noise: float, sharpness: float, codes: Tensor, bias: Tensor
) -> Coded:
    """The margin loss of weights codes × scale, where `bias` is the field at the centre."""
    weight, bias = (codes * scale).requires_grad_(), bias.detach().requires_grad_()
    levels = block.task.threshold.stairs
    rows, offset = map(block.shaped, (weight, bias - (weight * block.centre).sum(1)))
    loss = margin_loss(
        rows, offset, block.inputs, block.targets, levels, noise, sharpness
    ).flatten()
    gradient, push = torch.autograd.grad(loss.sum(), (weight, bias))
    # The loss is log(a e^-b + c e^b) in the bias b, so its slope gives the minimum outright.
    deviation = noise_moments(levels, noise)[2] * weight.detach().norm(dim=1)
    tilt = (push * deviation).clamp(-0.999, 0.999)
    best_bias = bias.detach() - deviation / sharpness * tilt.atanh()
    return Coded(
        codes, best_bias, loss.detach() + torch.log1p(-(tilt**2)) / (2 * sharpness), gradient
    )

"""What follows training: making every pattern a fixed point, and moving to few bits."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hamtorch.sparse.rounding import round_keeping_fields, round_rows
from hamtorch.storing.block import Block
from hamtorch.storing.discrete import choose_rows, descend

# After this many hopeless neurons the job has failed, and more linear programs only cost time.
_PATIENCE = 10
_ROUNDS = {1: 80, 2: 80, 4: 30, 8: 6}
_SHARPNESS, _RESCUE_SHARPNESS = 4.0, (16.0, 128.0)


def repair(block: Block, weight: Tensor, mask: Tensor, bias: Tensor) -> None:
    """Correct, in place, the neurons that training left wrong on a clean pattern.

    Training trades margins softly, which is not exact enough for many levels or near capacity.
    """
    hopeless = 0
    for row in block.failing(weight, bias).nonzero()[:, 0].tolist():
        neuron = block.neuron(row, mask[row])
        trained = np.append(weight[row, mask[row]].tolist(), float(bias[row]))
        fixed: np.ndarray | None = None
        if neuron.comfortable(nudged := neuron.nudged(trained)):
            fixed = nudged
        elif hopeless < _PATIENCE:
            fixed = neuron.widest_margin()
        if fixed is None:
            hopeless += 1
        else:
            weight[row, mask[row]], bias[row] = torch.from_numpy(fixed[:-1]).to(weight), fixed[-1]


def to_bits(
    block: Block, weight: Tensor, bias: Tensor, bits: int, fan_in: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Round the neurons and train on in whole moves. Return their codes, scales and biases."""
    rounded, scale = round_rows(weight, bits)
    if len(block.task.threshold.levels) > 2:
        # Signs alone can make up for a weight only if they are larger than most weights.
        scale = scale * (2 if bits == 1 else 1)
        swings = block.task.states - block.task.centre
        rounded = round_keeping_fields(weight / scale, swings, block.columns, bits)
    at_centre = bias + (weight * block.centre).sum(1)

    def plain_bias(codes: Tensor, centred: Tensor) -> Tensor:
        return centred - (codes * scale * block.centre).sum(1)

    def trained(
        codes: Tensor, centred: Tensor, noise: float, sharpness: float, rounds: int
    ) -> tuple[Tensor, Tensor]:
        judge = partial(block.judge, scale, noise, sharpness)
        best = descend(judge, codes, centred, block.allowed, fan_in, bits, rounds, block.generator)
        return best.codes, best.bias

    codes, centred = trained(rounded, at_centre, block.task.noise, _SHARPNESS, _ROUNDS[bits])
    # Neurons that lose a pattern start again, and care only for the clean ones.
    rescue = rounded, at_centre
    for sharpness in _RESCUE_SHARPNESS:
        failing = block.failing(codes * scale, plain_bias(codes, centred))
        if not failing.any():
            break
        rescue = trained(*rescue, 0, sharpness, 100)
        codes, centred = (
            choose_rows(failing, rescue[0], codes),
            choose_rows(failing, rescue[1], centred),
        )
    return codes, scale[:, 0], plain_bias(codes, centred)

"""Makes every pattern a fixed point, by solving for each neuron that training left wrong."""

from dataclasses import dataclass

import numpy as np
import torch

from hamtorch.maths.solver import NeuronProblem, SolverError
from hamtorch.sparse.connections import Connections
from hamtorch.storing.job import Job, check_trained

# After this many unsolvable neurons the job has failed, and more linear programs only cost time.
MAX_UNSOLVABLE = 10
# A linear program of this many entries takes seconds. It is not tried where training got so large
# a share of the patterns wrong that it would very likely fail.
_LARGE_PROGRAM, _HOPELESS_SHARE = 100_000, 0.1


@dataclass(frozen=True)
class NeuronRepair:
    """Solve for the weights of each neuron that is still wrong on a clean pattern.

    Training trades margins softly, which is too inexact for many levels or near capacity. This
    tries the least-squares change first, and then a linear program for the widest margin. It adds
    no connections, and keeps neither few-bit codes nor symmetry; `NetworkRepair` keeps both.

    Example:
        >>> import hamtorch as ham
        >>> def negate(job, network):
        ...     return network._replace(weights=-network.weights)
        >>> stages = [ham.stages.MarginTraining(steps=10), negate, ham.stages.NeuronRepair()]
        >>> ham.store([[1, 1, 1, -1], [-1, -1, -1, 1]], stages=stages).stored.tolist()
        [True, True]
    """

    def __call__(self, job: Job, network: Connections) -> Connections:
        check_trained(network, self)
        task = job.task
        failing = task.failing(network).nonzero()[:, 0].tolist()
        if not failing:
            return network
        # All as an ensemble's: (networks, count, ...).
        inputs, low, high = (
            tensor.reshape(-1, *tensor.shape[-2:]).cpu()
            for tensor in (task.inputs, *task.intervals)
        )
        weights, bias = network.values().cpu().float(), network.bias.to("cpu", copy=True)
        sources = network.sources.cpu().long()
        offsets = network.offsets().tolist()
        unsolvable = 0
        for row in failing:
            member, neuron = divmod(row, task.neurons)
            span = slice(offsets[row], offsets[row + 1])
            solution = _solve(
                inputs[member][:, sources[span]].double().numpy(),
                low[member, :, neuron].numpy(),
                high[member, :, neuron].numpy(),
                np.append(weights[span].double().numpy(), float(bias[row])),
                job,
                try_program=unsolvable < MAX_UNSOLVABLE,
            )
            if solution is None:
                unsolvable += 1
            else:
                weights[span] = torch.from_numpy(solution[:-1])
                bias[row] = solution[-1]
        device = network.bias.device
        return network._replace(
            weights=weights.to(device), scale=torch.ones_like(network.scale), bias=bias.to(device)
        )


def _solve(
    inputs: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    trained: np.ndarray,
    job: Job,
    try_program: bool,
) -> np.ndarray | None:
    """Weights, then a bias, that put each field in (low, high]; None if it finds none."""
    problem = NeuronProblem(inputs, low, high, unit=job.task.level_spacing / 2, bias=True)
    fixed = problem.least_squares_fix(trained)
    if problem.has_margin(fixed):
        return fixed
    fields = inputs @ trained[:-1] + trained[-1]
    wrong_share = ((fields <= low) | (fields > high)).mean()
    if not try_program or (inputs.size >= _LARGE_PROGRAM and wrong_share >= _HOPELESS_SHARE):
        return None
    try:
        return problem.widest_margin()
    except SolverError:
        if job.best_effort:
            return None
        raise

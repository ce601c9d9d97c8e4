"""Makes every pattern a fixed point, by solving for each neuron that training left wrong."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from hamtorch.maths.solver import NeuronProblem, SolverError
from hamtorch.storing.job import Job
from hamtorch.storing.blocks import Block, Rows

# After this many hopeless neurons the job has failed, and more linear programs only cost time.
PATIENCE = 10
# A large linear program takes seconds. It is not tried where training got this share wrong.
_LARGE_PROGRAM, _HOPELESS_SHARE = 100_000, 0.1


@dataclass(frozen=True)
class NeuronRepair:
    """Training trades margins softly, which is too inexact for many levels or near capacity."""

    def __call__(self, job: Job, block: Block, rows: Rows) -> Rows:
        weight, bias, hopeless = rows.weight.clone(), rows.bias.clone(), 0
        for row in block.failing(rows).nonzero()[:, 0].tolist():
            kept = rows.kept[row]
            inputs = job.task.inputs[:, block.columns[row, kept]].cpu().double().numpy()
            low, high = (edges[:, row].cpu().numpy() for edges in (block.low, block.high))
            neuron = NeuronProblem(inputs, low, high, unit=job.task.step / 2, bias=True)
            trained = np.append(weight[row, kept].tolist(), float(bias[row]))
            nudged = neuron.nudged(trained)
            fixed = nudged if neuron.comfortable(nudged) else None
            if fixed is None and hopeless < PATIENCE:
                fields = inputs @ trained[:-1] + trained[-1]
                wrong = ((fields <= low) | (fields > high)).mean()
                if inputs.size < _LARGE_PROGRAM or wrong < _HOPELESS_SHARE:
                    with suppress(*[SolverError] * job.best_effort):
                        fixed = neuron.widest_margin()
            if fixed is None:
                hopeless += 1
            else:
                weight[row, kept], bias[row] = torch.from_numpy(fixed[:-1]).to(weight), fixed[-1]
        return rows._replace(weight=weight, bias=bias)

"""Runs stages on each neuron alone, a block at a time, shared among the processes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hamtorch.sparse.connections import Connections
from hamtorch.storing.job import GaveUp, Job
from hamtorch.storing.blocks import Block, BlockStage, CandidateBlock, FullBlock
from hamtorch.storing.task import Task
from hamtorch.support.processes import alone, gather, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

# The values in a block's largest tensor. Blocks of this size stay in the processor's cache.
_FULL_BLOCK, _CANDIDATE_BLOCK = 2**19, 2**22
_LEAST_CANDIDATES = 256
# A heavy load may well be hopeless, so a small first block finds that out quickly.
_HEAVY_LOAD, _PILOT = 400, 96


@dataclass(frozen=True)
class ByNeuron:
    """A first stage, which takes every block of neurons through `stages`.

    Attributes:
        fan_in: The inputs that those leave each neuron with.
        may_fail: It gives up once more than this share of a block's neurons lose a pattern.
    """

    fan_in: int
    stages: tuple[BlockStage, ...]
    may_fail: float = 0

    def __call__(self, job: Job, network: Connections) -> Connections:
        task, device = job.task, job.task.inputs.device
        width, rows = max(4 * self.fan_in, _LEAST_CANDIDATES), _full_rows(task)
        # Gathering a neuron's own inputs costs about six times as much for each weight.
        if narrow := task.size > 6 * width:
            rows = max(1, _CANDIDATE_BLOCK // max(width * len(task.inputs), task.size // 2))
        groups = torch.arange(task.neurons, device=device).split(rows)
        if len(task.inputs) > max(_HEAVY_LOAD, 2 * self.fan_in) and len(groups[0]) > 2 * _PILOT:
            groups = (*groups[0].tensor_split([_PILOT]), *groups[1:])
        mine, failed = shard(len(groups)), False
        parts: list[Connections] = []
        with progress_bar(100, "store", "%", job.progress) as bar, alone():
            for number in mine:
                neurons = groups[number]
                generator = seeded(job.seed, "block", int(neurons[0]))
                block = (
                    CandidateBlock(task, neurons, generator, width)
                    if narrow
                    else FullBlock(task, neurons, generator)
                )
                block.advance = lambda share: bar.update(
                    int(100 * (len(parts) + share) / len(mine)) - bar.n
                )
                part, failing = self._train(replace(job, folder=None) if number else job, block)
                if narrow and 0 < failing.sum() <= max(8, rows // 8):
                    part, failing = self._retrain(job, neurons, part, failing)
                parts.append(part.to("cpu"))
                if failed := bool(failing.float().mean() > self.may_fail) and not job.best_effort:
                    break
        done = []
        for their_parts, they_failed in gather((parts, failed)):
            done += their_parts
            if they_failed:
                raise GaveUp(Connections.join(done))
        return Connections.join(done).to(device)

    def _train(self, job: Job, block: Block) -> tuple[Connections, Tensor]:
        """One block's connections, and which of its neurons still lose a pattern."""
        rows = block.untrained()
        for stage in self.stages:
            rows = stage(job, block, rows)
        return Connections.from_rows(*rows, block.columns), block.failing(rows)

    def _retrain(
        self, job: Job, neurons: Tensor, part: Connections, failing: Tensor
    ) -> tuple[Connections, Tensor]:
        """Give the neurons that their candidates failed the choice of every input."""
        again = [
            self._train(
                replace(job, folder=None),
                FullBlock(job.task, some, seeded(job.seed, "block", int(some[0]))),
            )
            for some in neurons[failing].split(_full_rows(job.task))
        ]
        places = torch.arange(len(neurons), device=neurons.device)
        places[failing] = len(neurons) + places[: int(failing.sum())].clone()
        joined = Connections.join([part, *(connections for connections, _ in again)])
        still = failing.masked_scatter(failing, torch.cat([each for _, each in again]))
        return joined.of_neurons(places), still


def _full_rows(task: Task) -> int:
    return max(16, _FULL_BLOCK // max(task.size, len(task.inputs)))

"""Runs stages on each neuron alone, a block at a time, shared among the processes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from hamtorch.sparse.connections import Connections
from hamtorch.sparse.wiring import Wiring
from hamtorch.storing.blocks import CandidateBlock, FullBlock
from hamtorch.storing.job import Job, Stage, TrainingAbandoned, run_stages
from hamtorch.storing.request import as_stages
from hamtorch.storing.task import Task
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.processes import alone, gather, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

# The values in a block's largest tensor. Blocks of this size stay in the processor's cache.
_FULL_BLOCK_VALUES, _CANDIDATE_BLOCK_VALUES = 2**19, 2**22
# Pruning needs several candidates for each input that it keeps, and some hundreds to choose well.
_CANDIDATES_PER_INPUT, _MIN_CANDIDATES = 4, 256
# Gathering a neuron's own inputs costs about this many times as much for each weight.
_GATHER_COST = 6
# More than `_HEAVY_LOAD` patterns may well be hopeless, which a first block of `_PILOT_NEURONS`
# finds out quickly.
_HEAVY_LOAD, _PILOT_NEURONS = 400, 96
# With fewer neurons than this, a block's time goes to torch's calls and not to its sums.
_MIN_BLOCK_NEURONS = 16
# Up to this many of a block's neurons, or this share, are trained again on every input. Where more
# fail, the load is to blame and not their candidates.
_MAX_RETRAINED, _MAX_RETRAINED_SHARE = 8, 1 / 8


@dataclass(frozen=True)
class ByNeuron:
    """Run other stages on a block of neurons at a time, each neuron for itself.

    Nothing of size N × N is held: in a large first stage, each neuron chooses among
    max(4 × `fan_in`, 256) candidate inputs. Inside `distributed()`, processes share the blocks.

    Args:
        stages: Those to run on each block. They must not tie neurons together.
        fan_in: The limit that they are given; by default, an equal share of the job's limits.
        tolerated_failures: Unless it is to make its best effort, it gives up once more than this
            share of a block's neurons lose a pattern.

    Example:
        >>> import hamtorch as ham
        >>> stage = ham.stages.ByNeuron([ham.stages.MarginTraining(steps=10)], fan_in=2)
        >>> ham.store([[1, 1, 1, -1], [-1, -1, -1, 1]], stages=[stage]).connections
        8
    """

    stages: Sequence[Stage]
    fan_in: int | None = None
    tolerated_failures: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", as_stages(self.stages))
        check_number("tolerated_failures", self.tolerated_failures, 0, 1)
        if self.fan_in is not None:
            check_integer("fan_in", self.fan_in, 1)

    def __call__(self, job: Job, network: Connections) -> Connections:
        task = job.task
        fan_in = self.fan_in or max(1, job.equal_fan_in)
        # The block's mask of readable inputs carries what is left of the wiring.
        options = replace(job.options, fan_in=fan_in, connections=None, wiring=Wiring())
        job = replace(job, options=options)
        if task.networks is not None:
            # An ensemble's networks are small, and are already shared among the processes.
            return run_stages(self.stages, job, network)

        # A network that is already wired may read any input.
        width = None if len(network.counts) else _candidate_count(task, fan_in)
        blocks = _split_into_blocks(task, fan_in, width)
        own_blocks = shard(len(blocks))
        trained: list[Connections] = []
        abandoned = False
        with progress_bar(100, "store", "%", job.progress) as bar, alone():
            for index in own_blocks:
                block_job = replace(
                    job,
                    folder=job.folder if index == 0 else None,
                    on_progress=partial(_advance, bar, len(trained), len(own_blocks)),
                )
                block, failing = self._train(block_job, blocks[index], network, width)
                if width and 0 < failing.sum() <= _max_retrained(task, width):
                    block, failing = self._retrain(block_job, blocks[index], block, failing)
                trained.append(block.to("cpu"))
                if failing.float().mean() > self.tolerated_failures and not job.best_effort:
                    abandoned = True
                    break
        finished = []
        for process_blocks, process_abandoned in gather((trained, abandoned)):
            finished += process_blocks
            if process_abandoned:
                raise TrainingAbandoned(Connections.join(finished))
        return Connections.join(finished).to(task.inputs.device)

    def _train(
        self, job: Job, neurons: Tensor, network: Connections, width: int | None
    ) -> tuple[Connections, Tensor]:
        """The connections of `neurons` after the stages, and which of them lose a pattern."""
        generator = seeded(job.seed, "block", int(neurons[0]))
        block: FullBlock | CandidateBlock
        if width is None:
            block = FullBlock(job.task, neurons)
        else:
            block = CandidateBlock(job.task, neurons, width, generator)
        if len(network.counts):
            network = network.of_neurons(neurons)
        network = run_stages(self.stages, replace(job, task=block, generator=generator), network)
        return block.in_task(network), block.failing(network)

    def _retrain(
        self, job: Job, neurons: Tensor, block: Connections, failing: Tensor
    ) -> tuple[Connections, Tensor]:
        """Give the neurons that their candidates failed the choice of every input."""
        job = replace(job, folder=None, on_progress=lambda share: None)
        parts, still_failing = [block], []
        for group in neurons[failing].split(_block_neurons(job.task, None)):
            part, part_failing = self._train(job, group, job.task.empty_network(), None)
            parts.append(part)
            still_failing.append(part_failing)
        # The new neurons are listed after the old ones, whose places they take.
        order = torch.arange(len(neurons), device=neurons.device)
        order[failing] = len(neurons) + torch.arange(int(failing.sum()), device=neurons.device)
        failing = failing.masked_scatter(failing, torch.cat(still_failing))
        return Connections.join(parts).of_neurons(order), failing


def _candidate_count(task: Task, fan_in: int) -> int | None:
    """The inputs that each neuron chooses among, or None if all of them cost no more."""
    width = max(_CANDIDATES_PER_INPUT * fan_in, _MIN_CANDIDATES)
    return width if task.size > _GATHER_COST * width else None


def _block_neurons(task: Task, width: int | None) -> int:
    """The neurons in a block whose neurons have `width` candidates each, or all the inputs."""
    count = len(task.inputs)
    if width is None:
        return max(_MIN_BLOCK_NEURONS, _FULL_BLOCK_VALUES // max(task.size, count))
    return max(1, _CANDIDATE_BLOCK_VALUES // max(width * count, task.size // 2))


def _max_retrained(task: Task, width: int) -> float:
    return max(_MAX_RETRAINED, _MAX_RETRAINED_SHARE * _block_neurons(task, width))


def _split_into_blocks(task: Task, fan_in: int, width: int | None) -> Sequence[Tensor]:
    neurons = torch.arange(task.neurons, device=task.inputs.device)
    first, *others = neurons.split(_block_neurons(task, width))
    if len(task.inputs) > max(_HEAVY_LOAD, 2 * fan_in) and len(first) > 2 * _PILOT_NEURONS:
        return [first[:_PILOT_NEURONS], first[_PILOT_NEURONS:], *others]
    return [first, *others]


def _advance(bar: tqdm, finished_blocks: int, blocks: int, share_of_block: float) -> None:
    bar.update(int(100 * (finished_blocks + share_of_block) / blocks) - bar.n)

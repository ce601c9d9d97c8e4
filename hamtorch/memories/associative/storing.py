"""Stores patterns in a memory with no hidden neurons, and verifies it."""

from functools import cached_property

import torch
from torch import Tensor

from hamtorch.evaluation import measure_recall
from hamtorch.memories.associative.refusal import refusal
from hamtorch.nn.masked import check_dense_fits
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.sparse.connections import Connections
from hamtorch.storing import plans
from hamtorch.storing.job import GaveUp, Job
from hamtorch.storing.limits import Limits
from hamtorch.storing.request import Request
from hamtorch.storing.task import Task
from hamtorch.support.checks import check_fits

# A plan falls short below this recall. A few probes settle most cases, and more the rest.
_GOOD_RECALL = 0.995
_FEW_PROBES, _MANY_PROBES = 300, 2000
# The recall at which a memory with no limits is kept, but is worth polishing.
_POLISHED = 0.95, 0.992


def store_recurrent(request: Request) -> AssociativeMemory:
    """The trained and verified memory that `request` asks for."""
    limits = Limits.of(request)
    _check_fits(request, limits)
    with torch.autocast(request.patterns.device.type, enabled=False):
        task = Task(request, limits.wiring)
        job = Job(task, limits, request.seed, request.best_effort, request.folder, request.progress)
        best = _best_attempt(job, request.polish)
    memory = best.memory
    if best.wrong.any() and not request.best_effort:
        raise refusal(job, memory, best.wrong)
    if breaches := limits.breaches(memory.layer.connection_list(), memory.size):
        raise RuntimeError(f"training broke the limits on {', '.join(breaches)}, which is a bug")
    memory.settings |= limits.settings(memory.size)
    return memory


class _Attempt:
    """The memory of one plan.

    Attributes:
        wrong: Where one step from each clean pattern errs, (count, out).
    """

    def __init__(self, job: Job, network: Connections) -> None:
        self._job, self.memory = job, job.task.assemble(network, job.limits.bits)
        rows, targets = self.memory.pattern_rows(), self.memory.targets
        wanted = rows if targets is None else targets.reshape(len(rows), -1)
        self.wrong = self.memory(rows).reshape(wanted.shape) != wanted
        # Neurons that a stage never reached would make every pattern look lost.
        reached = self.wrong.index_fill(1, job.task.positions[len(network.counts) :], False)
        self.wrong = reached if reached.any() else self.wrong

    @cached_property
    def recall(self) -> float:
        """The share recalled from the damage that the task expects."""
        task, memory = self._job.task, self.memory
        flips = round(task.noise * memory.size) if task.damage is None else 0
        for probes in (_FEW_PROBES, _MANY_PROBES):
            share = measure_recall(
                memory, flips=flips, damage=task.damage, probes=probes, seed=self._job.seed
            ).mean
            if not 0.95 < share < 1:
                break
        return share

    @property
    def lost(self) -> int:
        """The number of patterns that are not fixed points."""
        return int(self.wrong.any(1).sum())

    def reaches(self, recall: float) -> bool:
        """Whether every pattern is stored, and this share of the probes is recalled."""
        return not self.lost and self.recall >= recall


def _best_attempt(job: Job, polish: bool) -> _Attempt:
    task, attempts = job.task, []
    done: dict[plans.Plan, Connections] = {(): _no_neurons(task.inputs)}
    if task.neurons == 0 or task.size <= task.autoassociative:
        return _Attempt(job, done[()])

    def attempt(plan: plans.Plan) -> bool:
        """Run the stages of `plan` that no earlier one has. Return whether they all finished."""
        try:
            for end, stage in enumerate(plan, 1):
                if plan[:end] not in done:
                    done[plan[:end]] = stage(job, done[plan[: end - 1]])
        except GaveUp as stop:
            attempts.append(_Attempt(job, stop.network))
            return False
        attempts.append(_Attempt(job, done[plan]))
        return True

    for plan in plans.by_neuron(job):
        attempt(plan)
        first = attempts[0]
        nearly = polish and not first.lost and _POLISHED[0] <= first.recall < _POLISHED[1]
        if not plans.worth_more(job, not first.lost, nearly) or first.reaches(_GOOD_RECALL):
            return first
    for plan in plans.whole_network(job):
        if not attempt(plan):
            return attempts[0]
        if attempts[-1].reaches(_POLISHED[1] if polish else _GOOD_RECALL):
            return attempts[-1]
        if attempts[-1].wrong.any(1).all() and not job.best_effort:
            break
    return min(attempts, key=lambda each: (each.lost, -each.recall))


def _no_neurons(like: Tensor) -> Connections:
    nothing = like.new_zeros(0, 0)
    return Connections.from_rows(nothing, nothing.bool())


def _check_fits(request: Request, limits: Limits) -> None:
    count, size = request.patterns.flatten(1).shape
    outputs = size if request.targets is None else request.targets[0].numel()
    check_fits(
        f"storing {count:,} patterns of size {size:,}",
        80 * count * size,
        "use fewer or smaller ones, or hidden=True",
    )
    if limits.bits is None:
        check_dense_fits(outputs * size)
    connections = outputs * limits.equal_share(outputs, size)
    if limits.bits is not None or limits.couple_neurons:
        check_fits(
            f"a memory of {connections:,} connections",
            (400 if limits.couple_neurons else 48) * connections,
            "give a smaller fan_in",
        )

"""Runs lists of stages until one gives a good enough memory."""

from collections.abc import Sequence
from functools import cached_property

from hamtorch.evaluation import measure_recall
from hamtorch.memories.associative.task import StoreTask
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.sparse.connections import Connections
from hamtorch.storing import plans
from hamtorch.storing.job import Job, Stage, TrainingAbandoned, refuse_self_connections, run_stages
from hamtorch.storing.request import REQUIRED_RECALL, StoreRequest
from hamtorch.support.seeds import seeded

# No further plan is tried from this recall on. The manual promises it.
_GOOD_RECALL = 0.995
# With `has_fallback`, a memory that recalls less than this is worth training further.
_GOOD_TRIAL_RECALL = 0.992
# Recall is measured again on many probes only if a few put it between `REQUIRED_RECALL` and 1.
_FEW_PROBES, _MANY_PROBES = 300, 2000


class Attempt:
    """The memory that one list of stages gave.

    Attributes:
        errors: Where one step from each clean pattern is wrong, (count, outputs).
        lost: The number of patterns that have such an error.
        finished: Whether every stage ran to its end.
    """

    def __init__(self, job: Job, task: StoreTask, network: Connections, finished: bool) -> None:
        self._job, self.finished = job, finished
        self.memory = task.assemble(network)
        rows, targets = self.memory.pattern_rows(), self.memory.targets
        expected = rows if targets is None else targets.reshape(len(rows), -1)
        errors = self.memory(rows).reshape(expected.shape) != expected
        # Neurons that an abandoned stage never reached would make every pattern look lost.
        trained_errors = errors.index_fill(1, task.positions[len(network.counts) :], False)
        self.errors = trained_errors if trained_errors.any() else errors
        self.lost = int(self.errors.any(1).sum())

    @cached_property
    def recall(self) -> float:
        """The share recalled from the damage that the job expects."""
        options, seed = self._job.options, self._job.seed
        flips = options.flips(self.memory.size)
        for probes in (_FEW_PROBES, _MANY_PROBES):
            recall = measure_recall(
                self.memory, flips=flips, damage=options.damage, probes=probes, seed=seed
            ).mean
            if not REQUIRED_RECALL < recall < 1:
                break
        return recall

    def reaches(self, recall: float) -> bool:
        """Whether every pattern is stored, and this share of the probes is recalled."""
        return not self.lost and self.recall >= recall


def best_attempt(request: StoreRequest[AssociativeMemory]) -> Attempt:
    """Train with the request's own stages, or else with the plans in turn."""
    task = StoreTask(request)
    job = Job(
        task=task,
        options=request.options,
        seed=request.seed,
        generator=seeded(request.seed, "stages"),
        best_effort=request.best_effort,
        folder=request.folder,
        progress=request.progress,
    )
    runner = _Runner(job, task)
    # With nothing to learn, or no other position to learn it from, biases are all there is.
    other_inputs = task.size - 1 if task.autoassociative else task.size
    if task.neurons == 0 or other_inputs <= 0:
        return runner.run([])
    if request.stages is not None:
        return runner.run((*request.stages, refuse_self_connections))

    attempts = []
    for plan in plans.by_neuron(job):
        attempt = runner.run(plan)
        nearly_enough = (
            request.has_fallback
            and attempt.reaches(REQUIRED_RECALL)
            and not attempt.reaches(_GOOD_TRIAL_RECALL)
        )
        may_improve = plans.whole_network_may_help(job, not attempt.lost, nearly_enough)
        if not may_improve or attempt.reaches(_GOOD_RECALL):
            return attempt
        attempts.append(attempt)
    for plan in plans.whole_network(job):
        attempt = runner.run(plan)
        attempts.append(attempt)
        if not attempt.finished:
            return attempts[0]
        if attempt.reaches(_GOOD_TRIAL_RECALL if request.has_fallback else _GOOD_RECALL):
            return attempt
        if attempt.lost == len(attempt.errors) and not job.best_effort:
            break
    return min(attempts, key=lambda attempt: (attempt.lost, -attempt.recall))


class _Runner:
    """Runs lists of stages, without repeating those that an earlier list began with."""

    def __init__(self, job: Job, task: StoreTask) -> None:
        self._job, self._task = job, task
        self._results: list[tuple[list[Stage], Connections]] = []

    def run(self, stages: Sequence[Stage]) -> Attempt:
        try:
            network = self._network_after(list(stages))
        except TrainingAbandoned as abandoned:
            return Attempt(self._job, self._task, abandoned.network, finished=False)
        return Attempt(self._job, self._task, network, finished=True)

    def _network_after(self, stages: list[Stage]) -> Connections:
        if not stages:
            return self._task.empty_network()
        for earlier_stages, network in self._results:
            if earlier_stages == stages:
                return network
        network = run_stages(stages[-1:], self._job, self._network_after(stages[:-1]))
        self._results.append((stages, network))
        return network

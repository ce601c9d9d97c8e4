"""Says why patterns could not be stored, and what to change."""

from torch import Tensor

from hamtorch.nn.memory import AssociativeMemory
from hamtorch.storing.job import Job
from hamtorch.storing.request import StorageError
from hamtorch.support.tables import describe

_MOST_SEARCHED = 200


def refusal(job: Job, memory: AssociativeMemory, wrong: Tensor) -> StorageError:
    """The error for a `memory` whose outputs are `wrong` (count, out) on its clean patterns."""
    lost, failing = (wrong.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    advice = _twins(memory, lost) or _cut_off(job)
    if advice is None:
        options = job.limits.to_loosen(memory.layer.connection_list(), memory.size, failing)
        if len(memory.threshold.levels) > 2:
            options.append("use fewer levels")
        advice = ", ".join(options)
    fault = "are not fixed points" if memory.autoassociative else "do not give their targets"
    return StorageError(
        f"{len(lost)} of {len(wrong)} patterns {fault} ({describe(lost)}): {advice}, "
        "use hidden=True, or ask for best effort",
        lost,
    )


def _twins(memory: AssociativeMemory, lost: list[int]) -> str | None:
    """Advice if a lost pattern has a twin that no weights could tell it from."""
    rows, targets = memory.pattern_rows(), memory.targets
    for index in lost[:_MOST_SEARCHED]:
        differences = rows != rows[index]
        if targets is None:
            twins = differences.sum(1) == 1
        else:
            twins = ~differences.any(1) & (targets != targets[index]).reshape(len(rows), -1).any(1)
        if twins.any():
            twin = int(twins.nonzero()[0])
            fault = "are the same, but have different targets"
            if targets is None:
                fault = f"differ in only one position ({int(differences[twin].nonzero()[0])})"
            return (
                f"patterns {min(index, twin)} and {max(index, twin)} {fault}, so drop or change one"
            )
    return None


def _cut_off(job: Job) -> str | None:
    """Advice if the wiring leaves a neuron that must vary with nothing to read."""
    task = job.task
    if task.allowed is None:
        return None
    own = task.allowed.diagonal().long() if task.autoassociative else 0
    positions = task.positions[task.allowed.sum(1) == own]
    if not len(positions):
        return None
    return (
        f"positions {describe(positions)} vary but may read no position that does, "
        "so permit more connections in allowed="
    )

"""What TensorBoard shows of a stored memory."""

from typing import Any

from hamtorch.diagnosis import attractors
from hamtorch.evaluation import measure_recall
from hamtorch.nn.base import Memory
from hamtorch.patterns.damage import flip_count
from hamtorch.storing.request import StoreRequest
from hamtorch.support.events import EventWriter
from hamtorch.support.processes import is_main
from hamtorch.training.curves import flip_grid

# Enough for a chart, at each of a dozen points on it.
_PROBES = 200
# Basin radii cost about 40 recalls a pattern, so a larger memory logs none.
_RADIUS_REPEATS, _MAX_RADII = 5, 500


def log_memory(memory: Memory, request: StoreRequest) -> None:
    """Log recall from damage, and where random starts end, if `request` has a folder."""
    if request.folder is None or not is_main():
        return
    noise, damage = request.options.noise, request.options.damage
    measures: dict[str, dict[str, Any]] = {"one_step": {"max_steps": 1}, "settled": {}}
    if memory.widen:
        measures["pruned"] = {"widen": False}
    with EventWriter(request.folder) as writer:
        for measure, options in measures.items():
            for flips in flip_grid(memory.size, flip_count(noise, memory.size)):
                recall = measure_recall(memory, flips=flips, probes=_PROBES, **options)
                writer.add_scalar(f"generalization/{measure}", recall.mean, flips)
            if damage is not None:
                recall = measure_recall(memory, damage=damage, probes=_PROBES, **options)
                writer.add_scalar(f"damage/{measure}", recall.mean, 0)
        if not memory.autoassociative:
            return
        repeats = _RADIUS_REPEATS if memory.count <= _MAX_RADII else 0
        survey = attractors(memory, _PROBES, repeats=repeats, seed=request.seed)
        for ending, share in survey.shares.items():
            writer.add_scalar(f"attractors/{ending}", share, 0)
        if survey.radii is not None:
            for pattern, radius in enumerate(survey.radii.tolist()):
                writer.add_scalar("attractors/basin_radius", radius, pattern)

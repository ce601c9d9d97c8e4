"""What TensorBoard shows of a stored memory."""

from hamtorch.diagnosis import attractors
from hamtorch.evaluation import measure_recall
from hamtorch.nn.base import Memory
from hamtorch.storing.request import Request
from hamtorch.support.events import EventWriter
from hamtorch.support.processes import is_main
from hamtorch.training.curves import flip_grid

_PROBES = 200
# Basin radii cost about 40 recalls a pattern, so a larger memory logs none.
_RADIUS_REPEATS, _MOST_RADII = 5, 500


def log_memory(memory: Memory, request: Request) -> None:
    """Log recall from damage, and where random starts end, if `request` has a folder."""
    if request.folder is None or not is_main():
        return
    with EventWriter(request.folder) as writer:
        for name, steps in (("one_step", 1), ("settled", 50)):
            for flips in flip_grid(memory.size, round(request.noise * memory.size)):
                share = measure_recall(memory, flips=flips, probes=_PROBES, max_steps=steps)
                writer.add_scalar(f"generalization/{name}", share.mean, flips)
            if (damage := request.damage) is not None:
                share = measure_recall(memory, damage=damage, probes=_PROBES, max_steps=steps)
                writer.add_scalar(f"damage/{name}", share.mean, 0)
        if memory.autoassociative:
            repeats = _RADIUS_REPEATS if memory.count <= _MOST_RADII else 0
            found = attractors(memory, _PROBES, repeats=repeats, seed=request.seed)
            for kind, part in found.shares.items():
                writer.add_scalar(f"attractors/{kind}", part, 0)
            for pattern, radius in enumerate([] if found.radii is None else found.radii.tolist()):
                writer.add_scalar("attractors/basin_radius", radius, pattern)

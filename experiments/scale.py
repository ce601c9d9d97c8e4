"""Large compact memories: time, peak memory and file size, and how they grow tenfold."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import hamtorch as ham
from experiments import data
from experiments.common import best_times, peak_gigabytes, report, start, timed
from hamtorch.support.seeds import seeded

_FAN_IN, _NOISE = 128, 0.05


def _measure(count: int, side: int, probes: int) -> list[str]:
    """Store photo patches and recall them. Call it in a fresh process, for an honest peak."""
    patterns = data.photo_patches(count, 0, side)
    memory, storing = timed(lambda: ham.store(patterns, _FAN_IN, _NOISE, bits=8))
    targets = patterns.flatten(1).float()[torch.arange(probes) % count]
    flips, generator = round(_NOISE * side**2), seeded(0, "probes")
    damaged = torch.cat(
        [ham.corrupt(some, flips, generator=generator) for some in targets.split(100)]
    )
    recalling = best_times({"recall": lambda: memory.recall(damaged)})["recall"]
    share = float((memory.recall(damaged).state == targets).all(1).double().mean())
    measured = f"{storing:.1f}", f"{1000 * recalling:.1f}", f"{peak_gigabytes():.2f}"
    return [f"{count} of {side}×{side}", f"{probes:,}", *measured, f"{share:.1%}"]


def _file_size(size: int, folder: Path) -> list[str]:
    layer = ham.CompactLayer.from_patterns(data.random(5, 0, size), fan_in=41)
    ham.save(ham.AssociativeMemory(layer), path := folder / "memory.safetensors")
    total = path.stat().st_size
    path.unlink()
    rest = (total - 3 * layer.connections) / size
    return [f"{size:,}", f"{layer.connections:,}", f"{total:,}", f"{rest:.1f}"]


def main() -> None:
    folder, quick = start("scale", __doc__)
    cases = [(3, 40, 1000), (30, 40, 1000), (3, 40, 10_000), (3, 128, 1000), (30, 128, 1000)]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = [pool.submit(_measure, *case).result() for case in cases[: 2 if quick else None]]
    header = ["Patterns", "Probes", "Store, s", "Recall, ms", "Peak, GB", "Recalled"]
    report(folder / "growth.md", header, rows)
    rows = [_file_size(size, folder) for size in (4096, 65_536)[: 1 if quick else None]]
    header = ["Neurons", "Connections", "Bytes", "Bytes a neuron beyond 3 a connection"]
    report(folder / "files.md", header, rows)


if __name__ == "__main__":
    main()

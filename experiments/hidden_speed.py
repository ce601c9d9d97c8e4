"""Times hidden memories: recall beside FAISS, and the time and peak memory of storing."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import best_times, peak_gigabytes, report, start, timed
from experiments.hidden_recall import embeddings
from hamtorch.support.seeds import seeded

_PROBES = 1024


def _photographs(count: int, seed: int) -> Tensor:
    """Crops of scikit-learn's two photographs, each enlarged to their 640 × 427."""
    photos, generator, crops = load_sample_images().images, np.random.default_rng(seed), []
    for place, (left, top, right, bottom) in enumerate(generator.integers(150, size=(count, 4))):
        box = (left, top, 640 - right, 427 - bottom)
        crops.append(np.asarray(Image.fromarray(photos[place % 2]).crop(box).resize((640, 427))))
    return torch.from_numpy(np.stack(crops))


def _searches(patterns: Tensor, probes: Tensor) -> dict[str, Callable[[int], Any]]:
    """FAISS's searches of the first few `probes`, which it gets already packed or cast."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    rows, queries = (each.flatten(1).numpy() for each in (patterns, probes))
    if len(patterns.unique()) == 2:
        indices = {"IndexBinaryFlat": faiss.IndexBinaryFlat(rows.shape[1])}
        rows, queries = (np.packbits(each > 0, axis=1) for each in (rows, queries))
    else:
        indices = {
            "IndexFlatL2": faiss.IndexFlatL2(rows.shape[1]),
            "IndexHNSWFlat": faiss.IndexHNSWFlat(rows.shape[1], 32),
        }
        rows, queries = rows.astype(np.float32), queries.astype(np.float32)
    for index in indices.values():
        index.add(rows)

    def search(index: Any, count: int) -> np.ndarray:
        return index.search(queries[:count], 1)[1][:, 0]

    return {name: partial(search, index) for name, index in indices.items()}


def _recall_rows(title: str, patterns: Tensor, fan_in: int, damage: Any) -> list[list[str]]:
    memory = ham.store(patterns, fan_in, hidden=True)
    probes = damage(patterns[:_PROBES], seeded(0, "probes"))
    calls = {"`recall`": lambda count: memory.recall(probes[:count]).pattern}
    calls |= _searches(patterns, probes)
    # Each library's threads spin for a while after a call, so each method runs many times in a row.
    batch, single = (
        best_times({name: partial(call, count) for name, call in calls.items()}, 2, repeats)
        for count, repeats in ((_PROBES, 8), (1, 100))
    )
    rows = []
    for name, call in calls.items():
        right = (patterns[call(_PROBES)] == patterns[:_PROBES]).flatten(1).all(1).double().mean()
        lead = batch[name] / batch["`recall`"]
        times = f"{1000 * batch[name]:.2f}", f"{lead:.1f}×", f"{1000 * single[name]:.3f}"
        rows.append([title, name, f"{right:.1%}", *times])
    return rows


def _storing_row(title: str, draw: Callable[[int], Tensor], fan_in: int | None) -> list[str]:
    """Call it in a fresh process, for an honest peak."""
    patterns = draw(0)
    memory, seconds = timed(lambda: ham.store(patterns, fan_in, hidden=fan_in and True))
    found = f"{memory.facts()['fan_in']}, {'given' if fan_in else 'found'}"
    return [title, found, f"{seconds:.1f}", f"{peak_gigabytes():.2f}"]


def main() -> None:
    folder, quick = start("hidden-speed", __doc__)
    # First, because a process starts from the peak memory of its parent.
    loads = [
        ("20 colour photographs, 640×427", partial(_photographs, 20), None),
        ("10,000 Fashion", partial(data.fashion, 10_000), 48),
        ("60,000 Fashion", partial(data.fashion, 60_000), None),
    ]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = [pool.submit(_storing_row, *load).result() for load in loads[: 1 if quick else None]]
    report(folder / "storing.md", ["Patterns", "Fan-in", "Store, s", "Peak, GB"], rows)
    digits, fashion, changed = data.digits(5000, 0), data.fashion(10_000, 0), ham.damage.changed
    cases = [
        ("5,000 digits, bool, 10% flips", digits > 0, 48, changed(0.1)),
        ("The same in int64", digits, 48, changed(0.1)),
        ("10,000 Fashion, 30% replaced", fashion, 48, changed(0.3)),
        ("10,000 Fashion, Gaussian 0.2", fashion, 48, ham.damage.gaussian(0.2)),
        ("5,000 embeddings, Gaussian 0.05", embeddings(5000, 0), 64, ham.damage.gaussian(0.05)),
    ]
    rows = [row for case in cases[: 1 if quick else None] for row in _recall_rows(*case)]
    header = ["Patterns", "Method", "Recall", "1,024 probes, ms", "Our lead", "1 probe, ms"]
    report(folder / "recall.md", header, rows)


if __name__ == "__main__":
    main()

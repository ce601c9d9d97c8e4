"""Times hidden memories: recall beside FAISS, adding, and the time and memory of storing."""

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
from experiments.hidden_panel import people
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


def _recall_rows(title: str, memory: ham.Memory, probes: Tensor) -> list[list[str]]:
    """The times for `probes`, which are damaged copies of the first patterns."""
    patterns = memory.patterns
    calls = {"`recall`": lambda count: memory.recall(probes[:count]).pattern}
    calls |= _searches(patterns, probes)
    # Each library's threads spin for a while after a call, so each method runs many times in a row.
    batch, single = (
        best_times({name: partial(call, count) for name, call in calls.items()}, 3, repeats, 0.2)
        for count, repeats in ((_PROBES, 8), (1, 100))
    )
    widened = f"{memory.recall(probes, widen=False).doubtful.double().mean():.1%}"
    rows = []
    for name, call in calls.items():
        right = (patterns[call(_PROBES)] == patterns[:_PROBES]).flatten(1).all(1).double().mean()
        times = []
        for seconds, digits in ((batch, 2), (single, 3)):
            lead = "" if rows == [] else f"{seconds[name] / seconds['`recall`']:.1f}×"
            times += [f"{1000 * seconds[name]:.{digits}f}", lead]
        labels = ["", name, ""] if rows else [title, name, widened]
        rows.append([*labels, f"{right:.1%}", *times])
    return rows


def _adding_row(title: str, images: Tensor, count: int) -> list[str]:
    """Adds the images past `count` one by one, with a recall after each."""
    memory = ham.store(images[:count]).add(images[count])
    seconds = []
    for image in images[count + 1 :]:
        seconds.append(timed(partial(memory.add, image))[1])
        memory.recall(image)
    anew = timed(lambda: ham.store(images[:1].flip(1), start=memory))[1]
    times = np.median(seconds), np.mean(seconds), anew
    return [title, *(f"{1000 * time:,.1f}" for time in times)]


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

    count = 2000 if quick else 20_000
    images = data.fashion(count + 300, 0)
    rows = [_adding_row("uint8", images, count), _adding_row("float32", images / 255, count)]
    header = ["Images", "`add`, median ms", "Mean", "`store(start=)`"]
    report(folder / "adding.md", header, rows)

    digits, fashion, changed = data.digits(5000, 0), data.fashion(10_000, 0), ham.damage.changed
    cases = [
        ("5,000 digits, bool, 10% flips", digits > 0, changed(0.1)),
        ("The same in float32", digits.float(), changed(0.1)),
        ("The same in int64", digits, changed(0.1)),
        ("5,000 digits, bool, 30% flips", digits > 0, changed(0.3)),
        ("10,000 Fashion, 30% replaced", fashion, changed(0.3)),
        ("10,000 Fashion, Gaussian 0.2", fashion, ham.damage.gaussian(0.2)),
        ("10,000 Fashion, Gaussian 0.6", fashion, ham.damage.gaussian(0.6)),
        ("5,000 embeddings, Gaussian 0.05", embeddings(5000, 0), ham.damage.gaussian(0.05)),
        ("3,000 records, one field changed", people(3000, 0), changed(1 / 8)),
    ]
    rows = []
    for title, patterns, damage in cases[: 1 if quick else None]:
        probes = damage(patterns[:_PROBES], seeded(0, "probes"))
        rows += _recall_rows(title, ham.store(patterns), probes)
    header = ["Patterns", "Method", "Unclear", "Recall", "1,024 probes, ms", "Our lead"]
    report(folder / "recall.md", [*header, "1 probe, ms", "Our lead"], rows)


if __name__ == "__main__":
    main()

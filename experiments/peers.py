"""Sets `store` beside other associative memories, on recall, connections, bytes and time."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import hopfieldkit
import numpy as np
import torch
import torchhd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import report, start, timed
from hamtorch.maths.measures import exact
from hamtorch.plots.figures import new_figure, save_figure
from hamtorch.support.files import write_json
from hamtorch.support.seeds import seeded

_PROBES, _STEPS = 400, 50


class _Built(NamedTuple):
    """A stored set. Peers count as float32 weights, dense or with 16-bit sources."""

    method: str
    fan_in: int | None
    connections: int
    bytes: int
    store_seconds: float
    recall: Callable[[Tensor], Tensor]


def _ours(patterns: Tensor, noise: float, fan_in: int | None, folder: Path) -> _Built:
    memory, seconds = timed(lambda: ham.store(patterns, fan_in, noise, bits=8, best_effort=True))
    ham.save(memory, path := folder / "memory.safetensors")
    size = path.stat().st_size
    path.unlink()
    return _Built(
        "`store`, 8-bit",
        fan_in,
        memory.connections,
        size,
        seconds,
        lambda probes: memory.recall(probes, _STEPS).state,
    )


def _weighted(
    method: str, layer: ham.HebbianLayer, fan_in: int | None, seconds: float, recall: Callable
) -> _Built:
    layer = copy.deepcopy(layer).prune(fan_in=fan_in)
    size = min(4 * layer.weight.numel(), 6 * layer.connections)
    return _Built(method, fan_in, layer.connections, size, seconds, partial(recall, layer))


def _synchronous(layer: ham.HebbianLayer, probes: Tensor) -> Tensor:
    return ham.AssociativeMemory(layer).recall(probes, _STEPS).state


def _peers(patterns: Tensor, fan_ins: tuple[int | None, ...]) -> Iterator[_Built]:
    count, size = patterns.shape
    for method, prior in (("Hebb", "hebb"), ("pseudo-inverse", "projection")):
        layer, seconds = timed(partial(ham.HebbianLayer.from_patterns, patterns, prior=prior))
        yield from (_weighted(method, layer, fan_in, seconds, _synchronous) for fan_in in fan_ins)

    network = hopfieldkit.PerceptronHopfieldNetwork(size, kappa=1)
    _, seconds = timed(lambda: network.fit(patterns.numpy(), seed=0))
    layer = ham.HebbianLayer.from_weight(network.weights)

    def by_hopfieldkit(pruned: ham.HebbianLayer, probes: Tensor) -> Tensor:
        network.weights = pruned.masked_weight.detach().numpy()
        ends = [network.recall(probe, max_steps=20, seed=0) for probe in probes.numpy()]
        return torch.from_numpy(np.stack(ends))

    yield from (_weighted("hopfieldkit", layer, each, seconds, by_hopfieldkit) for each in fan_ins)

    hopfield = torchhd.memory.Hopfield(size)
    _, seconds = timed(lambda: hopfield.write(patterns))

    def by_torchhd(probes: Tensor) -> Tensor:
        for _ in range(_STEPS):
            probes = torch.where(hopfield.read(probes) > 0, 1.0, -1.0)
        return probes

    yield _Built("torchhd", None, size * (size - 1), 4 * size**2, seconds, by_torchhd)
    # The lookup keeps the patterns themselves, at a bit a position.
    yield _Built(
        "modern Hopfield",
        None,
        count * size,
        count * size // 8,
        0,
        lambda probes: torchhd.memory.attention(probes, patterns, patterns, beta=1).sign(),
    )


def _draw(panel: Axes, rows: list[dict], cost: str) -> None:
    for method, marker in zip(dict.fromkeys(row["method"] for row in rows), "osD^v*", strict=True):
        line = [(row[cost], row["recall"]) for row in rows if row["method"] == method]
        panel.plot(*zip(*line, strict=True), marker=marker, label=method.replace("`", ""))
    panel.set(xscale="log", xlabel=cost, ylabel="share recalled", ylim=(-0.03, 1.03))
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 3, 6) if cost == "connections" else (1, 3)))
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.minorticks_off()


def main() -> None:
    folder, quick = start("peers", __doc__)
    tasks = {
        "50 digits, 10% flips": (data.digits(50, 0), 0.1, (10, 20, 39, 157, None)),
        "200 digits, 10% flips": (data.digits(200, 0), 0.1, (39, 78, 157, 392, None)),
        "160 random of size 256, 5% flips": (data.random(160, 0, 256), 0.05, (96, 128, 192, None)),
    }
    ham.store(data.random(2, 0, size=300), bits=8).recall(data.random(400, 0, size=300))
    figure, panels = new_figure(2, 3, "Recall against cost; peers are pruned by magnitude")
    found = {}
    for column, (name, (values, noise, fan_ins)) in enumerate(
        list(tasks.items())[: 1 if quick else 3]
    ):
        patterns = torch.where(values.flatten(1) > 0, 1.0, -1.0)
        targets = patterns.repeat(-(-_PROBES // len(patterns)), 1)
        probes = ham.corrupt(
            targets, round(noise * targets.shape[1]), generator=seeded(0, "probes")
        )
        found[name] = rows = []
        ours = [_ours(patterns, noise, fan_in, folder) for fan_in in fan_ins]
        for built in (*ours, *_peers(patterns, fan_ins)):
            states, seconds = timed(partial(built.recall, probes))
            recall = float(exact(states, targets).double().mean())
            rows.append(
                built._asdict() | {"recall": recall, "probe_seconds": seconds / len(probes)}
            )
        for panel, cost in ((panels[column], "connections"), (panels[column + 3], "bytes")):
            _draw(panel, rows, cost)
        panels[column].set_title(name)
        table = [
            [
                row["method"],
                row["fan_in"] or "all",
                f"{row['recall']:.1%}",
                f"{row['connections']:,}",
                f"{row['bytes']:,}",
                f"{row['store_seconds']:.2f}",
                f"{1e6 * row['probe_seconds']:,.0f}",
            ]
            for row in rows
        ]
        header = [name, "Fan-in", "Recall", "Connections", "Bytes", "Store, s", "µs a probe"]
        report(folder / f"results-{column + 1}.md", header, table)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    save_figure(figure, folder / "peers.png")
    write_json(folder / "results.json", found)


if __name__ == "__main__":
    main()

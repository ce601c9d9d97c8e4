"""Sets `store` beside other associative memories, on recall, connections, bytes and time."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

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

_PROBES, _STEPS = 600, 50
_HIDDEN_FAN_INS = (2, 4, 8, 16, 32)


class _Case(NamedTuple):
    patterns: Tensor
    noise: float
    fan_ins: tuple[int | None, ...]
    budgets: tuple[int, ...]


class _Built(NamedTuple):
    """A stored set. Peers count as float32 weights, dense or with 16-bit sources."""

    method: str
    fan_in: int | None
    connections: int
    bytes: int
    store_seconds: float
    recall: Callable[[Tensor], Tensor]


def _stored(method: str, patterns: Tensor, folder: Path, **options: Any) -> _Built:
    memory, seconds = timed(lambda: ham.store(patterns, best_effort=True, **options))
    ham.save(memory, path := folder / "memory.safetensors")
    size = path.stat().st_size
    path.unlink()
    return _Built(
        method,
        options.get("fan_in"),
        memory.connections,
        size,
        seconds,
        # Only the pruned search keeps to the connections that are counted.
        lambda probes: memory.recall(probes, _STEPS, widen=False).state,
    )


def _ours(case: _Case, patterns: Tensor, folder: Path) -> Iterator[_Built]:
    stored = partial(_stored, patterns=patterns, folder=folder, noise=case.noise)
    for budget in case.budgets:
        yield stored("`store(connections=)`, 8-bit", connections=budget, bits=8)
    for fan_in in case.fan_ins:
        with mock.patch("hamtorch.storing.plans.whole_network_may_help", return_value=False):
            built = stored("its first stages alone", fan_in=fan_in, bits=8)
        yield built
    for fan_in in _HIDDEN_FAN_INS:
        yield stored("`store(hidden=True)`", fan_in=fan_in, hidden=True)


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
    for method, marker in zip(
        dict.fromkeys(row["method"] for row in rows), "oPXsD^v*", strict=True
    ):
        line = [(row[cost], row["recall"]) for row in rows if row["method"] == method]
        panel.plot(*zip(*line, strict=True), marker=marker, label=method.replace("`", ""))
    panel.set(xscale="log", xlabel=cost, ylabel="share recalled", ylim=(-0.03, 1.03))
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 3, 6) if cost == "connections" else (1, 3)))
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.minorticks_off()


def main() -> None:
    folder, quick = start("peers", __doc__)
    tasks = {
        "50 digits, 10% flips": _Case(
            data.digits(50, 0), 0.1, (10, 15, 20, 39, 157, None), (3000, 3800, 5000)
        ),
        "200 digits, 10% flips": _Case(
            data.digits(200, 0), 0.1, (39, 78, 157, 392, None), (13_000, 18_000, 26_000)
        ),
        "160 random of size 256, 5% flips": _Case(
            data.random(160, 0, 256), 0.05, (96, 128, 192, None), (22_000, 32_000)
        ),
    }
    ham.store(data.random(2, 0, size=300), bits=8).recall(data.random(400, 0, size=300))
    figure, panels = new_figure(2, 3, "Recall against cost; peers are pruned by magnitude")
    found = {}
    for column, (name, case) in enumerate(list(tasks.items())[: 1 if quick else 3]):
        patterns = torch.where(case.patterns.flatten(1) > 0, 1.0, -1.0)
        targets = patterns.repeat(-(-_PROBES // len(patterns)), 1)
        probes = ham.corrupt(
            targets, round(case.noise * targets.shape[1]), generator=seeded(0, "probes")
        )
        found[name] = rows = []
        for built in (*_ours(case, patterns, folder), *_peers(patterns, case.fan_ins)):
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
                row["fan_in"] or "any",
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
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    save_figure(figure, folder / "peers.png")
    write_json(folder / "results.json", found)


if __name__ == "__main__":
    main()

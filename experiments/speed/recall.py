"""Every way to recall, beside the plain NumPy or torch that a user would write instead."""

from collections.abc import Iterator
from functools import partial

import torch

import hamtorch as ham
from experiments import data
from experiments.speed.race import Plain, Race
from hamtorch.support.seeds import seeded

_FIXED_COST = "checking the probe and reading the layer's tensors cost more than so small a sum"


def memory_races(name: str, dense: ham.AssociativeMemory, flips: int) -> Iterator[Race]:
    patterns, size = dense.pattern_rows().float(), dense.size
    clean = patterns[torch.arange(1000) % len(patterns)]
    probes = ham.corrupt(clean, flips, dense.levels.values, generator=seeded(0, name))
    masks = {"half": torch.arange(size) < size // 2, "a random half": torch.rand(1000, size) < 0.5}
    for kind, memory in (("compact", dense.compact(8)), ("dense", dense)):
        yield from _kind_races(f"{name}, {kind}", memory, probes, clean, masks)


def _kind_races(
    name: str, memory: ham.AssociativeMemory, probes: torch.Tensor, clean: torch.Tensor, masks: dict
) -> Iterator[Race]:
    plain, one, recall = Plain(memory), probes[0], memory.recall
    rows, row = probes.numpy(), one.numpy()

    def batch() -> object:
        return recall(probes)

    yield Race(
        f"{name}: one probe", lambda: recall(one), "NumPy", lambda: plain.iterated(row), _FIXED_COST
    )
    yield Race(f"{name}: 1,000 probes", batch, "NumPy", lambda: plain.iterated(rows))
    if len(plain.thresholds) == 1:
        yield Race(
            f"{name}: one probe, asynchronous",
            lambda: recall(one, asynchronous=True),
            "NumPy",
            lambda: plain.neuron_by_neuron(row),
        )
        yield Race(
            f"{name}: one probe, 10 sweeps at a temperature",
            lambda: recall(one, 10, asynchronous=True, temperature=0.1),
            "NumPy",
            lambda: plain.neuron_by_neuron(row, 10, 0.05 * memory.size),
        )
        yield Race(
            f"{name}: `trajectory`, neuron by neuron",
            lambda: memory.trajectory(one, asynchronous=True),
            "NumPy, keeping nothing",
            lambda: plain.neuron_by_neuron(row),
        )
    if "dense" in name:
        return
    beside = "its own plain recall"
    yield Race(
        f"{name}: 1,000, asynchronous", lambda: recall(probes, asynchronous=True), beside, batch
    )
    for part, known in masks.items():
        yield Race(
            f"{name}: 1,000, {part} known",
            lambda known=known: recall(clean, known=known),
            beside,
            batch,
            "soft sweeps come first",
        )


def hidden_races() -> Iterator[Race]:
    for name, patterns in (
        ("1,000 digits", data.digits(1000, 0)),
        ("5,000 images", data.fashion(5000, 0)),
    ):
        memory, rows = ham.store(patterns, 48, hidden=True), patterns.flatten(1).float()
        probes, lengths = ham.corrupt(rows[:1000], 78), rows.square().sum(1) / 2

        def lookup(
            batch: torch.Tensor, rows: torch.Tensor = rows, lengths: torch.Tensor = lengths
        ) -> object:
            return rows[(batch @ rows.T - lengths).argmax(-1)]

        for label, batch in (("one probe", probes[0]), ("1,000 probes", probes)):
            call = f"{name}, hidden: {label}"
            yield Race(
                call,
                partial(memory.recall, batch),
                "torch lookup",
                partial(lookup, batch),
                "checking the probe and judging its answer take longer than a product this small",
            )


def step_races(size: int = 4096) -> Iterator[Race]:
    """One step of a large memory, as a whole public call."""
    patterns = data.random(21, 0, size)
    for fan_in, bits, count, dtype in (
        (205, 1, 256, torch.int8),
        (205, 8, 256, torch.float32),
        (41, 8, 256, torch.float32),
        (205, 8, 1, torch.float32),
    ):
        layer = ham.CompactLayer.from_patterns(patterns, fan_in=fan_in).compact(bits)
        memory, floats = ham.AssociativeMemory(layer), data.random(count, 1, size)
        probes = floats.to(dtype)
        weight = layer.dense().weight.detach()
        if bits == 1:
            weight = weight.sign()

        def dense(floats: torch.Tensor = floats, weight: torch.Tensor = weight) -> torch.Tensor:
            return torch.where(floats @ weight.T > 0, 1.0, -1.0)

        assert torch.equal(memory(probes), dense())
        kind = str(dtype).removeprefix("torch.")
        call = f"One step, N={size:,}, fan-in {fan_in}, {bits}-bit: {count} as {kind}"
        yield Race(
            call, lambda memory=memory, probes=probes: memory(probes), "dense float32", dense
        )


def races() -> Iterator[Race]:
    yield from memory_races("50 digits", ham.store(data.digits(50, 0), 39, 0.1), 78)
    yield from memory_races("20 digits in 16 greys", ham.store(data.digits(20, 0, 16), 100), 20)
    yield from hidden_races()
    yield from step_races()

"""A hidden memory's file in ONNX Runtime, beside `recall`, on Fashion-MNIST."""

from pathlib import Path

import torch
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import best_times, report, start
from hamtorch.support.seeds import seeded

PROBES = 1000


def row_of(memory: ham.Memory, probes: Tensor, path: Path) -> list[str]:
    """The milliseconds of the call and of the file, and the probes on which they differ."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(ham.export_onnx(memory, path, overwrite=True), options)
    inputs = {"probes": probes.numpy()}
    calls = {"recall": lambda: memory.recall(probes), "file": lambda: session.run(None, inputs)}
    times = best_times(calls, rounds=1, pause=0.2)
    result = memory.recall(probes)
    _, pattern, doubtful = map(torch.from_numpy, session.run(None, inputs))
    differing = (pattern != result.pattern) | (doubtful != result.doubtful)
    return [*(f"{1000 * seconds:,.0f}" for seconds in times.values()), str(int(differing.sum()))]


def main() -> None:
    folder, quick = start("onnx-speed", __doc__)
    count = PROBES if quick else 10_000
    images = data.fashion(count + PROBES, 0)
    memory = ham.store(images[:count], hidden=True)
    generator = seeded(0, "probes")
    clean = images[:PROBES].float()
    noise = torch.randint(256, clean.shape, generator=generator)
    replaced = torch.where(torch.rand(clean.shape, generator=generator) < 0.3, noise, clean)
    new = images[count:].float()

    cases = [(None, "30% replaced", replaced), (None, "Never stored", new)]
    cases += [(metric, "Never stored", new) for metric in ("euclidean", "manhattan")]
    rows = []
    for metric, name, probes in cases:
        memory.metric = metric
        rows.append([metric or "default", name, *row_of(memory, probes, folder / "memory.onnx")])
    header = ["Rule", "Probes", "`recall`, ms", "ONNX Runtime, ms", "Answers that differ"]
    report(folder / "onnx-speed.md", header, rows)


if __name__ == "__main__":
    main()

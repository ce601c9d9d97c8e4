"""A memory as plain tables, for hardware tools."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hamtorch.nn.memory import AssociativeMemory
from hamtorch.support.files import StrPath, atomic_path, check_writable


@torch.no_grad()
def export_csv(
    memory: AssociativeMemory, folder: StrPath, *, overwrite: bool = False
) -> list[Path]:
    """Write `connections.csv`, `neurons.csv` and `levels.csv` into `folder`; return the paths.

    A neuron's output is levels[number of its thresholds below the sum of weight × input]. Biases
    and scales are folded into the thresholds. For few-bit weights and whole levels, every number
    is whole and the tables reproduce the memory exactly.
    """
    listed = memory.layer.connection_list().to("cpu")
    levels, thresholds = (
        each.cpu().double() for each in (memory.threshold.levels, memory.threshold.thresholds)
    )
    if listed.weights.is_floating_point() or not torch.equal(levels, levels.round()):
        edges = (thresholds - listed.bias.double()[:, None]) / listed.scale.double()[:, None]
    else:
        edges = listed.cuts(thresholds, float(levels.abs().max()))
    tables: dict[str, dict[str, Tensor]] = {
        "connections": {
            "source": listed.sources,
            "target": listed.targets(),
            "weight": listed.weights,
        },
        "neurons": {
            "neuron": torch.arange(len(edges)),
            **{f"threshold_{place}": column for place, column in enumerate(edges.T)},
        },
        "levels": {"level": levels},
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [check_writable(Path(folder, f"{name}.csv"), overwrite=overwrite) for name in tables]
    for path, columns in zip(paths, tables.values(), strict=True):
        rows = torch.stack([column.double() for column in columns.values()], 1).numpy()
        with atomic_path(path) as scratch:
            np.savetxt(
                scratch, rows, fmt="%.17g", delimiter=",", header=",".join(columns), comments=""
            )
    return paths

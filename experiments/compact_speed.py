"""Times one step of a compact memory, as a whole public call, beside dense and sparse peers."""

import warnings
from collections.abc import Callable

import torch
import torchhd
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import best_times, report, start
from hamtorch.support.seeds import seeded

_SIZE = 4096


def _steps(memory: ham.AssociativeMemory) -> dict[str, Callable[[Tensor], Tensor]]:
    """The same step by each method, from float32 probes (batch, N) to float32 states."""
    weight = memory.layer.connection_list().dense(_SIZE)[0]
    linear, hopfield = torch.nn.Linear(_SIZE, _SIZE, bias=False), torchhd.memory.Hopfield(_SIZE)
    linear.weight.copy_(weight)
    hopfield.memory.copy_(weight)
    codes = weight.to(torch.int8)
    with warnings.catch_warnings(action="ignore"):
        rows = weight.to_sparse_csr()
    return {
        "compact": memory,
        "dense float32": lambda probes: linear(probes).sign_(),
        "dense int8": lambda probes: torch._int_mm(probes.to(torch.int8), codes.T).sign_().float(),
        "sparse CSR": lambda probes: (
            rows.mv(probes[0])[None] if len(probes) == 1 else (rows @ probes.T.contiguous()).T
        ).sign(),
        "torchhd": lambda probes: hopfield.read(probes).sign_(),
    }


@torch.no_grad()
def main() -> None:
    folder, quick = start("compact-speed", __doc__)
    # Odd weights and an odd fan-in give no ties, so every method must give the same states.
    patterns, rows = data.random(21, 0, _SIZE), []
    for fan_in, batch in ((205, 256), (41, 256), (205, 1)):
        memory = ham.AssociativeMemory(ham.CompactLayer.from_patterns(patterns, fan_in=fan_in))
        probes = ham.random_patterns(batch, _SIZE, generator=seeded(0, "probes"))
        steps = _steps(memory)
        expected = steps["dense float32"](probes)
        seconds = best_times(
            {name: lambda step=step, probes=probes: step(probes) for name, step in steps.items()},
            rounds=2 if quick else 10,
            repeats=5,
        )
        rows.append([fan_in, batch, f"{1000 * seconds['dense float32']:.3g}"])
        for name, step in steps.items():
            wrong = "" if torch.equal(step(probes), expected) else " (wrong states)"
            if name != "dense float32":
                rows[-1].append(f"{seconds['dense float32'] / seconds[name]:.1f}×{wrong}")
    others = [name for name in steps if name != "dense float32"]
    report(folder / "results.md", ["Fan-in", "Probes", "Dense float32, ms", *others], rows)


if __name__ == "__main__":
    main()

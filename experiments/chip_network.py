"""Classifiers trained for a chip: accuracy against lookup tables, and each checked in Icarus."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import hamtorch as ham
from experiments import data
from experiments.common import command_line, report, timed
from experiments.synthesis import simulate, synthesise
from hamtorch.support.files import new_run_folder
from hamtorch.support.seeds import seeded

EPOCHS, BATCH, RATE, SIMULATED = 40, 256, 0.005, 1000
# The neurons of the first layer. The second has half as many, and a class reads a sixteenth.
WIDTHS = (250, 500, 1000, 2000)
# The greys above which a pixel takes each next level.
INPUT_THRESHOLDS = {2: (64,), 4: (32, 96, 160)}

Images = tuple[Tensor, Tensor]


class Design(NamedTuple):
    """What sets one network apart from the others."""

    width: int
    bits: int = 4
    levels: int = 2
    hebbian: bool = True
    seed: int = 0


def untrained(design: Design) -> tuple[nn.Sequential, dict[str, int]]:
    """The dense model, and fan-ins at which each hidden neuron reads six bits."""
    levels = 2.0 * torch.arange(design.levels) - (design.levels - 1)

    def hidden(inputs: int, neurons: int) -> list[nn.Module]:
        threshold = ham.MultilevelThreshold(levels, (levels[1:] - 1) / 2, scale=0.3)
        return [nn.Linear(inputs, neurons), nn.BatchNorm1d(neurons), threshold]

    width, fan_in = design.width, 6 // (design.levels - 1).bit_length()
    model = nn.Sequential(
        ham.MultilevelThreshold(levels, INPUT_THRESHOLDS[design.levels]),
        *hidden(784, width),
        *hidden(width, width // 2),
        nn.Linear(width // 2, 10),
    )
    return model, {"1": fan_in, "4": fan_in, "7": width // 16}


def trained(design: Design, images: Tensor, labels: Tensor, epochs: int) -> nn.Sequential:
    """The network of `design`, in evaluation mode."""
    torch.manual_seed(design.seed)
    model, fan_in = untrained(design)
    examples = images[:2048] if design.hebbian else None
    ham.sparsify(model, fan_in=fan_in, data=examples, fresh=True, bits=design.bits)
    batches = len(images) // BATCH
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    rewirer = ham.Rewirer(model, optimizer, epochs * batches, fan_in=fan_in)
    for _ in range(epochs):
        for batch in torch.randperm(len(images))[: batches * BATCH].view(batches, BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
            rewirer.step()
    return model.eval()


def measured(design: Design, train: Images, test: Images, epochs: int, folder: Path) -> list:
    """Its accuracy, tables, flip-flops, depth and seconds of training. Icarus must agree."""
    model, seconds = timed(lambda: trained(design, *train, epochs))
    images, labels = test
    with torch.no_grad():
        accuracy = float((model(images).argmax(1) == labels).double().mean())
    module, bench, _ = ham.export_verilog(model, folder, probes=images[:SIMULATED], overwrite=True)
    simulate(module, bench)
    row = [round(100 * accuracy, 2), *synthesise(module), round(seconds)]
    print(design, row, flush=True)
    return row


def plot(rows: list[list], path: Path) -> None:
    """Accuracy against tables, from rows that start (data, wiring, width, accuracy, tables)."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    names = list(dict.fromkeys(row[0] for row in rows))
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        for wiring, style in ("Hebbian", "o-"), ("Random", "s--"):
            points = [(row[4], row[3]) for row in rows if row[:2] == [name, wiring]]
            axes.plot(*zip(*points, strict=True), style, label=f"{wiring} wiring")
        axes.set(title=name, xlabel="Six-input lookup tables", ylabel="Test accuracy, %")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def signed_memory(seed: int) -> list:
    """The recall of 50 digits with four fifths of the sources excitatory, and with all free."""
    digits = data.digits(50, seed)
    signs = torch.where(torch.randperm(784, generator=seeded(seed, "signs")) < 0.8 * 784, 1, -1)
    row: list = [seed]
    for wiring in ham.Wiring(signs=signs), None:
        memory = ham.store(digits, fan_in=64, noise=0.1, bits=4, wiring=wiring)
        row.append(f"{ham.measure_recall(memory, flips=78, probes=5000, seed=9).mean:.2%}")
    return row


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="a folder of its four files")
    args = parser.parse_args()
    if not (shutil.which("yosys") and shutil.which("iverilog")):
        raise SystemExit("this experiment needs Yosys and Icarus Verilog (yosys, iverilog)")
    folder = new_run_folder(args.logdir, "chip_network")
    print(f"Writing to {folder}", flush=True)
    epochs, widths = (2, WIDTHS[:2]) if args.quick else (EPOCHS, WIDTHS)
    sets = {
        "MNIST": [data.idx_set(args.mnist, part) for part in ("train", "t10k")],
        "Fashion-MNIST": [data.fashion_set(part) for part in ("train", "t10k")],
    }

    def measure(name: str, design: Design) -> list:
        train, test = ((images.flatten(1).float(), labels) for images, labels in sets[name])
        return measured(design, train, test, epochs, folder / "verilog")

    columns = ["Accuracy, %", "Lookup tables", "Flip-flops", "Depth", "Training, s"]
    rows = [
        [name, wiring, width, *measure(name, Design(width, hebbian=wiring == "Hebbian"))]
        for name in sets
        for wiring in ("Hebbian", "Random")
        for width in widths
    ]
    report(folder / "sizes.md", ["Data", "Wiring", "Width", *columns], rows)
    plot(rows, folder / "chip-tables.png")
    designs = [Design(widths[-1], seed=seed) for seed in (1, 2)]
    designs += [Design(widths[-1], 1), Design(widths[-2], 4, 4), Design(widths[-2], 1, 4)]
    rows = [[*design[:3], design.seed, *measure("MNIST", design)] for design in designs]
    report(folder / "bits.md", ["Width", "Bits", "Levels", "Seed", *columns], rows)
    report(folder / "signs.md", ["Seed", "With signs", "Free"], map(signed_memory, range(3)))


if __name__ == "__main__":
    main()

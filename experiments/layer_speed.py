"""The layers and the threshold beside `nn.Linear`, `torch.nn.utils.prune` and `tanh`."""

import copy
import io
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from torch.nn.utils import prune

import hamtorch as ham
from experiments.common import best_times, report, start

_FAN_IN = 64


def adam_step(layer: nn.Module, rows: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.Adam(layer.parameters())

    def step() -> None:
        optimizer.zero_grad()
        rows.grad = None
        layer(rows).square().mean().backward()
        optimizer.step()

    return step


def inference(layer: nn.Module, rows: torch.Tensor) -> Callable[[], object]:
    return torch.no_grad()(lambda: layer(rows))


def state_bytes(layer: nn.Module) -> int:
    torch.save(layer.state_dict(), file := io.BytesIO())
    return file.tell()


def layer_rows(inputs: int, outputs: int, batch: int, rounds: int) -> Iterator[list[str]]:
    linear = nn.Linear(inputs, outputs)
    rows = torch.randn(batch, inputs)
    pruned = ham.HebbianLayer.from_linear(linear, fan_in=_FAN_IN)
    layers = {
        "linear": linear,
        "prune": prune.custom_from_mask(copy.deepcopy(linear), "weight", pruned.mask),
        "masked": pruned,
        "compact": pruned.compact(trainable=True),
    }
    size = f"{inputs}→{outputs}"
    for job, make_call, batch_rows in (
        (f"Adam step, batch {batch}", adam_step, rows),
        ("the same, with input gradients", adam_step, rows.clone().requires_grad_()),
        (f"inference, batch {batch}", inference, rows),
        ("inference, one row", inference, rows[:1]),
    ):
        calls = {name: make_call(layer, batch_rows) for name, layer in layers.items()}
        base, *others = best_times(calls, rounds, 4).values()
        yield [size, job, f"{1e3 * base:.3g} ms", *ratios(others, base)]
    base, *others = map(state_bytes, layers.values())
    yield [size, "state dict", f"{base / 1e6:.3g} MB", *ratios(others, base)]


def ratios(values: Sequence[float], base: float) -> list[str]:
    return [f"{value / base:.2f}" for value in values]


def threshold_row(shape: tuple[int, int], rounds: int) -> list[str]:
    field = torch.randn(shape, requires_grad=True)
    errors = torch.randn(shape)

    def forward_and_backward(neuron: nn.Module) -> Callable[[], object]:
        return lambda: torch.autograd.grad(neuron(field), field, errors)

    neurons = nn.Tanh(), ham.MultilevelThreshold(), ham.MultilevelThreshold((-3, -1, 1, 3))
    calls = {str(neuron): forward_and_backward(neuron) for neuron in neurons}
    base, *others = best_times(calls, rounds, 20).values()
    return ["×".join(map(str, shape)), f"{1e3 * base:.3g} ms", *ratios(others, base)]


def compact_rows(rounds: int) -> Iterator[list[str]]:
    """A compact layer's training step beside a dense one's, and its compiled calls beside eager."""

    def row(job: str, call: Callable, beside: str, baseline: Callable) -> list[str]:
        seconds, base = best_times({"ours": call, "base": baseline}, rounds, 8).values()
        return [job, f"{1e3 * seconds:.3g}", beside, f"{base / seconds:.2f}"]

    linear = nn.Linear(1536, 2560)
    compact = ham.HebbianLayer.from_linear(linear, fan_in=48).compact(trainable=True)
    rows = torch.randn(192, 1536, requires_grad=True)
    job = "Adam step with input gradients, 1536→2560, fan-in 48, batch 192"
    yield row(job, adam_step(compact, rows), "nn.Linear", adam_step(linear, rows))

    pruned = ham.HebbianLayer.from_linear(nn.Linear(384, 1536), fan_in=38)
    rows = torch.randn(512, 384)
    trainable = pruned.compact(trainable=True)
    for name, layer, make_call in (
        ("inference", trainable, inference),
        ("inference, 8-bit", pruned.compact(8), inference),
        ("Adam step", trainable, adam_step),
    ):
        compiled = torch.compile(layer, fullgraph=True)
        job = f"torch.compile, 384→1536 at 10%, 512 rows: {name}"
        yield row(job, make_call(compiled, rows), "itself, eager", make_call(layer, rows))


def main() -> None:
    folder, quick = start("layer-speed", __doc__)
    torch.manual_seed(0)
    rounds = 2 if quick else 6
    sizes = (784, 256, 128), (2048, 2048, 256)
    header = ["Layer", "Job", "nn.Linear", "torch's prune", "HebbianLayer", "trainable compact"]
    rows = [row for size in sizes for row in layer_rows(*size, rounds)]
    report(folder / "layers.md", header, rows)
    rows = [threshold_row(shape, rounds) for shape in ((32, 100), (128, 256), (256, 2048))]
    report(folder / "threshold.md", ["Fields", "tanh", "2 levels", "4 levels"], rows)
    header = ["CompactLayer", "ms", "Beside", "Times as fast"]
    report(folder / "compact.md", header, compact_rows(rounds))


if __name__ == "__main__":
    main()

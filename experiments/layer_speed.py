"""The layers and the threshold beside `nn.Linear`, `torch.nn.utils.prune` and `tanh`."""

import copy
import io
from collections.abc import Callable, Iterator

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
    linear, rows = nn.Linear(inputs, outputs), torch.randn(batch, inputs)
    ours = ham.HebbianLayer.from_linear(linear, fan_in=_FAN_IN)
    layers = {
        "linear": linear,
        "prune": prune.custom_from_mask(copy.deepcopy(linear), "weight", ours.mask),
        "masked": ours,
        "compact": ours.compact(trainable=True),
    }
    for job, call, given in (
        (f"Adam step, batch {batch}", adam_step, rows),
        ("the same, with input gradients", adam_step, rows.clone().requires_grad_()),
        (f"inference, batch {batch}", inference, rows),
        ("inference, one row", inference, rows[:1]),
    ):
        calls = {name: call(layer, given) for name, layer in layers.items()}
        base, *others = best_times(calls, rounds, 4).values()
        yield [
            f"{inputs}→{outputs}",
            job,
            f"{1e3 * base:.3g} ms",
            *(f"{each / base:.2f}" for each in others),
        ]
    base, *others = map(state_bytes, layers.values())
    yield [
        f"{inputs}→{outputs}",
        "state dict",
        f"{base / 1e6:.3g} MB",
        *(f"{each / base:.2f}" for each in others),
    ]


def threshold_row(shape: tuple[int, int], rounds: int) -> list[str]:
    field, errors = torch.randn(shape, requires_grad=True), torch.randn(shape)
    neurons = nn.Tanh(), ham.MultilevelThreshold(), ham.MultilevelThreshold((-3, -1, 1, 3))
    calls = {
        str(each): lambda each=each: torch.autograd.grad(each(field), field, errors)
        for each in neurons
    }
    base, *others = best_times(calls, rounds, 20).values()
    return [
        "×".join(map(str, shape)),
        f"{1e3 * base:.3g} ms",
        *(f"{each / base:.2f}" for each in others),
    ]


def main() -> None:
    folder, quick = start("layer-speed", __doc__)
    torch.manual_seed(0)
    rounds = 2 if quick else 6
    sizes = (784, 256, 128), (2048, 2048, 256)
    header = ["Layer", "Job", "nn.Linear", "torch's prune", "HebbianLayer", "trainable compact"]
    report(
        folder / "layers.md", header, [row for size in sizes for row in layer_rows(*size, rounds)]
    )
    rows = [threshold_row(shape, rounds) for shape in ((32, 100), (128, 256), (256, 2048))]
    report(folder / "threshold.md", ["Fields", "tanh", "2 levels", "4 levels"], rows)


if __name__ == "__main__":
    main()

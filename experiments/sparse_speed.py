"""Sparse linear and convolutional layers beside torch's dense ones and `torch.nn.utils.prune`."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import hamtorch as ham
from experiments.common import best_times, report, start
from experiments.layer_speed import adam_step, inference

# Channels in and out, kernel size, stride, image size and batch.
_CONVOLUTIONS = (
    (128, 128, 3, 1, 14, 64),
    (128, 128, 3, 1, 14, 1),
    (128, 128, 3, 1, 14, 8),
    (128, 128, 3, 1, 14, 100),
    (128, 128, 1, 1, 14, 64),
    (64, 64, 5, 1, 14, 64),
    (128, 128, 3, 2, 14, 64),
    (64, 64, 3, 1, 56, 16),
    (256, 256, 3, 1, 7, 64),
)
# Inputs, outputs and rows.
_LINEARS = (
    (768, 3072, 512),
    (3072, 768, 512),
    (384, 1536, 512),
    (768, 3072, 128),
    (768, 3072, 16),
    (768, 3072, 1),
)
_LINEAR_DENSITIES = 0.5, 0.1, 0.05, 0.02

Case = Callable[[], tuple[nn.Module, Tensor]]


def linear_case(inputs: int, outputs: int, rows: int) -> tuple[nn.Module, Tensor]:
    return nn.Linear(inputs, outputs), torch.randn(rows, inputs)


def conv_case(
    inputs: int, outputs: int, kernel_size: int, stride: int, size: int, batch: int
) -> tuple[nn.Module, Tensor]:
    layer = nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2)
    return layer, torch.randn(batch, inputs, size, size)


def sparsified(layer: nn.Module, density: float) -> nn.Module:
    return ham.sparsify(nn.Sequential(copy.deepcopy(layer)), density=density)


def pruned(layer: nn.Module, density: float) -> nn.Module:
    return prune.l1_unstructured(copy.deepcopy(layer), "weight", 1 - density)


def over_seeds(measure: Callable[[], Sequence[float]], seeds: Iterable[int]) -> list[str]:
    """The median of each figure that `measure` gives, and its range."""
    results = []
    for seed in seeds:
        torch.manual_seed(seed)
        results.append(measure())
    return [median_and_range(values) for values in zip(*results, strict=True)]


def median_and_range(values: Sequence[float]) -> str:
    figures = statistics.median(values), min(values), max(values)
    median, low, high = (
        f"{figure:.3g}" if figure < 100 else f"{figure:,.0f}" for figure in figures
    )
    return median if low == high else f"{median} ({low} to {high})"


def speedups(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The first call's milliseconds, and how many times as fast each other one is."""
    named = {str(number): call for number, call in enumerate(calls)}
    base, *others = best_times(named, rounds, 3).values()
    return [1e3 * base, *(base / seconds for seconds in others)]


def race(case: Case, job: Callable, densities: Sequence[float], rounds: int) -> list[float]:
    """`speedups` of the dense layer, torch's pruned one, and ours at each density."""
    layer, input = case()
    ours = (sparsified(layer, density) for density in densities)
    layers = layer, pruned(layer, densities[-1]), *ours
    return speedups([job(module, input) for module in layers], rounds)


def step_with_input_gradient(layer: nn.Module, input: Tensor) -> Callable[[], None]:
    return adam_step(layer, input.clone().requires_grad_())


def conv_rows(shapes: Sequence[tuple[int, ...]], seeds: range, rounds: int) -> Iterator[list[str]]:
    jobs = {
        "inference": inference,
        "Adam step": adam_step,
        "with input gradients": step_with_input_gradient,
    }
    for shape in shapes:
        name = "{0}→{1}, {2}×{2}, stride {3}, {4}², batch {5}".format(*shape)
        for job_name, job in jobs.items():
            measure = partial(race, partial(conv_case, *shape), job, [0.05], rounds)
            yield [name, job_name, *over_seeds(measure, seeds)]


def linear_rows(
    shapes: Sequence[tuple[int, ...]], seeds: range, rounds: int
) -> Iterator[list[str]]:
    for shape in shapes:
        measure = partial(race, partial(linear_case, *shape), inference, _LINEAR_DENSITIES, rounds)
        yield ["{}→{}, {} rows".format(*shape), *over_seeds(measure, seeds)]


def compiled_speedup(case: Case, density: float, rounds: int) -> list[float]:
    layer, input = case()
    sparse = sparsified(layer, density)
    torch.compiler.reset()
    compiled = torch.compile(sparse, fullgraph=True)
    return speedups([inference(sparse, input), inference(compiled, input)], 4 * rounds)


def onnx_call(layer: nn.Module, input: Tensor) -> tuple[Callable[[], object], int]:
    """A run of `layer` in ONNX Runtime, and the bytes of its file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # A session's idle threads would otherwise take the cores from the next one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.onnx")
        torch.onnx.export(layer.eval(), (input,), path, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        feed = {session.get_inputs()[0].name: input.numpy()}
        return partial(session.run, None, feed), path.stat().st_size


def onnx_figures(case: Case, density: float, rounds: int) -> list[float]:
    layer, input = case()
    layers = layer, prune.remove(pruned(layer, density), "weight"), sparsified(layer, density)
    calls, sizes = zip(*(onnx_call(module, input) for module in layers), strict=True)
    return [*speedups(calls, 4 * rounds), *(size / 1e3 for size in sizes)]


def traced_rows(measure: Callable, seeds: range, rounds: int) -> Iterator[list[str]]:
    for name, case, density in (
        ("384→1536 at 10%, 512 rows", partial(linear_case, 384, 1536, 512), 0.1),
        ("128→128, 3×3 at 5%, 14², batch 64", partial(conv_case, *_CONVOLUTIONS[0]), 0.05),
    ):
        yield [name, *over_seeds(partial(measure, case, density, rounds), seeds)]


def main() -> None:
    folder, quick = start("sparse-speed", __doc__)
    seeds, rounds, shapes = (range(1), 2, slice(1)) if quick else (range(3), 3, slice(None))
    print("Figures without a unit are times as fast. Each is a median (range) over seeds.\n")
    header = ["Convolution", "Job", "nn.Conv2d, ms", "torch's prune", "5% kept"]
    report(folder / "convolution.md", header, conv_rows(_CONVOLUTIONS[shapes], seeds, rounds))
    kept = (f"{density:.0%} kept" for density in _LINEAR_DENSITIES)
    header = ["Inference", "nn.Linear, ms", "torch's prune", *kept]
    report(folder / "linear.md", header, linear_rows(_LINEARS[shapes], seeds, rounds))
    header = ["Sparse layer", "Eager, ms", "torch.compile"]
    report(folder / "compile.md", header, traced_rows(compiled_speedup, seeds, rounds))
    header = ["ONNX Runtime", "Dense, ms", "torch's prune", "Sparse"]
    header += ["Dense, kB", "torch's prune, kB", "Sparse, kB"]
    report(folder / "onnx.md", header, traced_rows(onnx_figures, seeds, rounds))


if __name__ == "__main__":
    main()

"""A memory's weights, and which neurons its connections join."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hamtorch.nn.base import Memory
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.plots.figures import AS_TEXT, Plot, as_chart, new_figure, shortened
from hamtorch.plots.pictures import pattern_name
from hamtorch.plots.sheets import as_pictures
from hamtorch.sparse.connections import Connections
from hamtorch.support.checks import check_integer

# A larger matrix is drawn in blocks, each with its strongest weight.
_MOST_CELLS = 400
_MOST_NEURONS = 12
_SIGNED = colormaps["coolwarm"].with_extremes(bad="white")


class _Graph(NamedTuple):
    """Each connection's neuron, input and weight; and how neurons and inputs are laid out."""

    neurons: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray
    neuron_shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    # Whether neuron i is position i of the input. If not, it may have a name.
    in_place: bool = False
    names: Sequence[str] | None = None


@singledispatch
def _graph(source: object) -> _Graph:
    raise ValueError(f"memory must be a memory or a layer, got {type(source).__name__}")


@_graph.register
def _(layer: Layer) -> _Graph:
    if layer.networks is not None:
        raise ValueError("this is an ensemble; pick one network with layer.select(index)")
    if isinstance(layer, MaskedLayer):
        listed, inputs = Connections.from_rows(layer.weight, layer.mask), layer.mask.shape[1]
    else:
        listed, inputs = layer.connection_list(), layer.in_features
    listed = listed.to("cpu")
    arrays = listed.targets().numpy(), listed.sources.numpy(), listed.values().detach().numpy()
    in_place = layer.autoassociative and layer.order == 1
    return _Graph(*arrays, (layer.out_features,), (inputs,), in_place)


@_graph.register
def _(memory: AssociativeMemory) -> _Graph:
    graph = _graph(memory.layer)._replace(neuron_shape=memory.output_shape)
    return graph._replace(input_shape=memory.shape) if memory.layer.order == 1 else graph


@_graph.register
def _(memory: HiddenMemory) -> _Graph:
    inputs, values = (each.detach().cpu().flatten() for each in (memory.sources, memory.weight))
    neurons = torch.arange(memory.count, device="cpu").repeat_interleave(memory.fan_in)
    names = [pattern_name(memory, index) for index in range(memory.count)]
    arrays = neurons.numpy(), inputs.numpy(), values.double().numpy()
    return _Graph(*arrays, (memory.count,), memory.shape, False, names)


def weights(memory: Memory | Layer) -> Figure:
    """Draw the weight matrix of a memory or a layer, and a histogram of its kept weights.

    Pruned connections are white. A matrix of over 400 rows or columns is drawn in blocks, each
    with its strongest weight. The rows of a hidden memory are its hidden neurons.
    """
    graph = _graph(memory)
    sides = math.prod(graph.neuron_shape), math.prod(graph.input_shape)
    down, across = (-(-side // _MOST_CELLS) for side in sides)
    cells = -(-sides[0] // down), -(-sides[1] // across)
    matrix = _strongest(graph.neurons // down * cells[1] + graph.inputs // across, graph, cells)

    figure, (picture, chart) = new_figure(1, 2, f"{len(graph.weights):,} connections")
    extent = -0.5, cells[1] * across - 0.5, cells[0] * down - 0.5, -0.5
    image = _signed(picture, matrix, graph, extent=extent, aspect="auto")
    figure.colorbar(image, label="weight")
    picture.set(xlabel="input", ylabel="neuron")
    picture.grid(False)
    picture.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    picture.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    histogram(chart, graph.weights, "weight", "connections")
    return figure


def wiring(memory: Memory | Layer, neurons: Sequence[int] | None = None) -> Figure:
    """Draw how connections are shared out, and which inputs a few neurons read.

    Args:
        memory: Any memory, or a layer.
        neurons: Up to 12 flat indices; by default, six spread among the better connected.
    """
    graph = _graph(memory)
    size, count = math.prod(graph.input_shape), math.prod(graph.neuron_shape)
    fan_in = np.bincount(graph.neurons, minlength=count)
    if neurons is None:
        busy = np.flatnonzero(fan_in >= int(fan_in.mean()))
        neurons = np.unique(busy[((np.arange(6) + 0.5) * len(busy) / 6).astype(int)]).tolist()
    if not 0 < len(neurons) <= _MOST_NEURONS:
        raise ValueError(f"neurons must list 1 to {_MOST_NEURONS}, got {len(neurons)}")
    chosen = [check_integer("neurons", neuron, 0, count - 1) for neuron in neurons]

    figure = Plot(9.2, 5.6)
    above, below = figure.subfigures(2, height_ratios=(3, 2))  # type: ignore[misc]
    chart, spread = above.subplots(1, 2)
    histogram(as_chart(chart), fan_in, "fan-in", "neurons")
    # The flat position at each pixel and channel.
    layout = as_pictures(torch.arange(size, device="cpu").view(1, *graph.input_shape))[0].numpy()
    readers = np.bincount(graph.inputs, minlength=size)[layout].sum(-1)
    pixels = np.zeros(size, int)
    pixels[layout] = np.arange(readers.size).reshape(*readers.shape, 1)
    above.colorbar(spread.imshow(readers, vmin=0, interpolation="nearest"), label="connections")
    spread.set(title="out of each input", xticks=[], yticks=[])

    below.suptitle("the inputs of single neurons: red is positive, blue negative", size="medium")
    for panel, neuron in zip(below.subplots(1, len(chosen), squeeze=False)[0], chosen, strict=True):
        own = graph.neurons == neuron
        one = graph._replace(weights=graph.weights[own])
        _signed(panel, _strongest(pixels[graph.inputs[own]], one, readers.shape), one)
        if graph.in_place:
            panel.plot(*divmod(pixels[neuron], readers.shape[1])[::-1], "k+")
        name = f"neuron {neuron}" if graph.names is None else shortened(graph.names[neuron])
        panel.set_title(name, fontsize="small", **AS_TEXT)
        panel.set(xticks=[], yticks=[])
    return figure


def histogram(panel: Axes, values: np.ndarray, label: str, counted: str) -> None:
    """A bar for each value if there are few, and otherwise 40 bins."""
    kinds, counts = np.unique(values, return_counts=True)
    if 0 < len(kinds) <= 40 and (len(kinds) < 2 or np.ptp(kinds) <= 100 * np.diff(kinds).min()):
        gap = np.diff(kinds).min() if len(kinds) > 1 else 1
        width = min(gap, max(np.ptp(kinds) / 8, 1 if values.dtype.kind == "i" else 0)) or 1
        panel.bar(kinds, counts, 0.8 * width)
        if len(kinds) == 1:
            panel.set_xlim(kinds[0] - 4, kinds[0] + 4)
    else:
        panel.hist(kinds, 40, weights=counts)
    panel.set(xlabel=label, ylabel=counted)
    panel.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    if values.dtype.kind == "i":
        panel.xaxis.set_major_locator(MaxNLocator(8, integer=True))


def _strongest(places: np.ndarray, graph: _Graph, shape: tuple[int, ...]) -> np.ndarray:
    """The strongest weight at each flat place of `shape`; NaN where there is none."""
    highest, lowest = (np.full(math.prod(shape), start) for start in (-np.inf, np.inf))
    np.maximum.at(highest, places, graph.weights)
    np.minimum.at(lowest, places, graph.weights)
    strongest = np.where(highest >= -lowest, highest, lowest)
    return np.where(np.isfinite(strongest), strongest, np.nan).reshape(shape)


def _signed(panel: Axes, values: np.ndarray, graph: _Graph, **options: Any) -> Any:
    # A few outliers would otherwise leave all the other weights grey.
    sizes = np.abs(graph.weights)
    reach = (len(sizes) and (np.quantile(sizes, 0.99, method="higher") or sizes.max())) or 1
    return panel.imshow(
        values, _SIGNED, vmin=-reach, vmax=reach, interpolation="nearest", **options
    )

"""A memory's weights, and which neurons its connections join."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from hamtorch.nn.base import ConnectionGraph, Memory
from hamtorch.nn.layer import Layer
from hamtorch.plots.figures import AS_TEXT, Plot, as_chart, new_figure, shortened
from hamtorch.plots.pictures import pattern_name
from hamtorch.plots.sheets import as_pictures
from hamtorch.support.checks import check_integer

# A larger matrix is drawn in blocks, each with its strongest weight.
_MAX_CELLS = 400
# As many small pictures as fit across the figure.
_MAX_NEURONS = 12
_SIGNED = colormaps["coolwarm"].with_extremes(bad="white")


def weights(memory: Memory | Layer) -> Figure:
    """Draw the weight matrix of a memory or a layer, and a histogram of its kept weights.

    Pruned connections are white. A matrix of over 400 rows or columns is drawn in blocks, each
    with its strongest weight. The rows of a hidden memory are its hidden neurons.

    Args:
        memory: Any memory, or a layer.

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns(ham.random_patterns(3, 16), fan_in=4)
        >>> ham.plots.weights(memory).get_suptitle()
        '64 connections'
    """
    graph = _graph_of(memory)
    targets, sources, values = _as_arrays(graph)
    height = math.prod(graph.neuron_shape)
    width = math.prod(graph.input_shape)
    block_height = math.ceil(height / _MAX_CELLS)
    block_width = math.ceil(width / _MAX_CELLS)
    rows = math.ceil(height / block_height)
    columns = math.ceil(width / block_width)
    cells = targets // block_height * columns + sources // block_width

    figure, (picture, chart) = new_figure(1, 2, f"{len(values):,} connections")
    extent = -0.5, columns * block_width - 0.5, rows * block_height - 0.5, -0.5
    image = _draw_weights(picture, cells, values, (rows, columns), extent=extent, aspect="auto")
    figure.colorbar(image, label="weight")
    picture.set(xlabel="input", ylabel="neuron")
    picture.grid(False)
    picture.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    picture.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    histogram(chart, values, "weight", "connections")
    return figure


def wiring(memory: Memory | Layer, neurons: Sequence[int] | None = None) -> Figure:
    """Draw how connections are shared out, and which inputs a few neurons read.

    Args:
        memory: Any memory, or a layer.
        neurons: Up to 12 flat indices; by default, six spread among the better connected.

    Returns:
        A matplotlib figure.

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns(ham.random_patterns(3, 16), fan_in=4)
        >>> figure = ham.plots.wiring(memory, neurons=[0, 5])
        >>> [panel.get_title() for panel in figure.subfigs[1].axes]
        ['neuron 0', 'neuron 5']
    """
    graph = _graph_of(memory)
    targets, sources, values = _as_arrays(graph)
    size = math.prod(graph.input_shape)
    count = math.prod(graph.neuron_shape)
    fan_in = np.bincount(targets, minlength=count)
    if neurons is None:
        well_connected = np.flatnonzero(fan_in >= int(fan_in.mean()))
        evenly_spread = (np.arange(6) + 0.5) * len(well_connected) / 6
        neurons = np.unique(well_connected[evenly_spread.astype(int)]).tolist()
    if not 0 < len(neurons) <= _MAX_NEURONS:
        raise ValueError(f"neurons must list 1 to {_MAX_NEURONS}, got {len(neurons)}")
    chosen = [check_integer("neurons", neuron, 0, count - 1) for neuron in neurons]

    figure = Plot(9.2, 5.6)
    above, below = figure.subfigures(2, height_ratios=(3, 2))  # type: ignore[misc]
    chart, picture = above.subplots(1, 2)
    histogram(as_chart(chart), fan_in, "fan-in", "neurons")
    # The flat position at each pixel and channel.
    layout = as_pictures(torch.arange(size, device="cpu").view(1, *graph.input_shape))[0].numpy()
    fan_out = np.bincount(sources, minlength=size)[layout].sum(-1)
    pixels = np.zeros(size, int)
    pixels[layout] = np.arange(fan_out.size).reshape(*fan_out.shape, 1)
    above.colorbar(picture.imshow(fan_out, vmin=0, interpolation="nearest"), label="connections")
    picture.set(title="out of each input", xticks=[], yticks=[])

    below.suptitle("the inputs of single neurons: red is positive, blue negative", size="medium")
    for panel, neuron in zip(below.subplots(1, len(chosen), squeeze=False)[0], chosen, strict=True):
        incoming = targets == neuron
        _draw_weights(panel, pixels[sources[incoming]], values[incoming], fan_out.shape)
        if graph.recurrent:
            row, column = divmod(pixels[neuron], fan_out.shape[1])
            panel.plot(column, row, "k+")
        name = f"neuron {neuron}"
        if graph.neuron_per_pattern and isinstance(memory, Memory):
            name = shortened(pattern_name(memory, neuron))
        panel.set_title(name, fontsize="small", **AS_TEXT)
        panel.set(xticks=[], yticks=[])
    return figure


def histogram(panel: Axes, values: np.ndarray, label: str, counted: str) -> None:
    """A bar for each value if there are few, and otherwise 40 bins."""
    distinct, counts = np.unique(values, return_counts=True)
    is_integer = values.dtype.kind == "i"
    gap = np.diff(distinct).min() if len(distinct) > 1 else 1
    # Bars under a hundredth of the axis would be too thin to see.
    if 0 < len(distinct) <= 40 and np.ptp(distinct) <= 100 * gap:
        width = min(gap, max(np.ptp(distinct) / 8, 1 if is_integer else 0)) or 1
        panel.bar(distinct, counts, 0.8 * width)
        if len(distinct) == 1:
            panel.set_xlim(distinct[0] - 4, distinct[0] + 4)
    else:
        panel.hist(distinct, 40, weights=counts)
    panel.set(xlabel=label, ylabel=counted)
    panel.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    if is_integer:
        panel.xaxis.set_major_locator(MaxNLocator(8, integer=True))


def _graph_of(source: Memory | Layer) -> ConnectionGraph:
    if isinstance(source, Memory):
        return source.connection_graph()
    if not isinstance(source, Layer):
        raise ValueError(f"memory must be a memory or a layer, got {type(source).__name__}")
    if source.networks is not None:
        raise ValueError("this is an ensemble; pick one network with layer.select(index)")
    return ConnectionGraph(
        source.feature_connections(),
        neuron_shape=(source.out_features,),
        input_shape=(source.centre.shape[-1],),
        recurrent=source.autoassociative and source.order == 1,
    )


def _as_arrays(graph: ConnectionGraph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each connection's neuron, input and weight."""
    connections = graph.connections.to("cpu")
    values = connections.values().detach().double()
    return connections.targets().numpy(), connections.sources.numpy(), values.numpy()


def _draw_weights(
    panel: Axes, cells: np.ndarray, values: np.ndarray, shape: tuple[int, ...], **options: Any
) -> AxesImage:
    """Fill an image of `shape` with the strongest of the `values` that fall in each flat cell."""
    highest = np.full(math.prod(shape), -np.inf)
    lowest = np.full(math.prod(shape), np.inf)
    np.maximum.at(highest, cells, values)
    np.minimum.at(lowest, cells, values)
    strongest = np.where(highest >= -lowest, highest, lowest)
    image = np.where(np.isfinite(strongest), strongest, np.nan).reshape(shape)
    magnitudes = np.abs(values)
    limit = 1.0
    if magnitudes.any():
        # A few outliers would otherwise leave all the other weights grey.
        limit = np.quantile(magnitudes, 0.99, method="higher") or magnitudes.max()
    return panel.imshow(image, _SIGNED, vmin=-limit, vmax=limit, interpolation="nearest", **options)

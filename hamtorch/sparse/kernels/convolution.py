"""The loops of `sparse.convolution`: those of `tiles`, on the layout of `planes`.

A patch is one band of one group of images. A connection's `shift` is the index in a patch's planes
from which it reads for the first outputs.

The order of every sum is fixed by the sizes alone, so results do not depend on the thread count.
"""

import numpy as np

from hamtorch.sparse.kernels import TILE_BYTES
from hamtorch.sparse.kernels.planes import Images, Layout, copy_band, pixel_slots
from hamtorch.sparse.kernels.threads import jit, parallel_kernel, thread_range, tile_range
from hamtorch.sparse.kernels.tiles import (
    check_connections,
    count_passes,
    dot_neurons,
    new_tile,
    sum_neurons,
)


@jit
def find_shifts(
    offsets: np.ndarray, sources: np.ndarray, channels: int, layout: Layout, shifts: np.ndarray
) -> None:
    """Check the connections, and fill in their `shifts`."""
    taps = len(layout.tap_shifts)
    check_connections(offsets, sources, channels * taps, 0, len(offsets) - 1)
    by_source = np.empty(channels * taps, np.int64)
    for channel in range(channels):
        for tap in range(taps):
            plane = channel * layout.read.planes + layout.tap_planes[tap]
            by_source[channel * taps + tap] = plane * layout.plane_size + layout.tap_shifts[tap]
    for k in range(len(sources)):
        shifts[k] = by_source[sources[k]]


@jit
def transpose_connections(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    layout: Layout,
    new_offsets: np.ndarray,
    new_shifts: np.ndarray,
    new_weights: np.ndarray,
) -> None:
    """Check the connections, and list those of (scale × W)ᵀ, whose neurons are the input's planes.

    This is a counting sort. `new_offsets` must be zero, and has one spare item at its end.
    """
    taps = len(layout.tap_shifts)
    planes = layout.written.planes
    channels = (len(new_offsets) - 2) // planes
    check_connections(offsets, sources, channels * taps, 0, len(offsets) - 1)
    for source in sources:
        channel, tap = divmod(np.int64(source), taps)
        new_offsets[channel * planes + layout.tap_planes[tap] + 2] += 1
    for plane in range(2, len(new_offsets)):
        new_offsets[plane] += new_offsets[plane - 1]
    for neuron in range(len(offsets) - 1):
        for k in range(offsets[neuron], offsets[neuron + 1]):
            channel, tap = divmod(np.int64(sources[k]), taps)
            cursor = channel * planes + layout.tap_planes[tap] + 1
            new_shifts[new_offsets[cursor]] = neuron * layout.plane_size + layout.tap_shifts[tap]
            new_weights[new_offsets[cursor]] = weights[k] * scale[neuron]
            new_offsets[cursor] += 1


@parallel_kernel
def convolve(
    part: int,
    parts: int,
    images: Images,
    layout: Layout,
    offsets: np.ndarray,
    shifts: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    out: Images,
) -> None:
    """out = scale × (W images) + bias, where W has a neuron for each plane of `out`."""
    read, written = layout.read, layout.written
    read_slots, written_slots = pixel_slots(read), pixel_slots(written)
    lanes = TILE_BYTES // images.values.itemsize
    plane_rows = layout.plane_size // lanes
    channels, out_channels = images.channels, out.channels
    inputs = new_tile(images.values, channels * read.planes * plane_rows, lanes).reshape(-1)
    sums = new_tile(images.values, len(scale) * plane_rows, lanes).reshape(-1)
    connections = offsets, shifts, weights
    passes = count_passes(offsets, channels * layout.tile_bytes)
    for patch in range(layout.patches):
        first, last = tile_range(layout.patches, out_channels, part, parts, patch)
        if first >= last:
            continue
        group, band = divmod(patch, len(layout.steps))
        copy_band(images, group, band, 0, channels, layout, read, read_slots, inputs, True)
        low, high = first * written.planes, last * written.planes
        for step in range(layout.steps[band]):
            tile, row = inputs[step * lanes :], low * plane_rows + step
            sum_neurons(tile, connections, scale, bias, low, high, passes, sums, row, plane_rows)
        copy_band(out, group, band, first, last, layout, written, written_slots, sums, False)


@parallel_kernel
def weight_gradient(
    part: int,
    parts: int,
    gradient: Images,
    images: Images,
    layout: Layout,
    offsets: np.ndarray,
    shifts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each connection's input · its neuron's gradient to `out` (partial sums, connections).

    Each partial sum covers its own run of patches, so that threads need not all load every patch.
    """
    read, written = layout.read, layout.written
    read_slots, written_slots = pixel_slots(read), pixel_slots(written)
    lanes = TILE_BYTES // images.values.itemsize
    plane_rows = layout.plane_size // lanes
    channels, neurons = images.channels, gradient.channels
    inputs = new_tile(images.values, channels * read.planes * plane_rows, lanes).reshape(-1)
    gradients = new_tile(images.values, neurons * plane_rows, lanes).reshape(-1)
    passes = count_passes(offsets, channels * layout.tile_bytes)
    for run in range(len(out)):
        first, last = tile_range(len(out), neurons, part, parts, run)
        if first >= last:
            continue
        connections = offsets, shifts, out[run]
        for patch in range(*thread_range(layout.patches, run, len(out))):
            group, band = divmod(patch, len(layout.steps))
            copy_band(images, group, band, 0, channels, layout, read, read_slots, inputs, True)
            copy_band(
                gradient, group, band, first, last, layout, written, written_slots, gradients, True
            )
            for step in range(layout.steps[band]):
                tile, row = inputs[step * lanes :], first * plane_rows + step
                dot_neurons(tile, connections, first, last, passes, gradients, row, plane_rows)

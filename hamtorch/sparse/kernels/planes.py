"""The layout in which a convolution is a sparse matrix times tiles, and copying images into it.

A plane is one channel of a padded image, flattened. Its rows are `pitch` positions apart, and the
padding on the right of one is also that on the left of the next. Outputs have the same pitch, so a
tap of the window is one shift for all of them, and a connection reads a contiguous vector. The
outputs that fall between rows are computed and dropped.

With a stride, a channel is dealt among several planes, by the remainders of a pixel's coordinates
(a polyphase decomposition). Each tap then reads one plane, again without gaps.

A position holds `interleave` images side by side, which keeps the vectors aligned. Planes cover
one band of rows at a time, so their size does not grow with the batch or the height.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from hamtorch.sparse.kernels import TILE_BYTES
from hamtorch.sparse.kernels.threads import jit_without_allocation
from hamtorch.sparse.kernels.vectors import INT64, Emitter, emit_transpose

Pair = tuple[int, int]

# The images side by side in a large batch: an AVX2 register of float32.
_INTERLEAVE = 8
# A band's planes, read and written, aim to fit a second-level cache of this size.
_BAND_BYTES = 2**19
# A band is at least this many times as high as the rows that it shares with the next.
_MIN_BAND_PER_OVERLAP = 4


class Placement(NamedTuple):
    """Where the pixels of a channel lie in its planes.

    Attributes:
        planes: The planes of one channel.
        slots: (pixels,), each one's index in those planes, counted from the top of the image.
        ranges: (bands, 2), the start and stop of the pixels that each band holds.
    """

    planes: int
    slots: np.ndarray
    ranges: np.ndarray


class Layout(NamedTuple):
    """The planes that a convolution, or its transpose, reads and writes.

    Attributes:
        interleave: The images at each position.
        patches: The bands of all the groups of images.
        tiled_rows: The values computed for each written plane, with those that are dropped.
        tile_bytes: What the taps read of one channel for one tile row of outputs.
        plane_size: The items in a plane, a whole number of tile rows.
        origins: (bands,), the slot at which each band starts.
        steps: (bands,), the tile rows that cover a band of one written plane.
        tap_planes: (taps,), which of an input channel's planes each tap belongs to.
        tap_shifts: (taps,), how many items further on a tap reads than it writes.
        read: The input's pixels, or for the transpose the output's.
        written: The other pixels.
    """

    interleave: int
    patches: int
    tiled_rows: int
    tile_bytes: int
    plane_size: int
    origins: np.ndarray
    steps: np.ndarray
    tap_planes: np.ndarray
    tap_shifts: np.ndarray
    read: Placement
    written: Placement


class _Points(NamedTuple):
    """The plane, row and column of each pixel or tap, in row-major order."""

    planes: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


@lru_cache(maxsize=64)
def plan_layout(
    input_shape: tuple[int, ...],
    output_shape: tuple[int, ...],
    window: tuple[Pair, Pair, Pair, Pair],
    itemsize: int,
    transposed: bool,
) -> Layout:
    """The layout for these (N, C, H, W), and a `window` of size, stride, padding and dilation."""
    kernel_size, stride, padding, dilation = window
    batch, _, height, width = input_shape
    taps = _points(
        dilation[0] * np.arange(kernel_size[0]), dilation[1] * np.arange(kernel_size[1]), stride
    )
    inputs = _points(padding[0] + np.arange(height), padding[1] + np.arange(width), stride)
    outputs = _points(np.arange(output_shape[2]), np.arange(output_shape[3]), (1, 1))
    # Pixels that no tap reads share one last plane.
    phases, tap_planes = np.unique(taps.planes, return_inverse=True)
    is_read = np.isin(inputs.planes, phases)
    inputs = inputs._replace(
        planes=np.where(is_read, phases.searchsorted(inputs.planes), len(phases))
    )
    input_planes = len(phases) + int(not is_read.all())

    pitch = max(-(-(padding[1] + width) // stride[1]), output_shape[3])
    shifts = taps.rows * pitch + taps.columns
    reach = int(shifts[-1])
    overlap = int(taps.rows[-1])
    # Interleaving pays unless the last group's empty places add more than half to the work.
    interleave = _INTERLEAVE if -batch % _INTERLEAVE <= batch // 2 else 1

    row_bytes = (input_shape[1] * input_planes + output_shape[1]) * pitch * interleave * itemsize
    most_rows = max(_BAND_BYTES // row_bytes, _MIN_BAND_PER_OVERLAP * overlap, 1)
    written_rows = (inputs if transposed else outputs).rows
    top, rows = written_rows[0], written_rows[-1] + 1 - written_rows[0]
    bands = -(-rows // most_rows)
    edges = top + rows * np.arange(bands + 1) // bands
    lanes = TILE_BYTES // itemsize
    steps = -(-np.diff(edges) * pitch * interleave // lanes)
    # An odd number of tile rows spreads the planes over all of a cache's sets.
    plane_size = lanes * (int(steps.max()) + -(-reach * interleave // lanes) | 1)

    def place(points: _Points, planes: int, above: int, below: int, margin: int) -> Placement:
        positions = margin + points.rows * pitch + points.columns
        band_rows = np.stack([edges[:-1] - above, edges[1:] + below], 1)
        slots = points.planes * plane_size + positions * interleave
        return Placement(planes, slots, points.rows.searchsorted(band_rows))

    if transposed:
        # Taps reach backward here, so the gradient is moved on by the longest shift.
        shifts = reach - shifts
        placements = place(outputs, 1, overlap, 0, reach), place(inputs, input_planes, 0, 0, 0)
    else:
        placements = place(inputs, input_planes, 0, overlap, 0), place(outputs, 1, 0, 0, 0)
    origins = edges[:-1] * pitch * interleave
    starts = (0 if transposed else tap_planes * plane_size) + shifts * interleave
    tile_bytes = TILE_BYTES + int(np.diff(np.sort(starts)).clip(max=lanes).sum()) * itemsize
    groups = -(-batch // interleave)
    counts = int(groups * bands), groups * int(steps.sum()) * lanes
    return Layout(
        interleave,
        *counts,
        tile_bytes,
        plane_size,
        origins,
        steps,
        tap_planes,
        shifts * interleave,
        *placements,
    )


def _points(ys: np.ndarray, xs: np.ndarray, stride: Pair) -> _Points:
    """Where the grid of these padded coordinates lies, with a plane for each phase of `stride`."""
    rows, y_phases = np.divmod(np.repeat(ys, len(xs)), stride[0])
    columns, x_phases = np.divmod(np.tile(xs, len(ys)), stride[1])
    return _Points(y_phases * stride[1] + x_phases, rows, columns)


def _block_copier(is_load: bool) -> Any:
    """The intrinsic that moves `_INTERLEAVE` pixels of as many images into planes, or back."""

    @intrinsic
    def copy_block(
        _: Any, images: Any, start: Any, stride: Any, planes: Any, base: Any, slots: Any, pixel: Any
    ) -> Any:
        def emit(*site: Any) -> None:
            code = Emitter(*site)
            builder = code.builder
            images, start, stride, planes, base, slots, pixel = code.arguments
            rows = code.strided_rows(images, builder.add(start, pixel), stride, _INTERLEAVE)
            positions = [
                builder.gep(planes, [builder.add(base, builder.load(slot))])
                for slot in code.strided_rows(slots, pixel, INT64(1), _INTERLEAVE)
            ]
            emit_transpose(code, *((rows, positions) if is_load else (positions, rows)))

        return types.void(images, start, stride, planes, base, slots, pixel), emit

    return copy_block


_load_block = _block_copier(is_load=True)
_store_block = _block_copier(is_load=False)


@jit_without_allocation
def copy_band(
    images: np.ndarray,
    group: int,
    band: int,
    first_channel: int,
    last_channel: int,
    layout: Layout,
    placement: Placement,
    planes: np.ndarray,
    is_load: bool,
) -> None:
    """Load a band of one group of `images` (N, C, pixels) into flat `planes`, or store it there.

    Loading sets all else in these channels' planes to zero.
    """
    batch, channels, pixels = images.shape
    first_image = group * layout.interleave
    count = min(layout.interleave, batch - first_image)
    first, last = placement.ranges[band, 0], placement.ranges[band, 1]
    slots = placement.slots
    channel_size = placement.planes * layout.plane_size
    for channel in range(first_channel, last_channel):
        base = channel * channel_size - layout.origins[band]
        if is_load:
            for index in range(channel_size):
                planes[np.uint64(channel * channel_size + index)] = 0
        if count == _INTERLEAVE and last - first >= _INTERLEAVE:
            start, stride = (first_image * channels + channel) * pixels, channels * pixels
            for block in range(first, last, _INTERLEAVE):
                # The last block overlaps the one before.
                pixel = min(block, last - _INTERLEAVE)
                if is_load:
                    _load_block(images, start, stride, planes, base, slots, pixel)
                else:
                    _store_block(images, start, stride, planes, base, slots, pixel)
            continue
        for image in range(count):
            for pixel in range(np.uint64(first), np.uint64(last)):
                slot = np.uint64(base + image + slots[pixel])
                if is_load:
                    planes[slot] = images[first_image + image, channel, pixel]
                else:
                    images[first_image + image, channel, pixel] = planes[slot]

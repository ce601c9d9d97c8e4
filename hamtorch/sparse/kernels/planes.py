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
from hamtorch.sparse.kernels.threads import jit, jit_without_allocation
from hamtorch.sparse.kernels.vectors import Emitter, emit_transpose

Pair = tuple[int, int]

# The images side by side in a large batch: an AVX2 register of float32.
_INTERLEAVE = 8
# What a thread aims to hold of a band's planes, read and written.
_BAND_BYTES = 2**21
# A band is at least this many times as high as the rows that it shares with the next.
_MIN_BAND_PER_OVERLAP = 4


class Images(NamedTuple):
    """A batch (N, C, pixels), flat. Its memory is contiguous, with channels first or last."""

    values: np.ndarray
    batch: int
    channels: int
    pixels: int
    is_channels_last: bool


class Placement(NamedTuple):
    """Where the pixels of a channel lie in its planes.

    Attributes:
        planes: The planes of one channel.
        row_slots: (height,). A pixel's slot, its index in those planes as if one band began at the
            top, is this plus its `column_slots`.
        column_slots: (width,).
        ranges: (bands, 2), the start and stop of the pixels that each band holds.
    """

    planes: int
    row_slots: np.ndarray
    column_slots: np.ndarray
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


class _Line(NamedTuple):
    """Where the pixels or taps along one axis lie: in which of its `phases`, and how far along."""

    phase_count: int
    phases: np.ndarray
    places: np.ndarray


@lru_cache(maxsize=256)
def plan_layout(
    input_shape: tuple[int, ...],
    output_shape: tuple[int, ...],
    window: tuple[Pair, ...],
    itemsize: int,
    transposed: bool,
) -> Layout:
    """The layout for these (N, C, H, W), and a `window` of size, stride, padding and dilation."""
    batch, channels, height, width = input_shape
    tap_y, input_y, output_y = _lines(height, output_shape[2], *(pair[0] for pair in window))
    tap_x, input_x, output_x = _lines(width, output_shape[3], *(pair[1] for pair in window))
    pitch = max(int(input_x.places[-1]) + 1, output_shape[3])
    # Interleaving pays unless the last group's empty places add more than half to the work.
    interleave = _INTERLEAVE if -batch % _INTERLEAVE <= batch // 2 else 1
    row_size = pitch * interleave
    tap_planes = np.add.outer(tap_y.phases * tap_x.phase_count, tap_x.phases).ravel()
    shifts = np.add.outer(tap_y.places * row_size, tap_x.places * interleave).ravel()
    reach, overlap = int(shifts[-1]), int(tap_y.places[-1])

    planes = channels * input_y.phase_count * input_x.phase_count + output_shape[1]
    band_rows = max(
        _BAND_BYTES // (planes * row_size * itemsize), _MIN_BAND_PER_OVERLAP * overlap, 1
    )
    edges = _band_edges((input_y if transposed else output_y).places, band_rows)
    lanes = TILE_BYTES // itemsize
    steps = -(-np.diff(edges) * row_size // lanes)
    # An odd number of tile rows spreads the planes over all of a cache's sets.
    plane_size = lanes * ((int(steps.max()) + -(-reach // lanes)) | 1)

    def place(y: _Line, x: _Line, above: int = 0, below: int = 0, margin: int = 0) -> Placement:
        row_slots = y.phases * x.phase_count * plane_size + y.places * row_size + margin
        column_slots = x.phases * plane_size + x.places * interleave
        rows = y.places.searchsorted(np.stack([edges[:-1] - above, edges[1:] + below], 1))
        return Placement(
            y.phase_count * x.phase_count, row_slots, column_slots, rows * len(x.places)
        )

    if transposed:
        # Taps reach backward here, so the gradient is moved on by the longest shift.
        starts = shifts = reach - shifts
        read = place(output_y, output_x, above=overlap, margin=reach)
        written = place(input_y, input_x)
    else:
        starts = tap_planes * plane_size + shifts
        read = place(input_y, input_x, below=overlap)
        written = place(output_y, output_x)
    groups = -(-batch // interleave)
    return Layout(
        interleave=interleave,
        patches=groups * len(steps),
        tiled_rows=groups * int(steps.sum()) * lanes,
        tile_bytes=TILE_BYTES + int(np.diff(np.sort(starts)).clip(max=lanes).sum()) * itemsize,
        plane_size=plane_size,
        origins=edges[:-1] * row_size,
        steps=steps,
        tap_planes=tap_planes,
        tap_shifts=shifts,
        read=read,
        written=written,
    )


def _lines(
    size: int, output_size: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> tuple[_Line, _Line, _Line]:
    """The taps, the input's pixels and the output's, along one axis."""
    tap_places, tap_remainders = np.divmod(dilation * np.arange(kernel_size), stride)
    places, remainders = np.divmod(padding + np.arange(size), stride)
    used, tap_phases = np.unique(tap_remainders, return_inverse=True)
    # Pixels that no tap reads share one last phase.
    is_read = np.isin(remainders, used)
    phases = np.where(is_read, used.searchsorted(remainders), len(used))
    count = len(used) + int(not is_read.all())
    outputs = np.arange(output_size)
    return (
        _Line(count, tap_phases, tap_places),
        _Line(count, phases, places),
        _Line(1, np.zeros_like(outputs), outputs),
    )


def _band_edges(rows: np.ndarray, band_rows: int) -> np.ndarray:
    """Where to cut these ascending `rows` into even bands of at most `band_rows`."""
    height = rows[-1] + 1 - rows[0]
    bands = -(-height // band_rows)
    return rows[0] + height * np.arange(bands + 1) // bands


@jit
def pixel_slots(placement: Placement) -> np.ndarray:
    """The slot of each pixel. A cached layout does not hold these, as images can be large."""
    width = len(placement.column_slots)
    slots = np.empty(len(placement.row_slots) * width, np.int64)
    for y, row_slot in enumerate(placement.row_slots):
        for x in range(width):
            slots[y * width + x] = row_slot + placement.column_slots[x]
    return slots


def _block_copier(is_load: bool) -> Any:
    """The intrinsic that moves a square block from images into planes, or back.

    Image i has its row of the block at values[start + i × stride]. Column j lies in the planes at
    base + slots[pixel + j × slot_step] + j × plane_step.
    """

    @intrinsic
    def copy_block(
        _: Any,
        values: Any,
        start: Any,
        stride: Any,
        planes: Any,
        base: Any,
        plane_step: Any,
        slots: Any,
        pixel: Any,
        slot_step: Any,
    ) -> Any:
        def emit(*site: Any) -> None:
            code = Emitter(*site)
            values, start, stride, planes, base, plane_step, slots, pixel, slot_step = (
                code.arguments
            )
            rows = code.strided_rows(values, start, stride, _INTERLEAVE)
            bases = code.strided_rows(planes, base, plane_step, _INTERLEAVE)
            pixels = code.strided_rows(slots, pixel, slot_step, _INTERLEAVE)
            columns = [
                code.builder.gep(origin, [code.builder.load(slot)])
                for origin, slot in zip(bases, pixels, strict=True)
            ]
            emit_transpose(code, *((rows, columns) if is_load else (columns, rows)))

        return types.void(
            values, start, stride, planes, base, plane_step, slots, pixel, slot_step
        ), emit

    return copy_block


_load_block = _block_copier(is_load=True)
_store_block = _block_copier(is_load=False)


@jit_without_allocation
def copy_band(
    images: Images,
    group: int,
    band: int,
    first_channel: int,
    last_channel: int,
    layout: Layout,
    placement: Placement,
    slots: np.ndarray,
    planes: np.ndarray,
    is_load: bool,
) -> None:
    """Load a band of one group of `images` into flat `planes`, or store it from there.

    `slots` are the `pixel_slots` of `placement`. Loading zeroes the rest of these channels' planes.
    """
    values, batch, channels, pixels, is_channels_last = images
    image_stride = channels * pixels
    channel_stride, pixel_stride = (1, channels) if is_channels_last else (pixels, 1)
    first_image = group * layout.interleave
    count = min(layout.interleave, batch - first_image)
    first, last = placement.ranges[band, 0], placement.ranges[band, 1]
    channel_size = placement.planes * layout.plane_size
    # A block runs along whichever axis is contiguous. The last one overlaps the one before.
    block_channels, block_pixels = (_INTERLEAVE, 1) if is_channels_last else (1, _INTERLEAVE)
    plane_step, slot_step = (channel_size, 0) if is_channels_last else (0, 1)
    has_blocks = count == _INTERLEAVE and last - first >= block_pixels
    if not has_blocks or last_channel - first_channel < block_channels:
        has_blocks, block_channels = False, 1
    for next_channel in range(first_channel, last_channel, block_channels):
        channel = min(next_channel, last_channel - block_channels)
        top = first_image * image_stride + channel * channel_stride
        base = channel * channel_size - layout.origins[band]
        if is_load:
            for item in range(block_channels * channel_size):
                planes[np.uint64(channel * channel_size + item)] = 0
        if has_blocks:
            for next_pixel in range(first, last, block_pixels):
                pixel = min(next_pixel, last - block_pixels)
                start = top + pixel * pixel_stride
                block = (
                    values,
                    start,
                    image_stride,
                    planes,
                    base,
                    plane_step,
                    slots,
                    pixel,
                    slot_step,
                )
                if is_load:
                    _load_block(*block)
                else:
                    _store_block(*block)
            continue
        for image in range(count):
            for pixel in range(first, last):
                index = np.uint64(top + image * image_stride + pixel * pixel_stride)
                slot = np.uint64(base + image + slots[np.uint64(pixel)])
                if is_load:
                    planes[slot] = values[index]
                else:
                    values[index] = planes[slot]

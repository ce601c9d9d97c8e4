"""Pictures, with their colour and all their levels."""

import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from hamtorch.io.folders import picture_formats, pictures_under
from hamtorch.io.options import MAX_VALUES, AmbiguityError, Options, check_value_count
from hamtorch.io.source import PatternFile, PictureStyle
from hamtorch.support.files import bytes_of, write_files

# Masks and cameras often fill only the low bits of a 16-bit file.
_WHITES = (1, 255, 1023, 4095, 65535)
_BACKGROUNDS = {255: "white", 0: "black", 128: "grey", 192: "light grey", 64: "dark grey"}
_LEAST_CONTRAST = 64
_SHEET_TAG = ("Title", "hamtorch sheet")
# Other formats' extra frames are previews or layers.
_PAGED = {"GIF", "PNG", "TIFF", "WEBP", "AVIF"}
_ORIENTATION, _TURN = 0x0112, Image.Transpose
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
# Below this many pixels, decoding is mostly Python, which threads only slow down.
_THREADED_PIXELS = 2**14


class _Picture(NamedTuple):
    name: str
    pixels: np.ndarray
    alpha: np.ndarray | None
    # A hash of the pixels in the file, if they are not these.
    origin: int | None
    changes: frozenset[str]


def read_pictures(path: Path, options: Options) -> PatternFile:
    """A picture, or those in a folder, as (count, height, width) if grey, or with 3 channels."""
    paths, others = pictures_under(path) if path.is_dir() else ({path.stem: path}, [])
    if not paths:
        hint = f", only such as {', '.join(others[:3])}" if others else ""
        raise ValueError(f"the folder has no pictures{hint}")
    pictures: list[_Picture] = []
    files = []
    for (name, file), frames in zip(paths.items(), _decoded(paths, options), strict=True):
        if frames:
            pictures += frames
            files.append(file)
            _check_sizes(pictures[0], frames, max(len(pictures), len(paths)))
        else:
            others.append(f"{name}{file.suffix}, a sheet")
    if not pictures:
        raise ValueError("it holds only a sheet that hamtorch drew")
    changes = sorted(frozenset().union(*(picture.changes for picture in pictures)))
    layers, background = [picture.pixels for picture in pictures], None
    if any(picture.alpha is not None for picture in pictures):
        background = _background(pictures, options.background)
        layers = [_flattened(picture, background) for picture in pictures]
        changes.append(f"put on a {_BACKGROUNDS[background]} background")
    layers, white, scaled = _on_one_scale(layers, options.white)
    values = _stacked(layers, options.colour)
    form = "a picture" if len(paths) == 1 and not path.is_dir() else "a folder of pictures"
    return PatternFile(
        torch.from_numpy(values),
        f"{form}, {'in colour' if values.ndim == 4 else 'grey'}",
        tuple(picture.name for picture in pictures),
        tuple(others),
        (*changes, *scaled),
        tuple(files),
        pictures=PictureStyle(white, background, folder=path.is_dir() or len(pictures) > 1),
        origins=tuple(map(_origin, pictures)) if changes or scaled else None,
    )


def picture_bytes(pixels: np.ndarray, white: int | None = 255) -> bytes:
    """`pixels` as a PNG of 8 or 16 bits, or with no `white` as a floating-point TIFF."""
    if white is None:
        return bytes_of(lambda file: Image.fromarray(pixels.astype(np.float32)).save(file, "TIFF"))
    integers = pixels if pixels.dtype == np.uint8 else np.rint(pixels).clip(0, white)
    image = Image.fromarray(integers.astype(np.uint8 if white <= 255 else np.uint16))
    return bytes_of(lambda file: image.save(file, "PNG", compress_level=1))


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write values from 0 to 255, (height, width) or (height, width, 3), as a small PNG."""
    image = Image.fromarray(pixels.round().astype(np.uint8))
    write_files({path: bytes_of(lambda file: image.save(file, "PNG"))})


def sheet_bytes(sheet: Image.Image) -> bytes:
    """`sheet` as a PNG, marked so that it is never taken for one of a folder's pictures."""
    tags = PngImagePlugin.PngInfo()
    tags.add_text(*_SHEET_TAG)
    return bytes_of(lambda file: sheet.save(file, "PNG", pnginfo=tags, compress_level=3))


def is_sheet(path: Path) -> bool:
    """Whether `path` holds a `sheet_bytes`."""
    try:
        with _opened(path) as image:
            return _SHEET_TAG in image.info.items()
    except ValueError:
        return False


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    # Trying the likely format first saves asking forty others.
    likely = Image.EXTENSION.get(path.suffix.lower())
    formats = picture_formats()
    formats = (likely, *formats) if likely in formats else formats
    try:
        # Given a path, Pillow maps some files, and then scrambles those that are stored turned.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except AmbiguityError:
        raise
    except Exception as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise ValueError(f"{path.name} is not a readable picture ({reason})") from None


def _decoded(paths: dict[str, Path], options: Options) -> Iterator[list[_Picture]]:
    """The frames of each file, in order. Large pictures are decoded on several threads."""
    with _opened(next(iter(paths.values()))) as first:
        threads = torch.get_num_threads() if first.width * first.height > _THREADED_PIXELS else 1
    frames, files = partial(_frames, options=options), list(paths.items())
    # Pillow warns of faulty tags that do not touch the pixels.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(files), 8 * threads):
            yield from (pool.map if threads > 1 else map)(
                frames, files[start : start + 8 * threads]
            )


def _frames(file: tuple[str, Path], options: Options) -> list[_Picture]:
    name, path = file
    with _opened(path) as image:
        if _SHEET_TAG in image.info.items():
            return []
        count = getattr(image, "n_frames", 1) if image.format in _PAGED else 1
        height, width = options.size or image.size[::-1]
        check_value_count(count * height * width, path.name, "give a smaller size=")
        clipped = _has_deep_colour(image)
        if clipped and options.white != 255:
            raise AmbiguityError(
                f"{path.name} has 16-bit colour, of which only the high 8 bits can be read",
                "give depth=8 to accept that",
            )
        frames = []
        for index in range(count):
            if count > 1:
                image.seek(index)
            frame = _picture(f"{name}-{index + 1}" if count > 1 else name, image, options)
            if clipped:
                changes = frame.changes | {"cut to 8 bits"}
                frame = frame._replace(origin=hash((path.read_bytes(), index)), changes=changes)
            frames.append(frame)
        return frames


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow is about to drop the low byte of each channel, which it does silently."""
    if image.mode not in ("RGB", "RGBA", "LA", "CMYK"):
        return False
    return any(
        re.search(";16[BLN]", str(tile[3])) or (tile[0].startswith("ppm") and tile[3][-1] > 255)  # type: ignore[index, operator]
        for tile in image.tile[:1]
    )


def _picture(name: str, image: Image.Image, options: Options) -> _Picture:
    image.load()
    # ImageOps.exif_transpose writes the tags again, which fails on any of an unusual type.
    turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1)) if image.info else None
    image = image if turn is None else image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(np.asarray(image).astype("f4" if image.mode == "F" else "i4"))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        image = image.convert("RGB") if np.asarray(image)[..., 3].min() == 255 else image
    elif image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    pixels, changes = np.asarray(image), set()
    if pixels.ndim == 3 and pixels.shape[2] == 3 and _is_grey(pixels):
        image = image.getchannel(0)
        pixels = np.asarray(image)
    origin = None
    if (
        options.size not in (None, image.size[::-1])
        or image.mode == "RGBA"
        or options.colour is False
    ):
        # What lies under a transparent pixel is no part of the picture.
        origin = hash((image.convert("RGBa") if image.mode == "RGBA" else pixels).tobytes())
    if options.size is not None and options.size != image.size[::-1]:
        image = image.resize(options.size[::-1], Image.Resampling.BOX)
        changes.add("resized to {1}x{0}".format(*options.size))
    if options.colour is False and pixels.ndim == 3:
        image = image.convert("LA" if image.mode == "RGBA" else "L")
        changes.update([] if _is_grey(pixels) else ["made grey"])
    pixels = np.asarray(image) if changes or options.colour is False else pixels
    if image.mode.endswith("A"):
        return _Picture(name, pixels[..., :-1], pixels[..., -1:], origin, frozenset(changes))
    return _Picture(name, pixels, None, origin, frozenset(changes))


def _origin(picture: _Picture) -> int:
    return hash(picture.pixels.tobytes()) if picture.origin is None else picture.origin


def _is_grey(pixels: np.ndarray) -> bool:
    # A few rows are enough to tell most colour pictures.
    return all(
        np.array_equal(part[..., 0], part[..., 1]) and np.array_equal(part[..., 0], part[..., 2])
        for part in (pixels[::16], pixels)
    )


def _check_sizes(first: _Picture, frames: list[_Picture], count: int) -> None:
    for frame in frames:
        if frame.pixels.shape == first.pixels.shape and count <= MAX_VALUES // frame.pixels.size:
            continue
        sizes = ["x".join(map(str, item.pixels.shape[1::-1])) for item in (first, frame)]
        if sizes[0] != sizes[1]:
            raise AmbiguityError(
                f"{first.name} is {sizes[0]} but {frame.name} is {sizes[1]}",
                f'resize them all with size=, such as size="{sizes[0]}" or size=128',
            )
        what = f"a set of {count:,} pictures of {sizes[0]}"
        check_value_count(count * frame.pixels.size, what, "give a smaller size=, such as size=256")


def _background(pictures: list[_Picture], requested: int | None) -> int:
    """One grey for all transparency: `requested`, or white unless a picture would fade on it."""
    ranges = {
        picture.name: (int(visible.min()), int(visible.max()))
        for picture in pictures
        if picture.alpha is not None
        for visible in [picture.pixels[2 * picture.alpha[..., 0].astype(int) > picture.alpha.max()]]
        if visible.size
    }

    def contrast(grey: int) -> int:
        contrasts = (max(abs(low - grey), abs(high - grey)) for low, high in ranges.values())
        return min(_LEAST_CONTRAST, min(contrasts, default=_LEAST_CONTRAST))

    best = max(_BACKGROUNDS, key=contrast) if requested is None else requested
    for name in [name for name, span in ranges.items() if span == (best, best)][:1]:
        raise ValueError(
            f"{name} would vanish on the {_BACKGROUNDS[best]} background of the others; give it one"
        )
    return best


def _flattened(picture: _Picture, background: int) -> np.ndarray:
    if picture.alpha is None:
        return picture.pixels
    alpha = picture.alpha.astype(np.uint16)
    pixels = ((picture.pixels * alpha + background * (255 - alpha) + 127) // 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2] == 1 or _is_grey(pixels) else pixels


def _on_one_scale(
    layers: list[np.ndarray], wanted: int | None
) -> tuple[list[np.ndarray], int | None, list[str]]:
    """Pictures of 8 bits and more with one value for white, that value, and what was changed."""
    deep = [layer for layer in layers if layer.dtype != np.uint8]
    if not deep and wanted in (None, 255):
        return layers, 255, []
    low = min((layer.min() for layer in deep), default=0)
    high = max((layer.max() for layer in deep), default=0)
    if not (low >= 0 and high <= _WHITES[-1]) or any(layer.dtype.kind == "f" for layer in deep):
        if wanted is None and len(deep) == len(layers):
            return layers, None, []
        if not (low >= 0 and high <= 1 and wanted):
            raise ValueError("floating-point or 32-bit pictures cannot go with 8 or 16-bit ones")
    # Against a deep memory, a dark picture has the memory's depth and not a smaller one.
    white = next(white for white in _WHITES if high <= white)
    white = wanted if wanted is not None and wanted > max(255, white) else white
    exact = white <= 255 or not any((layer % 257).any() for layer in deep)
    wanted = wanted or (255 if exact else white)
    scaled = (
        [
            np.rint(layer * (wanted / (255 if layer.dtype == np.uint8 else white)))
            for layer in layers
        ]
        if wanted != white or len(deep) < len(layers)
        else layers
    )
    dtype = np.uint8 if wanted == 255 else np.int32
    changed = (wanted != white and deep) or (wanted != 255 and len(deep) < len(layers))
    notes = [f"scaled so that white is {wanted}"] if changed else []
    return [layer.astype(dtype) for layer in scaled], wanted, notes


def _stacked(layers: list[np.ndarray], colour: bool | None) -> np.ndarray:
    if colour or any(layer.ndim == 3 for layer in layers):
        shape = (*layers[0].shape[:2], 3)
        layers = [np.broadcast_to(np.atleast_3d(layer), shape) for layer in layers]
    return np.stack(layers)

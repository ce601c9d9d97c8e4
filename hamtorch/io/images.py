"""Pictures, with their colour and the values that their files store."""

import math
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from hamtorch.io.options import Options, ReadError, check_value_count
from hamtorch.io.source import PatternFile, PictureStyle
from hamtorch.support.files import bytes_of, write_files

# Pillow only recognises the first five, and runs another program to draw EPS.
_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF", "EPS"}
_SHEET_TAG = ("Title", "hamtorch sheet")
# Other formats' extra frames are previews or layers.
_PAGED = {"GIF", "PNG", "TIFF", "WEBP", "AVIF"}
# The turn that sets each EXIF orientation upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Below this many pixels, coding is mostly Python, which threads only slow down.
THREADED_PIXELS = 2**14


class _Picture(NamedTuple):
    name: str
    pixels: np.ndarray
    white: int | None
    # A hash of the pixels in the file, if they may not be these.
    origin: int | None
    changes: list[str]


@cache
def picture_suffixes() -> frozenset[str]:
    """The suffixes of the formats that Pillow decodes itself, in lower case."""
    formats = {*_formats(), "MPO"}
    return frozenset(end for end, name in Image.registered_extensions().items() if name in formats)


def read_pictures(paths: dict[str, Path], options: Options) -> PatternFile:
    """The pictures at `paths`, as (count, height, width) if grey, or with 3 channels."""
    pictures: list[_Picture] = []
    files, sheets = [], []
    for (name, file), frames in zip(paths.items(), _decoded(paths, options), strict=True):
        pictures += frames
        files += [file] if frames else []
        sheets += [] if frames else [f"{name}{file.suffix}, a sheet"]
        for frame in frames:
            _check_size(frame, pictures[0], max(len(pictures), len(paths)))
    if not pictures:
        raise ReadError("it holds only a sheet that hamtorch drew")
    whites = {picture.white for picture in pictures}
    if None in whites and len(whites) > 1:
        raise ReadError("floating-point or 32-bit pictures cannot go with 8 or 16-bit ones")
    white = options.scale_to or max(filter(None, whites), default=None)
    layers = [_scaled(picture.name, picture.pixels, picture.white, white) for picture in pictures]
    if options.colour or any(layer.ndim == 3 for layer in layers):
        shape = (*layers[0].shape[:2], 3)
        layers = [np.broadcast_to(np.atleast_3d(layer), shape) for layer in layers]
    values = np.stack(layers)
    changes = sorted({change for picture in pictures for change in picture.changes})
    changes += [f"scaled so that white is {white}"] if whites != {white} else []
    hints = []
    if 65535 in whites and options.white is None and max(p.pixels.max() for p in pictures) < 2**14:
        hints.append("its 16-bit values are all low; if white is such as 4095, give white=4095")
    form = "a picture" if len(paths) == 1 else "a folder of pictures"
    return PatternFile(
        torch.from_numpy(values),
        f"{form}, {'in colour' if values.ndim == 4 else 'grey'}",
        tuple(picture.name for picture in pictures),
        tuple(sheets),
        tuple(changes),
        tuple(files),
        hints=tuple(hints),
        pictures=PictureStyle(white, options.background, options.white, len(pictures) > 1),
        origins=tuple(p.origin or hash(p.pixels.tobytes()) for p in pictures) if changes else None,
    )


def picture_bytes(pixels: np.ndarray, white: int | None = 255) -> bytes:
    """`pixels` as a PNG of 8 or 16 bits, or with no `white` as a floating-point TIFF."""
    if white is None:
        return bytes_of(lambda file: Image.fromarray(pixels.astype(np.float32)).save(file, "TIFF"))
    if white < 255:
        pixels = pixels * (255 / white)
    dtype = np.uint8 if white <= 255 else np.uint16
    integers = pixels if pixels.dtype == dtype else np.rint(pixels).clip(0, np.iinfo(dtype).max)
    image = Image.fromarray(integers.astype(dtype))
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


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PICTURES)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    # Trying the likely format first saves asking forty others.
    formats, likely = _formats(), Image.EXTENSION.get(path.suffix.lower())
    formats = (likely, *formats) if likely in formats else formats
    try:
        # Given a path, Pillow maps some files, and then scrambles those that are stored turned.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except ReadError:
        raise
    except Exception as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise ReadError(f"{path.name} is not a readable picture ({reason})") from None


def _decoded(paths: dict[str, Path], options: Options) -> Iterator[list[_Picture]]:
    """The frames of each file, in order. Large pictures are decoded on several threads."""
    frames, files = partial(_frames, options=options), list(paths.items())
    # Pillow warns of faulty tags that do not touch the pixels.
    with warnings.catch_warnings(action="ignore"):
        with _opened(files[0][1]) as first:
            threads = torch.get_num_threads() if first.width * first.height > THREADED_PIXELS else 1
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(files), 8 * threads):
                batch = files[start : start + 8 * threads]
                yield from pool.map(frames, batch) if threads > 1 else map(frames, batch)


def _frames(file: tuple[str, Path], options: Options) -> list[_Picture]:
    name, path = file
    with _opened(path) as image:
        if _SHEET_TAG in image.info.items():
            return []
        count = getattr(image, "n_frames", 1) if image.format in _PAGED else 1
        frames: list[_Picture] = []
        for index in range(count):
            if count > 1:
                image.seek(index)
            channels = 3 if image.mode.startswith("RGB") and options.colour is not False else 1
            size = count * math.prod(options.size or image.size) * channels
            check_value_count(size, path.name, "give a smaller size=")
            frames.append(_picture(f"{name}-{index + 1}" if count > 1 else name, image, options))
        return frames


def _check_tiff(name: str, image: Any) -> None:
    """Refuse the layouts that Pillow decodes wrongly, and without a word."""
    tags = image.tag_v2.named()
    bits, bands = tags.get("BitsPerSample", (1,))[0], tags.get("SamplesPerPixel", 1)
    is_signed = tags.get("SampleFormat", (1,))[0] == 2
    is_planar = tags.get("PlanarConfiguration") == 2 and bands > 1
    layouts = {
        "signed bytes": bits == 8 and is_signed,
        "unsigned 32-bit values": bits == 32 and image.mode == "I" and not is_signed,
        "a band that is no colour": bands > len(image.getbands()),
        "planes of 16-bit colour": bits == 16 and is_planar,
        "deep greys with white as 0": bits > 8 and tags.get("PhotometricInterpretation") == 0,
    }
    if layout := next(filter(layouts.get, layouts), None):
        raise ReadError(f"{name} is a TIFF with {layout}, which cannot be read; save it as .npy")


def _whites(image: Any, deep_white: int | None) -> tuple[int | None, int | None]:
    """The value of white in the file, and once Pillow decodes it; None if the format has none."""
    codec, _, _, layout = image.tile[0] if image.tile else ("", None, None, "")
    decoded = 65535 if image.mode.startswith("I") else 255
    if codec.startswith("ppm") and image.mode != "1":
        return int(layout[-1]), decoded
    if image.format == "TIFF" and (packed := re.match("L;([24])", layout[0])):
        return 2 ** int(packed[1]) - 1, decoded
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
        return None, None
    if decoded > 255:
        return deep_white or decoded, deep_white or decoded
    return 65535 if re.search(";16[BLN]", str(layout)) else 255, decoded


def _picture(name: str, image: Any, options: Options) -> _Picture:
    if image.format == "TIFF":
        _check_tiff(name, image)
    white, decoded_white = _whites(image, options.white)
    origin, changes = None, []
    if white and decoded_white and white > decoded_white:
        if options.scale_to != 255:
            raise ReadError(
                f"{name} has 16-bit colour, of which only the high 8 bits can be read",
                "give depth=8 to accept that",
            )
        image.fp.seek(0)
        white, origin, changes = 255, hash((image.fp.read(), image.tell())), ["cut to 8 bits"]
    image.load()
    # ImageOps.exif_transpose writes the tags again, which fails on any of an unusual type.
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation)) if image.info else None
    image = image if turn is None else image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(np.asarray(image).astype("f4" if image.mode == "F" else "i4"))
    elif image.has_transparency_data and (rgba := image.convert("RGBA")).getextrema()[3][0] < 255:
        grey = 255 if options.background is None else options.background
        # Premultiplied, as what lies under a transparent pixel is no part of the picture.
        origin = origin or hash(rgba.convert("RGBa").tobytes())
        image = _flattened(name, rgba, grey)
        changes.append(f"put on a background of {grey}")
    elif image.mode not in ("L", "RGB"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    pixels = np.asarray(image)
    if pixels.ndim == 3 and _is_grey(pixels):
        image, pixels = image.getchannel(0), pixels[..., 0]
    if options.size is not None or options.colour is False:
        origin = origin or hash(pixels.tobytes())
    if options.size is not None and options.size != image.size[::-1]:
        image = image.resize(options.size[::-1], Image.Resampling.BOX)
        changes.append("resized to {}x{}".format(*image.size))
    if options.colour is False and pixels.ndim == 3:
        image = image.convert("L")
        changes.append("made grey")
    pixels = np.asarray(image) if changes else pixels
    # Pillow stretches such as a PGM of 16 greys, which this undoes exactly.
    return _Picture(name, _scaled(name, pixels, decoded_white, white), white, origin, changes)


def _flattened(name: str, image: Image.Image, grey: int) -> Image.Image:
    """An RGBA `image` on a background of that `grey`."""
    flat = Image.new("RGB", image.size, (grey,) * 3)
    flat.paste(image, mask=image)
    if image.getbbox() and flat.getextrema() == ((grey, grey),) * 3:
        raise ReadError(
            f"{name} would vanish on a background of {grey}",
            f"give another grey, such as background={128 if grey != 128 else 0}",
        )
    return flat


def _is_grey(pixels: np.ndarray) -> bool:
    # A few rows are enough to tell most colour pictures.
    parts = pixels[::16], pixels
    return all(np.array_equal(part[..., 0], part[..., at]) for part in parts for at in (1, 2))


def _scaled(name: str, pixels: np.ndarray, own: int | None, white: int | None) -> np.ndarray:
    """`pixels` with `white` in place of their `own` white. Fractions count as from 0 to 1."""
    if white is None or white == own:
        return pixels
    if not 0 <= pixels.min() <= pixels.max() <= (own := own or 1):
        raise ReadError(f"{name} has values outside 0 to {own}, which is its white")
    return np.rint(pixels * (white / own)).astype(np.uint8 if white <= 255 else np.int32)


def _check_size(picture: _Picture, first: _Picture, count: int) -> None:
    if picture.pixels.shape[:2] != first.pixels.shape[:2]:
        sizes = [f"{item.pixels.shape[1]}x{item.pixels.shape[0]}" for item in (first, picture)]
        raise ReadError(
            f"{first.name} is {sizes[0]} but {picture.name} is {sizes[1]}",
            f'resize them all with size=, such as size="{sizes[0]}" or size=128',
        )
    remedy = "give a smaller size=, such as size=256"
    check_value_count(count * picture.pixels.size, f"a set of {count} such pictures", remedy)
